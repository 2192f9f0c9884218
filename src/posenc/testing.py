"""The promises that every scheme must keep, as a check for your own. It needs no test framework."""

import contextlib
import copy
import io
import itertools
import math
import pickle
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from posenc import Encoding, ModelSpec, checks, functional, use_backend

__all__ = ["PROMISES", "check_encoding"]

_MODEL = ModelSpec(dim=96, num_heads=4, max_length=128, causal=True)
_ROWS = [[0, 1, 2, 3, 4], [50, 6, 7, 90, 9]]
_RESULTS = ("embed's result", "rotate's q", "rotate's k", "attend's result")
#: Room for a formula worked in float32 at positions below 100, as a share of the size of its values.
_FLOAT32_ERROR = 2e-5


def check_encoding(
    make: Callable[[ModelSpec], Encoding],
    *,
    model: ModelSpec = _MODEL,
    device: str | torch.device = "cpu",
    skip: Collection[str] = (),
) -> None:
    """Raise an `AssertionError` that names each promise that a scheme breaks in `embed`, `rotate` or `attend`.

    It compares a scheme with itself, so test the formula's values separately. It uses eval mode, positions below 96
    (on the CPU also near 300, if the scheme takes them), and coordinates below 4 on a grid.
    The `"compile"` check clears the caches of `torch.compile`.

    Args:
        make: a factory, as for `posenc.register`. It is called many times.
        model: what `make` is given; by default width 96, 4 heads, `max_length` 128 and causal.
        skip: names from `PROMISES`.

    Examples:
        >>> import posenc
        >>> check_encoding(lambda model: posenc.ALiBi(model.num_heads), skip=["compile"])
    """
    for name in skip:
        checks.choice("promise", name, PROMISES)
    if isinstance(make, Encoding) or not callable(make):
        raise TypeError(f"make must be a function from a ModelSpec to an Encoding, but got {checks.describe(make)}")
    failures: dict[str, Exception] = {}
    device = checks.device(device)
    random_state = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
    with random_state, device, torch.enable_grad():
        harness = _Harness(make, model)
        subject = type(harness.build().encoding).__name__
        for name in (name for name in PROMISES if name not in skip):
            try:
                _CHECKS[name](harness)
            except Exception as error:
                failures[name] = error
    if failures:
        lines = [f"{subject} breaks the promise {name!r}: {_reason(error)}" for name, error in failures.items()]
        raise AssertionError("\n".join(lines)) from next(iter(failures.values()))


class _Hooks(nn.Module):
    """A scheme's three hooks, called as a model calls them."""

    def __init__(self, encoding: Encoding, causal: bool) -> None:
        super().__init__()
        self.encoding, self.causal = encoding, causal

    def forward(
        self, inputs: Sequence[Tensor], positions: Tensor | None = None, offset: Any = 0, length: int | None = None
    ) -> list[Tensor]:
        x, q, k, v = inputs
        positions = self.place(positions, x.shape[1])
        embedded = self.encoding.embed(x, positions, offset=offset)
        q, k = self.encoding.rotate(q, k, positions, offset=offset, length=length)
        if self.encoding.attends_by_position:
            positions = functional.token_positions(k, positions, offset=offset)
        return [embedded, q, k, self.encoding.attend(q, k, v, positions, causal=self.causal)]

    def place(self, positions: Tensor | None, count: int) -> Tensor | None:
        """On a grid, the coordinates of a position are its digits in base 3."""
        if self.encoding.axes is None or (positions is not None and positions.ndim == 3):
            return positions
        positions = torch.arange(count) if positions is None else positions
        return torch.stack([positions // 3**axis % 3 for axis in range(self.encoding.axes)], -1)


class _Harness:
    def __init__(self, make: Callable[[ModelSpec], Encoding], model: ModelSpec) -> None:
        self.make, self.model = make, model
        self.device = torch.empty(0).device

    def build(self, seed: int = 0) -> _Hooks:
        """The weights are moved off their initial values, which may be zeros, to values that every dtype holds."""
        torch.manual_seed(seed)
        encoding = self.make(self.model)
        if not isinstance(encoding, Encoding):
            raise TypeError(f"make must return a posenc.Encoding, but gave {checks.describe(encoding)}")
        for weight in encoding.parameters():
            if weight.is_floating_point():
                weight.data = (weight.data + torch.rand_like(weight) / 4).half().bfloat16().to(weight.dtype)
        return _Hooks(encoding, self.model.causal is not False).eval()

    def inputs(self, count: int = 5, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        """Embeddings, queries, keys and values for two rows of `count` tokens. The keys have fewer heads."""
        heads, head_dim = self.model.num_heads, self.model.head_dim or self.model.dim
        key_shape = 2, heads if heads % 2 else heads // 2, count, head_dim
        shapes = (2, count, self.model.dim), (2, heads, count, head_dim), key_shape, key_shape
        return [torch.randn(shape).to(dtype) for shape in shapes]


def _dtypes(harness: _Harness) -> None:
    hooks, reference, positions = harness.build(), harness.build().double(), torch.tensor(_ROWS)
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        inputs = harness.inputs(dtype=dtype)
        results = (reference if dtype == torch.float64 else hooks)(inputs, positions)
        _require_dtype(results, dtype)
        _compare(results, reference([x.double() for x in inputs], positions), f"in {dtype}, and in float64")
    with contextlib.suppress(ValueError, IndexError):  # a scheme may refuse positions that it cannot encode
        inputs, far = harness.inputs(dtype=torch.bfloat16), positions + (300 if harness.device.type == "cpu" else 0)
        expected = reference([x.double() for x in inputs], far)
        _compare(hooks(inputs, far), expected, "in torch.bfloat16 past position 256, and in float64", slack=4)
    inputs = harness.inputs()
    with torch.autocast(harness.device.type, torch.bfloat16):
        results = hooks(inputs, positions)[:3]  # attend follows autocast, as SDPA does
    _require_dtype(results, torch.float32)
    _compare(results, hooks(inputs, positions)[:3], "under autocast, and without it")


def _offsets(harness: _Harness) -> None:
    hooks, inputs = harness.build(), harness.inputs(12)
    hooks.causal = True
    encoding, in_order = hooks.encoding, hooks.place(torch.arange(12)[None], 12)
    assert in_order is not None
    for offset in (1, torch.tensor(1)):
        _compare(
            hooks(inputs, None, offset, 20), hooks(inputs, in_order + 1, 0, 20), "at offset=1, and at positions + 1"
        )

    each = torch.tensor([0, 1])
    shifted = in_order + (each[:, None, None] if encoding.axes else each[:, None])
    _compare(hooks(inputs, None, each, 20), hooks(inputs, shifted, 0, 20), "at an offset for each row, and positions")

    whole, keys = hooks(inputs, length=12), []
    for first, end in itertools.pairwise((0, 7, 8, 12)):
        x, q, k, _ = (tensor[..., first:end, :] for tensor in inputs)
        positions, offset = (in_order[:, first:end], 0) if encoding.axes else (None, first)
        q, k = encoding.rotate(q, k, positions, offset=offset, length=12)
        keys.append(k)
        key_positions = in_order[:, :end] if encoding.axes else None
        attended = encoding.attend(q, torch.cat(keys, 2), inputs[3][:, :, :end], key_positions, causal=True)
        step = [encoding.embed(x, positions, offset=offset), q, k, attended]
        expected = [result[..., first:end, :] for result in whole]
        _compare(step, expected, f"decoding from offset={first} with a KV cache, and in one full pass")


def _per_row_positions(harness: _Harness) -> None:
    hooks, inputs, positions = harness.build(), harness.inputs(), torch.tensor(_ROWS)
    together = hooks(inputs, positions)
    for row, own_positions in ((0, None), (0, positions[0].int()), (1, positions[1]), (1, positions[1:])):
        alone = hooks([x[row, None] for x in inputs], own_positions)
        _compare([result[row, None] for result in together], alone, f"for row {row} in a batch, and alone")


def _masks(harness: _Harness) -> None:
    hooks, (_, q, k, v) = harness.build(), harness.inputs()
    encoding, positions = hooks.encoding, hooks.place(torch.tensor(_ROWS), 5)
    assert positions is not None

    def attend(tokens: slice, **options: Any) -> Tensor:
        return encoding.attend(q[:, :, tokens], k[:, :, tokens], v[:, :, tokens], positions[:, tokens], **options)

    is_early = torch.arange(5) < 3
    pairs = {
        "with later keys masked": (attend(slice(5), mask=is_early.expand(2, 5))[:, :, :3], attend(slice(3))),
        "as a second document": (attend(slice(5), documents=is_early.long())[:, :, 3:], attend(slice(3, 5))),
        "with causal=True": (attend(slice(5), causal=True), attend(slice(5), mask=torch.ones(1, 1, 5, 5).tril() > 0)),
    }
    for when, (result, expected) in pairs.items():
        _compare([result], [expected], f"{when}, and on those keys alone", names=_RESULTS[-1:])

    is_near = (torch.arange(5)[:, None] - torch.arange(5)).abs()[None, None] < 2
    in_order = hooks.place(None, 5)
    expected = encoding.attend(q, k, v, in_order, mask=is_near)
    for name, value in (("window", 2), ("bias", is_near.to(q.dtype).log())):
        options: dict[str, Any] = {name: value}
        result = encoding.attend(q, k, v, in_order, **options)
        _compare([result], [expected], f"with a {name}, and with the same as a mask", names=_RESULTS[-1:])


def _query_positions(harness: _Harness) -> None:
    hooks, (_, q, k, v) = harness.build(), harness.inputs()
    encoding, slots = hooks.encoding, torch.tensor([3, 4, 0, 1, 2])
    if encoding.axes is None:
        whole = encoding.attend(q, k, v, causal=True)
        found = encoding.attend(
            q[:, :, 1:3], k[:, :, slots], v[:, :, slots], slots, q_positions=torch.arange(1, 3), causal=True
        )
        _compare([found], [whole[:, :, 1:3]], "with q_positions in a ring cache, and in one pass", names=_RESULTS[-1:])


def _no_state(harness: _Harness) -> None:
    fresh, used, other = harness.build(), harness.build(), harness.build(seed=1)
    weights = dict(fresh.encoding.named_parameters(remove_duplicate=False))
    if saved := [name for name in fresh.encoding.state_dict() if name not in weights]:
        raise AssertionError(
            f"state_dict() holds {saved[0]}, which is not learned; use register_constant, "
            "or nn.Parameter(requires_grad=False) for random values"
        )
    inputs = harness.inputs()
    given = [x.clone() for x in inputs]
    expected = [result.clone() for result in fresh(given)]
    if not all(map(torch.equal, given, inputs)):
        raise AssertionError("an input was overwritten")

    def edit_results() -> None:
        with torch.no_grad():
            for result in used(harness.inputs()):
                result.fill_(9)

    earlier_calls = {
        "a call in bfloat16": lambda: used(harness.inputs(dtype=torch.bfloat16)),
        "a call at an offset": lambda: used(harness.inputs(), offset=1, length=6),
        "a call at other positions": lambda: used(harness.inputs(), torch.tensor(_ROWS)),
        "a longer call": lambda: used(harness.inputs(90)),
        "editing a result": edit_results,
    }
    for what, call in earlier_calls.items():
        used = harness.build()
        call()
        _compare(used(inputs), expected, f"after {what}, and before", exact=True)
    other.load_state_dict(fresh.state_dict())
    _compare(other(inputs), expected, "after loading its state dict into a new module, and before", exact=True)


def _meta_init(harness: _Harness) -> None:
    normal, inputs = harness.build(), harness.inputs()
    with torch.device("meta"):
        emptied, assigned = (_Hooks(harness.make(harness.model), normal.causal).eval() for _ in range(2))
    emptied.to_empty(device=harness.device)
    for buffer in filter(torch.is_floating_point, emptied.buffers()):
        buffer.fill_(math.nan)  # fresh memory may happen to hold the old values
    emptied.load_state_dict(normal.state_dict())
    when = "built on the meta device, and built normally"
    _compare(emptied(inputs), normal(inputs), when, exact=True)
    assigned.load_state_dict(normal.state_dict(), assign=True)
    _compare(assigned.to(harness.device)(inputs), normal(inputs), when, exact=True)


def _casting(harness: _Harness) -> None:
    positions = torch.tensor(_ROWS)
    for dtype in (torch.bfloat16, torch.float16):
        hooks, inputs = harness.build(), harness.inputs()
        expected = hooks(inputs, positions)
        _require_dtype(hooks.to(dtype)([x.to(dtype) for x in inputs], positions), dtype)
        _compare(
            hooks.float()(inputs, positions), expected, f"after a cast to {dtype} and back, and before", exact=True
        )


def _pickling(harness: _Harness) -> None:
    hooks, inputs = harness.build(), harness.inputs()
    expected = hooks(inputs)
    for twin in (copy.deepcopy(hooks), _through_pickle(hooks)):
        _compare(twin(inputs), expected, "from a copy, and from the original", exact=True)


def _gradients(harness: _Harness) -> None:
    hooks, inputs = harness.build().double(), harness.inputs(dtype=torch.float64)
    tensors = dict(zip("xqkv", inputs, strict=True))
    tensors |= {name: weight for name, weight in hooks.encoding.named_parameters() if weight.requires_grad}

    def loss() -> Tensor:
        results = *hooks(inputs), *hooks(inputs, torch.tensor(_ROWS))
        return torch.stack([result.sin().sum() for result in results]).sum()

    with torch.inference_mode():
        loss()  # a tensor that is made here and kept would break the backward pass
    for x in inputs:
        x.requires_grad_()
    gradients = torch.autograd.grad(loss(), list(tensors.values()), materialize_grads=True)
    for (name, tensor), gradient in zip(tensors.items(), gradients, strict=True):
        direction, centre = torch.randn_like(tensor), tensor.detach().clone()
        claimed, slopes = float((gradient * direction).sum()), []
        for step in (1e-7, 1e-4, 1e-3):  # the larger steps are for a formula that works in float32 regardless
            losses = []
            with torch.no_grad():
                for sign in (1, -1):
                    tensor.copy_(centre + sign * step * direction)
                    losses.append(float(loss()))
                tensor.copy_(centre)
            slopes.append((losses[0] - losses[1]) / (2 * step))
            tolerance = 1e-4 if step == 1e-7 else 1e-2
            if math.isclose(slopes[-1], claimed, rel_tol=tolerance, abs_tol=1e-4):
                break
        else:
            raise AssertionError(
                f"autograd gives {name} a slope of {claimed:.6g}, but finite differences {slopes[0]:.6g}"
            )


def _compile(harness: _Harness) -> None:
    hooks, graphs = harness.build(), []

    def record(graph: torch.fx.GraphModule, example_inputs: Any) -> Any:
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    compiled = torch.compile(hooks, fullgraph=True, backend=record)
    with use_backend("auto"):  # a kernel that was chosen by name cannot be traced
        for count in (8, 16, 33, 12, 64, 7):
            inputs = harness.inputs(count)
            _compare(compiled(inputs), hooks(inputs), f"compiled at {count} tokens, and in eager mode")
        if len(graphs) > 2:
            raise AssertionError(f"six lengths took {len(graphs)} graphs, where two should serve them all")
        arguments = harness.inputs(), torch.tensor(_ROWS), 0, 96
        _compare(compiled(*arguments), hooks(*arguments), "compiled with positions, and in eager mode")


def _require_dtype(results: Sequence[Tensor], dtype: torch.dtype) -> None:
    for name, result in zip(_RESULTS, results, strict=False):
        if result.dtype != dtype:
            raise AssertionError(f"{name} is {result.dtype} for input in {dtype}")


def _compare(
    results: Sequence[Tensor],
    expected: Sequence[Tensor],
    when: str,
    *,
    exact: bool = False,
    slack: float = 1,
    names: Sequence[str] = _RESULTS,
) -> None:
    """Unless `exact`, allow for float32 arithmetic and one rounding to the result's dtype."""
    for name, result, wanted in zip(names, results, expected, strict=False):
        if result.shape != wanted.shape:
            raise AssertionError(f"{name} has shapes {tuple(result.shape)} and {tuple(wanted.shape)} {when}")
        size, epsilon = wanted.detach().abs().double(), torch.finfo(result.dtype).eps
        allowed = slack * _FLOAT32_ERROR * (1 + size) + epsilon / 2 * size
        if name == _RESULTS[-1]:  # q, k and the attention weights are each rounded too
            allowed = allowed + 4 * epsilon * size.max()
        difference = (result.detach().double() - wanted.detach()).abs()
        if not (difference <= (0 if exact else allowed)).all():
            raise AssertionError(f"{name} differs by {float(difference.max()):.3g} {when}")


def _through_pickle(module: nn.Module) -> Any:
    """Classes go by identity, so that one defined inside a test or a notebook is no failure."""
    classes: dict[int, type] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not isinstance(value, type):
                return None
            classes[id(value)] = value
            return id(value)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: int) -> type:
            return classes[key]

    file = io.BytesIO()
    Pickler(file).dump(module)
    return Unpickler(io.BytesIO(file.getvalue())).load()


def _reason(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]
    raised = [line.strip() for line in lines if "raised exception" in line]  # torch.compile puts the cause here
    return lines[0] if isinstance(error, AssertionError) else " ".join([f"{type(error).__name__}: {lines[0]}", *raised])


_CHECKS: dict[str, Callable[[_Harness], None]] = {
    "dtypes": _dtypes,
    "offsets": _offsets,
    "per-row positions": _per_row_positions,
    "masks": _masks,
    "query positions": _query_positions,
    "no state": _no_state,
    "meta init": _meta_init,
    "casting": _casting,
    "pickling": _pickling,
    "gradients": _gradients,
    "compile": _compile,
}
#: The names of the checks, in the order that they run.
PROMISES = tuple(_CHECKS)

"""Completing a replacement, and trying it against the module in every way that the two could differ."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from posenc import Learned, Sinusoidal
from posenc.identify import first_mismatch, rounding_of, tolerance
from posenc.migrate.form import Form, Role
from posenc.migrate.probe.modules import Layout, ModuleProbe, Unexplained, UnknownCall
from posenc.migrate.record.reading import is_constant
from posenc.migrate.record.recorder import ModuleCall
from posenc.migrate.record.sandbox import all_tensors, cloned, tensors_in
from posenc.migrate.replacement import Replacement, StoredTensor

_TRAINING_CALLS = 40


def replacement(
    probe: ModuleProbe, layout: Layout, form: Form, sinusoid: Sinusoidal, rate: float, table: Tensor
) -> Replacement:
    """A module that can take the probed one's place, or `Unexplained` with the trial that failed."""
    ours = tried(probe, layout, form, sinusoid, rate, table)
    _inherit(probe, layout, ours, sinusoid)
    return ours


def tried(
    probe: ModuleProbe, layout: Layout, form: Form, sinusoid: Sinusoidal | Learned, rate: float, table: Tensor
) -> Replacement:
    """A module that equals the probed one in every trial."""
    form, dtype = _with_dtypes(probe, layout, form)
    trial = _Trial(probe, layout, Replacement(sinusoid, form, rate).to(table.device, dtype), table)
    trial.find_padding()
    trial.find_roles()
    trial.find_negatives()
    trial.check_behaviour()
    trial.find_ranks()
    return trial.ours


def with_dropout(probe: ModuleProbe, layout: Layout, form: Form) -> tuple[Form, float]:
    """In training, dropout zeroes some values and scales the rest by 1 / (1 − rate)."""
    call = probe.call(_random(probe, layout, layout.shape))
    calm = tensors_in(probe.run(call))
    # A dropout of 0 may be raised later, so see where it would act. The sandbox sets it back.
    dropouts = [child for child in probe.module.modules() if isinstance(child, nn.Dropout)]
    is_idle = len(dropouts) == 1 and dropouts[0].p == 0 and _same(calm, tensors_in(probe.run(call, training=True)))
    if is_idle:
        dropouts[0].p = 0.5
    noisy = tensors_in(probe.run(call, training=True))
    if [x.shape for x in calm] != [x.shape for x in noisy]:
        raise Unexplained("it does something else in training mode")
    dropped = [not torch.equal(a, b) for a, b in zip(calm, noisy, strict=True)]
    if not any(dropped):
        return form, 0.0
    before, after = calm[dropped.index(True)].double(), noisy[dropped.index(True)].double()
    rate = 1 - float((before / after)[after != 0].median()) if after.any() else 1.0
    stated = [value for module in probe.module.modules() for value in vars(module).values() if type(value) is float]
    rate = next((value for value in stated if abs(value - rate) < 0.005), round(rate, 4))
    if not 0 < rate <= 1:
        raise Unexplained("it does more than dropout in training mode")
    outputs = (output._replace(dropout=flag) for output, flag in zip(form.outputs, dropped, strict=True))
    return form._replace(outputs=tuple(outputs)), 0.0 if is_idle else rate


def _same(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))


def is_linear(probe: ModuleProbe, layout: Layout) -> bool:
    """Whether equal steps in the input make equal steps in the result, as when a table is added."""
    results = [probe.outputs(probe.filled(layout.shape, value)) for value in (1, 2, 3)]
    return all(torch.allclose(a + c, 2 * b, 0.02, 0.02) for a, b, c in zip(*results, strict=False))


def _with_dtypes(probe: ModuleProbe, layout: Layout, form: Form) -> tuple[Form, torch.dtype]:
    """Give the module an input in another dtype, to see which results follow it. Also gives the table's dtype."""
    first = probe.filled(layout.shape)
    results = others = probe.outputs(first)
    dtype = results[form.encoded].dtype
    if isinstance(first, Tensor) and first.is_floating_point():
        other = torch.bfloat16 if torch.float16 in (first.dtype, dtype) else torch.float16
        others = probe.outputs(first.to(other)) or results
        outputs = (
            output._replace(input_dtype=x.dtype == other) for output, x in zip(form.outputs, others, strict=True)
        )
        form = form._replace(outputs=tuple(outputs))
        if dtype.itemsize > 2 and not form.outputs[form.encoded].input_dtype:
            dtype = others[form.encoded].dtype
    return form, dtype


def _random(probe: ModuleProbe, layout: Layout, shape: list[int]) -> Any:
    first, generator = probe.filled(shape, layout.fill), torch.Generator().manual_seed(0)
    if layout.form is not None and layout.form.main == "positions":
        return torch.randint(layout.shape[layout.rows_axis], shape, generator=generator, device="cpu").to(first)
    if isinstance(first, Tensor) and first.is_floating_point():
        return torch.randn(shape, generator=generator, device="cpu").to(first)
    return first


class _Untouchable:
    """An argument that no module can use without an error."""

    def __bool__(self) -> bool:
        raise TypeError

    def __eq__(self, other: object) -> bool:
        raise TypeError


class _Trial:
    def __init__(self, probe: ModuleProbe, layout: Layout, ours: Replacement, table: Tensor) -> None:
        self.probe, self.layout, self.ours = probe, layout, ours
        self.rounding = rounding_of(table)
        self.length = layout.shape[layout.rows_axis]
        self.longest = len(table)

    def change(self, **changes: Any) -> None:
        self.ours._form = self.ours._form._replace(**changes)

    def input(self, length: int | None = None) -> Any:
        shape = list(self.layout.shape if (length or 0) <= self.length else self.layout.narrow_shape())
        shape[self.layout.rows_axis] = length or self.length
        return _random(self.probe, self.layout, shape)

    def agrees(self, call: ModuleCall, **how: Any) -> bool | None:
        """None where the old module fails or gives nothing."""
        theirs = self.probe.run(call, **how)
        if theirs is None or any(x.numel() == 0 for x in tensors_in(theirs)):
            return None
        ours = self.probe.run(call, stand_in=self.ours, **how)
        if type(ours) is not type(theirs) or len(tensors_in(ours)) != len(tensors_in(theirs)):
            return False
        given = self.ours._by_role(*call)
        top = float(self.ours._positions(given, False).abs().max()) + abs(self.ours.sinusoid.start)
        drift = 2 * tolerance(self.rounding, top + 3)
        for new, old in zip(tensors_in(ours), tensors_in(theirs), strict=True):
            if (new.shape, new.dtype) != (old.shape, old.dtype):
                return False
            allowed = drift + 4 * tolerance(old.dtype) * (old.abs().float() + 1)
            if not ((new - old).abs() <= allowed / max(1 - self.ours.dropout.p, 0.01)).all():
                return False
        return True

    def find_padding(self) -> None:
        """Some modules that take token ids skip the padding as they count."""
        first = self.input()
        if self.ours._form.main != "input" or first.is_floating_point():
            return
        ids = sorted({0, 1, 2, *(n for n in self.probe.numbers if -1 <= n < torch.iinfo(first.dtype).max)})
        for padding_id in ids if first.dtype != torch.bool else ():
            padded = first.index_fill(self.layout.rows_axis, first.new_tensor([0, 2], dtype=torch.long), padding_id)
            if self.agrees(self.probe.call(padded)) is False:
                self.change(padding_id=padding_id, blank=-1)
                if not self.agrees(self.probe.call(padded)):
                    raise UnknownCall(f"it treats the token id {padding_id} in a way of its own")

    def find_roles(self) -> None:
        for index, argument in list(enumerate(self.ours._form.arguments))[1:]:
            arguments = list(self.ours._form.arguments)
            roles: list[Role] = ["ignored", "offset", "position", "positions", "device"]
            if getattr(self.probe.example[argument.name], "ndim", 0):  # a tensor is not one position for all tokens
                roles.remove("position")
            for role in roles:
                arguments[index] = argument._replace(role=role)
                is_taken = role != "ignored" and sum(other.role == role for other in arguments) > 1
                self.change(arguments=tuple(arguments))
                calls = (self.probe.call(self.input(), **{argument.name: value}) for value in self.samples(role))
                verdicts = [] if is_taken else [self.agrees(call) for call in calls]
                if True in verdicts and False not in verdicts and (role != "ignored" or all(verdicts)):
                    break
            else:
                raise UnknownCall(f"its argument {argument.name} does something other than shift or give the positions")

    def find_negatives(self) -> None:
        """A table that is indexed wraps negative positions round, and some modules clamp them."""
        if self.ours._form.main == "positions":
            self.change(takes_negatives=self.agrees(self.probe.call(-1 - self.input())) is not False)

    def samples(self, role: Role) -> Iterator[Any]:
        first, device = self.input(), self.ours.sinusoid.default_device
        numbers = torch.tensor([2, 0, 3, 1], device=device).repeat(64)
        if role == "ignored":
            yield from (_Untouchable(), 1, numbers[: self.length], numbers[: self.length] > 0)
        elif role == "device":
            yield device
        elif role == "positions":
            shape = getattr(first, "shape", ())
            for size in ((self.length,), (1, self.length), shape[:2]):
                yield numbers[torch.arange(torch.Size(size).numel(), device=device) % 251].view(size)
        else:
            yield from (0, 1, 3, numbers[0])
            if role == "offset" and isinstance(first, Tensor):
                yield numbers[torch.arange(len(first), device=device) % 251]

    def check_behaviour(self) -> None:
        probe, first = self.probe, self.input()
        usual = probe.call(first)
        trials: list[tuple[str, ModuleCall, dict[str, Any]]] = [
            ("on the model's own input", call, {}) for call in probe.calls
        ]
        trials += [("on random input", usual, {}), ("when it is called again", usual, {"times": 2})]
        if self.layout.rows_axis in self.layout.resized_axes:
            lengths = 1, 2, min(self.longest + (self.ours._form.period or 0), 300)
            trials += [(f"at length {n}", probe.call(self.input(n)), {}) for n in lengths if self.fits(n)]
        if isinstance(first, Tensor):
            trials += [("on zeros", probe.call(torch.zeros_like(first)), {})]
        if isinstance(first, Tensor) and first.is_floating_point():
            trials += [("on other values", probe.call(first * 37.3 + 0.25), {})]
        for when, call, how in trials:
            if self.agrees(call, **how) is False:
                raise Unexplained(f"it holds the sinusoid, but differs from it {when}")
        if not self.trains_alike(usual):
            raise Unexplained("it holds the sinusoid, but differs from it in training mode")
        if any(self.layout.reads_values) and self.ours._form.main == "input" and not self.passes_gradients(first):
            raise Unexplained("it holds the sinusoid, but stops the gradient of its input")

    def trains_alike(self, call: ModuleCall) -> bool:
        """Whether training adds nothing but dropout, over enough calls for a rare augmentation to show."""
        calm, keep = tensors_in(self.probe.run(call)), 1 - self.ours.dropout.p
        with self.probe.sandbox.run(self.probe.devices, training=True):
            runs = [
                tensors_in(self.probe.module.forward(*cloned(call.args), **call.kwargs)) for _ in range(_TRAINING_CALLS)
            ]
        for output, expected, results in zip(self.ours._form.outputs, calm, zip(*runs, strict=True), strict=False):
            noisy = torch.stack(results).transpose(1, 2) if self.probe.swaps_axes else torch.stack(results)
            dropped = (noisy == 0) & (expected != 0) & output.dropout
            share = 8 * tolerance(noisy.dtype)
            if not (dropped | torch.isclose(noisy * (keep if output.dropout else 1), expected, share, 1e-6)).all():
                return False
            # Dropout of whole tokens or channels is the same all along some axis.
            varies = ((dropped != dropped.narrow(n, 0, 1)).any() for n, size in enumerate(dropped.shape) if size > 1)
            if output.dropout and 0 < keep < 1 and not all(varies):
                return False
        return True

    def fits(self, length: int) -> bool:
        return self.layout.table(length, self.layout.narrow_shape()) is not None

    def passes_gradients(self, first: Tensor) -> bool:
        with self.probe.sandbox.run(self.probe.devices), torch.enable_grad():
            call = self.probe.call(first.clone().requires_grad_().clone())
            outputs = tensors_in(self.probe.module.forward(*call.args, **cloned(call.kwargs)))
        return outputs[self.layout.reads_values.index(True)].requires_grad

    def find_ranks(self) -> None:
        """With other numbers of axes a pasted module often broadcasts by accident, so those are refused."""
        first = self.input()
        if isinstance(first, Tensor):
            others = [first[0], torch.stack((first, first))]
            ranks = {x.ndim for x in others if self.agrees(self.probe.call(x))}
            ranks |= {first.ndim, *(call.first.ndim for call in self.probe.calls)}
            self.change(ranks=tuple(sorted(ranks)))


def _inherit(probe: ModuleProbe, layout: Layout, ours: Replacement, sinusoid: Sinusoidal) -> None:
    """Take over the attributes that the rest of the model may read, the checkpoint's entries, and the modes."""
    module = probe.module
    with probe.sandbox.run(probe.devices):  # some modules make their table in the first call
        module.forward(*cloned(probe.calls[0].args), **cloned(probe.calls[0].kwargs))
        made, saved = all_tensors(module), module.state_dict()
    for key, tensor in (made | all_tensors(module)).items():
        table = tensor.detach().squeeze((0, 1)) if tensor.ndim == 3 else tensor.detach()
        is_table = table.is_floating_point() and table.shape[1:] == (sinusoid.dim,) and len(table) > 2
        blank = next((row for row in range(2) if is_table and not table[row].any()), None)
        stored, skipped = (
            StoredTensor(tuple(tensor.shape), key in saved, blank=blank),
            0 if blank is None else blank + 1,
        )
        offsets = [
            n for n in (0, -sinusoid.start) if is_table and not first_mismatch(table[skipped:], sinusoid, n + skipped)
        ]
        if offsets:
            ours._stored[key] = stored._replace(offset=offsets[0])
        else:
            ours._stored[key] = stored._replace(values=cloned(tensor).cpu(), matters=_matters(probe, layout, tensor))
    for name, value in vars(module).items():
        if is_constant(value) and not hasattr(ours, name):
            setattr(ours, name, value)
    ours._fixed = probe.reads.attributes - {"training"}
    if any(output.dropout for output in ours._form.outputs):
        ours._fixed -= {"dropout"}
    ours._variables = probe.reads.variables
    ours.train(module.training)
    ours.dropout.train(next((child for child in module.modules() if isinstance(child, nn.Dropout)), module).training)


def _matters(probe: ModuleProbe, layout: Layout, tensor: Tensor) -> bool:
    """Some modules keep one uninitialised number, only to learn their dtype and device from it."""
    if tensor.numel() != 1 or not tensor.is_floating_point():
        return True
    call = probe.call(probe.filled(layout.shape, layout.fill))
    with probe.sandbox.run(probe.devices):
        tensor.data = torch.full_like(tensor, torch.nan)
        return any(x.isnan().any() for x in tensors_in(probe.module.forward(*call.args, **call.kwargs)))

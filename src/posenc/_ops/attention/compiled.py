"""The blocks as an operator that is opaque to `torch.compile`, since their loop would tie a graph to one length."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from posenc._ops.angles import working_dtype
from posenc._ops.attention import blocks, formula, fused, masks, planning, randomness, scores
from posenc._ops.attention.call import WEIGHT, Call
from posenc._ops.attention.lookup import Lookup
from posenc._ops.torch_compat import autograd_inside_operator, without_autocast

# An operator takes only tensors and scalars. `names` and `wanted` are lists of the tensors' names, a line each.
_ARGUMENTS = (
    "Tensor[] tensors, str names, str wanted, "
    "float? scale, float dropout, bool causal, SymInt? window, bool by_position, SymInt? cap, "
    "SymInt[]? first_distances, bool[]? of_keys"
)


def is_worthwhile(call: Call) -> bool:
    """Unless the compiler knows that the call is small. It adds no guard on the lengths."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    batch, heads, queries, keys = call.shape
    if statically_known_true(queries <= planning.FEWEST_QUERIES):
        return False
    return not statically_known_true(batch * heads * queries * keys <= planning.CPU_SCORES)


def serves(call: Call) -> bool:
    """With positions, the operator calls the formula itself, and so must be able to find it and all its weights."""
    if call.formula is None or call.k_positions is None:
        return True
    return call.formula.handle is not None and not call.formula.hides_weights(call.k_positions, call.dtype)


def attend(call: Call) -> Tensor:
    if call.is_counted:
        call = scores.tabulated(call)
    if call.formula is not None:
        call = call.replace(weights=call.formula.weights())
    tensors = call.tensors()
    if call.formula is not None and call.formula.handle is not None:
        tensors["handle"] = call.formula.handle
    if call.formula is not None or call.dropout:
        tensors["seed"] = torch.randint(2**62, (1,), device="cpu")
    wanted = [name for name, x in tensors.items() if x.requires_grad and torch.is_grad_enabled()]
    options = call.scale, call.dropout, call.causal, call.window, call.by_position, call.cap
    lookups = [x.first_distance for x in call.lookups] or None, [x.of_keys for x in call.lookups] or None
    return _forward(list(tensors.values()), "\n".join(tensors), "\n".join(wanted), *options, *lookups)[0]  # type: ignore[no-any-return]


@torch.library.custom_op("posenc::attend", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)")
def _forward(tensors: list[Tensor], names: str, wanted: str, *options: Any) -> tuple[Tensor, Tensor]:
    with _rebuilt(tensors, names, *options) as given, torch.no_grad():
        call = blocks.prepared(given)
        needed = _after_preparing(wanted.splitlines(), call)
        return blocks.forward(call, planning.blocks(call, needed), needed)


@torch.library.custom_op(
    "posenc::attend_backward",
    mutates_args=(),
    schema=f"(Tensor out, Tensor lse, Tensor grad, {_ARGUMENTS}) -> Tensor[]",
)
def _backward(
    out: Tensor, lse: Tensor, grad: Tensor, tensors: list[Tensor], names: str, wanted: str, *options: Any
) -> list[Tensor]:
    with _rebuilt(tensors, names, *options) as given:
        given, leaves = blocks.with_leaves(given, wanted.splitlines())
        with torch.enable_grad():
            call = blocks.prepared(given)
        needed = _after_preparing(list(leaves), call)
        with torch.no_grad():
            plan = planning.blocks(call, needed)
            found = dict(blocks.backward(call, plan, needed, out, lse if fused.serves(call) else None, grad))
        if call.table is not None and call.table.requires_grad and "table" in found and "table" not in leaves:
            weights = {name: leaf for name, leaf in leaves.items() if name.startswith(WEIGHT)}
            gradients = torch.autograd.grad(call.table, list(weights.values()), found["table"], materialize_grads=True)
            found.update((name, x.clone()) for name, x in zip(weights, gradients, strict=True))
    return [
        found[name].to(leaf.dtype).contiguous() if name in found else leaf.new_zeros(leaf.shape)
        for name, leaf in leaves.items()
    ]


@contextmanager
def _rebuilt(
    tensors: Sequence[Tensor],
    names: str,
    scale: float | None,
    dropout: float,
    causal: bool,
    window: int | None,
    by_position: bool,
    cap: int | None,
    first_distances: Sequence[int] | None,
    of_keys: Sequence[bool] | None,
) -> Iterator[Call]:
    """The call, with autograd usable, autocast off, and the same random numbers in both passes."""
    named = dict(zip(names.splitlines(), tensors, strict=True))
    q, k, v = (named[name] for name in fused.INPUTS)
    call = Call(q, k, v, k.shape[2] - q.shape[2], scale, dropout, causal, window, by_position)
    lookups = tuple(
        Lookup(q, None, first, flag) for first, flag in zip(first_distances or (), of_keys or (), strict=True)
    )
    call = call.replace(first_distance=1 - k.shape[2], lookups=lookups, cap=cap).with_tensors(named)
    if "handle" in named:
        call = call.replace(formula=formula.from_handle(named["handle"]))
    states = randomness.seeded(int(named["seed"]), q.device) if "seed" in named else {}
    with autograd_inside_operator(), without_autocast(q), randomness.drawing_from(states, q.device):
        yield masks.counted(call)


def _after_preparing(wanted: list[str], call: Call) -> list[str]:
    """Where a table has taken the place of a formula, it needs a gradient in place of the formula's weights."""
    if call.formula is not None:
        return wanted
    return list(dict.fromkeys("table" if name.startswith(WEIGHT) else name for name in wanted))


@_forward.register_fake
def _forward_shapes(tensors: list[Tensor], *_: Any) -> tuple[Tensor, Tensor]:
    q, _k, v = tensors[:3]
    return q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(q.shape[:3], dtype=working_dtype(q.dtype))


@_backward.register_fake
def _backward_shapes(
    out: Tensor, lse: Tensor, grad: Tensor, tensors: list[Tensor], names: str, wanted: str, *_: Any
) -> list[Tensor]:
    named = dict(zip(names.splitlines(), tensors, strict=True))
    return [named[name].new_empty(named[name].shape) for name in wanted.splitlines()]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, ctx.names, ctx.wanted, *ctx.options = inputs
    ctx.save_for_backward(*output, *tensors)


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
    out, lse, *tensors = ctx.saved_tensors
    gradients = _backward(out, lse, grad, tensors, ctx.names, ctx.wanted, *ctx.options)
    found = dict(zip(ctx.wanted.splitlines(), gradients, strict=True))
    return [found.get(name) for name in ctx.names.splitlines()], None, None, *(None for _ in ctx.options)


_forward.register_autograd(_differentiate, setup_context=_save)

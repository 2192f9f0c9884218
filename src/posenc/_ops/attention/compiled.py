"""The blocks as an operator that is opaque to `torch.compile`, since their loop would tie a graph to one length.

An operator takes only tensors, numbers and strings. So a call crosses as lists of its tensors, integers and floats, and
an outline in JSON that says where each belongs. The operator reads its seed on the host, so no CUDA graph may hold it.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from posenc._ops.angles import working_dtype
from posenc._ops.attention import blocks, fused, masks, plan, randomness, terms
from posenc._ops.attention.call import Call, Record, Result
from posenc._ops.attention.gradients import gradients
from posenc._ops.attention.kernels import flash
from posenc._ops.torch_compat import OUTSIDE_CUDA_GRAPHS, autograd_inside_operator, without_autocast

_ARGUMENTS = "Tensor[] tensors, Tensor? seed, SymInt[] integers, float[] floats, str outline, bool[] wanted"


def is_worthwhile(call: Call) -> bool:
    """Unless the compiler knows that the call is small. It adds no guard on the lengths."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    batch, heads, queries, keys = call.shape
    if statically_known_true(queries <= plan.FEWEST_QUERIES):
        return False
    return not statically_known_true(batch * heads * queries * keys <= plan.CPU_SCORES)


def attend(call: Call) -> Result:
    given, call = call, terms.prepared(call)
    if not all(term.is_recomputable(call) for term in call.terms):
        return blocks.at_once(given)
    tensors: list[Tensor] = []
    integers: list[int] = []
    floats: list[float] = []
    outline = _outline(call, tensors, integers, floats)
    seed = torch.randint(2**62, (1,), device="cpu") if call.is_random else None
    wanted = [x.requires_grad and torch.is_grad_enabled() for x in tensors]
    return Result(*_forward(tensors, seed, integers, floats, outline, wanted))


def _outline(value: Any, tensors: list[Tensor], integers: list[int], floats: list[float]) -> str:
    """It appends to the lists. What cannot cross, such as a function, becomes null."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, (Record, tuple)):
        name = type(value).__name__ if isinstance(value, Record) else "tuple"
        items = [getattr(value, field) for field in value.__match_args__] if isinstance(value, Record) else value
        return "[" + ",".join([f'"{name}"'] + [_outline(item, tensors, integers, floats) for item in items]) + "]"
    kinds: Any = ("tensor", Tensor, tensors), ("integer", int, integers), ("float", float, floats)
    for name, kind, values in kinds:
        if isinstance(value, kind):
            values.append(value)
            return f'"{name}"'
    return "null"


def _filled(outline: Any, values: dict[str, Iterator[Any]]) -> Any:
    if isinstance(outline, str):
        return next(values[outline])
    if not isinstance(outline, list):
        return outline
    name, items = outline[0], [_filled(item, values) for item in outline[1:]]
    return tuple(items) if name == "tuple" else Record.kinds[name](*items)


@contextmanager
def _rebuilt(
    tensors: list[Tensor], seed: Tensor | None, integers: list[int], floats: list[float], outline: str, wanted: Any
) -> Iterator[tuple[list[Tensor], Call, list[bool]]]:
    """Leaves for the tensors, the call prepared from them, and which of its own tensors need gradients.

    Autograd is usable, autocast is off, and both passes draw the same random numbers.
    """
    values = {"tensor": iter(tensors), "integer": iter(integers), "float": iter(floats)}
    given = _filled(json.loads(outline), values)
    states = {} if seed is None else randomness.seeded(int(seed), given.q.device)
    with autograd_inside_operator(), without_autocast(given.q), randomness.drawing_from(states, given.q.device):
        given = blocks.with_leaves(given, wanted)
        with torch.set_grad_enabled(any(wanted)):
            call = blocks.prepared(masks.with_default_positions(given))
        with torch.no_grad():
            yield given.tensors(), call, [x.requires_grad for x in call.tensors()]


@torch.library.custom_op(
    "posenc::attend", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)", **OUTSIDE_CUDA_GRAPHS
)
def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    with _rebuilt(*arguments) as (_, call, wanted):
        return fused.forward(call) or blocks.forward(call, plan.blocks(call, wanted), wanted)


@torch.library.custom_op(
    "posenc::attend_backward",
    mutates_args=(),
    schema=f"(Tensor out, Tensor lse, Tensor grad, Tensor lse_grad, {_ARGUMENTS}) -> Tensor[]",
    **OUTSIDE_CUDA_GRAPHS,
)
def _backward(out: Tensor, lse: Tensor, grad: Tensor, lse_grad: Tensor, *arguments: Any) -> list[Tensor]:
    with _rebuilt(*arguments) as (leaves, call, wanted):
        result = Result(out, lse) if flash.serves(call) else None
        grads = Result(grad, lse_grad if call.needs_lse else None)
        if (totals := fused.backward(call, wanted, grads)) is None:
            totals = blocks.backward(call, plan.blocks(call, wanted), wanted, result, grads)
        found = gradients(call.tensors(), leaves, totals)
    # The results of an operator may not share memory, as those that autograd derives from one total can.
    return [
        leaf.new_zeros(leaf.shape) if x is None else x.to(leaf.dtype, copy=index > 2).contiguous()
        for index, (leaf, x) in enumerate(zip(leaves, found, strict=True))
        if leaf.requires_grad
    ]


@_forward.register_fake
def _forward_shapes(tensors: list[Tensor], *_: Any) -> tuple[Tensor, Tensor]:
    q, _k, v = tensors[:3]
    return q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(q.shape[:3], dtype=working_dtype(q.dtype))


@_backward.register_fake
def _backward_shapes(
    out: Tensor, lse: Tensor, grad: Tensor, lse_grad: Tensor, tensors: list[Tensor], *options: Any
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, is_wanted in zip(tensors, options[-1], strict=True) if is_wanted]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, seed, *ctx.options = inputs
    ctx.save_for_backward(*output, seed, *tensors)


def _differentiate(ctx: Any, grad: Tensor, lse_grad: Tensor) -> tuple[Any, ...]:
    out, lse, seed, *tensors = ctx.saved_tensors
    found = iter(_backward(out, lse, grad, lse_grad, tensors, seed, *ctx.options))
    return [next(found) if is_wanted else None for is_wanted in ctx.options[-1]], None, *(None for _ in ctx.options)


_forward.register_autograd(_differentiate, setup_context=_save)

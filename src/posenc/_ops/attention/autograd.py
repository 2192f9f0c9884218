"""The blocks as one step of autograd, which keeps nothing of the size of the scores."""

from typing import Any

import torch
from torch import Tensor

from posenc._ops.attention import blocks, fused, planning, randomness, sdpa
from posenc._ops.attention.call import Call
from posenc._ops.torch_compat import without_autocast


def attend(call: Call) -> Tensor:
    call = blocks.prepared(call)
    if call.formula is not None and torch.is_grad_enabled():
        with randomness.drawing_from(_states(call), call.q.device):
            hides_weights = call.formula.hides_weights(call.positions()[1], call.dtype)
        if hides_weights:
            return sdpa.attend(call)  # only autograd can find them, and it keeps the whole bias
        call = call.replace(weights=call.formula.weights())
    tensors = call.tensors()
    if not torch.is_grad_enabled() or not any(x.requires_grad for x in tensors.values()):
        return blocks.forward(call, planning.blocks(call, ()), ())[0]
    snapshots = [x.clone() if _is_worth_copying(name, x) else x for name, x in tensors.items()]
    return _Blocks.apply(call.with_tensors({}), list(tensors), *snapshots)  # type: ignore[no-any-return, no-untyped-call]


class _Blocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Call, names: list[str], *tensors: Tensor) -> Tensor:
        call = options.with_tensors(dict(zip(names, tensors, strict=True)))
        ctx.options, ctx.names, ctx.states = options, names, _states(call)
        ctx.wanted = [name for name, is_needed in zip(names, ctx.needs_input_grad[2:], strict=True) if is_needed]
        ctx.plan = planning.blocks(call, ctx.wanted)
        out, lse = blocks.forward(call, ctx.plan, ctx.wanted)
        if not fused.serves(call):
            ctx.save_for_backward(None, None, *tensors)
            return out
        ctx.save_for_backward(out, lse, *tensors)
        return out.clone()  # which the caller may edit

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        call = ctx.options.with_tensors(dict(zip(ctx.names, tensors, strict=True)))
        with without_autocast(grad), randomness.drawing_from(ctx.states, grad.device):
            found = blocks.backward(call, ctx.plan, ctx.wanted, out, lse, grad)
        return None, None, *(found.get(name) for name in ctx.names)


def _states(call: Call) -> randomness.States:
    if call.q.is_cuda and torch.cuda.is_current_stream_capturing() and not call.dropout:
        return {}  # the state cannot be set during a capture
    return randomness.current(call.q.device) if call.dropout or call.formula is not None else {}


def _is_worth_copying(name: str, x: Tensor) -> bool:
    """Callers reuse what has one entry for each token before the backward pass. Autograd checks that the rest stay."""
    if name in ("mask", "dense"):
        return x.shape[2] == 1 or x.is_inference()
    return name.endswith(("_positions", "_documents", "_coordinates"))

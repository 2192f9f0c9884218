"""The blocks as one step of autograd, which keeps nothing of the size of the scores."""

from typing import Any

import torch
from torch import Tensor

from posenc._ops.attention import blocks, fused, plan, randomness
from posenc._ops.attention.call import Call, Result
from posenc._ops.attention.kernels import flash
from posenc._ops.torch_compat import without_autocast


def attend(call: Call) -> Result:
    call = blocks.prepared(call)
    with randomness.drawing_from(_states(call), call.q.device):
        is_recomputable = all(term.is_recomputable(call) for term in call.terms)
    if not is_recomputable:
        return blocks.at_once(call)
    tensors = call.tensors()
    if not torch.is_grad_enabled() or not any(x.requires_grad for x in tensors):
        return Result(*(fused.forward(call) or blocks.forward(call, plan.blocks(call, ()), ())))
    snapshots = [x.clone() if _is_worth_copying(x, call) else x for x in tensors[3:]]
    nothing = torch.empty(0)  # so that only autograd holds the tensors, and can free or offload them
    return Result(*_Blocks.apply(call.map(lambda _: nothing), *tensors[:3], *snapshots))  # type: ignore[no-untyped-call]


class _Blocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outline: Call, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        call = outline.with_tensors(tensors)
        ctx.outline, ctx.states, ctx.wanted = outline, _states(call), ctx.needs_input_grad[1:]
        found = fused.forward(call)
        ctx.blocks = None if found else plan.blocks(call, ctx.wanted)
        out, lse = found or blocks.forward(call, ctx.blocks, ctx.wanted)
        if not call.needs_lse:
            ctx.mark_non_differentiable(lse)
        if not flash.serves(call):
            ctx.save_for_backward(None, None, *tensors)
            return out, lse
        ctx.save_for_backward(out, lse, *tensors)
        return out if call.needs_lse else out.clone(), lse  # the user may edit a final result

    @staticmethod
    def backward(ctx: Any, grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        call = ctx.outline.with_tensors(tensors)
        result = None if out is None else Result(out, lse)
        grads = Result(grad, lse_grad if call.needs_lse else None)
        with without_autocast(grad), randomness.drawing_from(ctx.states, grad.device):
            if (found := fused.backward(call, ctx.wanted, grads)) is None:
                found = blocks.backward(call, ctx.blocks or plan.blocks(call, ctx.wanted), ctx.wanted, result, grads)
        return None, *found


def _states(call: Call) -> randomness.States:
    if call.q.is_cuda and torch.cuda.is_current_stream_capturing() and not call.dropout:
        return {}  # the state cannot be set during a capture
    return randomness.current(call.q.device) if call.is_random else {}


def _is_worth_copying(x: Tensor, call: Call) -> bool:
    """Callers reuse what has one entry for each token before the backward pass. Autograd checks that the rest stay."""
    batch, heads, queries, keys = call.shape
    return x.is_inference() or x.numel() <= batch * heads * max(queries, keys)

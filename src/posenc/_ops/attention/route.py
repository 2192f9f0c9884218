"""Choosing how to run a call: as one SDPA, with a cached bias, as one block, or as many."""

import torch
from torch import Tensor

from posenc._ops.attention import autograd, bias_cache, blocks, compiled, masks, plan, terms
from posenc._ops.attention.call import Call, Result
from posenc._ops.attention.kernels import flash, sdpa
from posenc._ops.torch_compat import autocast_dtype, compiling_plainly, softmax_is_watched, transformed


def attend(call: Call) -> Result:
    dtype = autocast_dtype(call.q)
    if dtype is None:
        return _routed(call)
    with torch.autocast(call.q.device.type, enabled=False):  # or it would round the bias and copy its view
        return _routed(call.replace(q=call.q.to(dtype), k=call.k.to(dtype), v=call.v.to(dtype)))


def needs_standard_operators() -> bool:
    """As export, `torch.func` and `audit` do. The scores are then written out whole."""
    return not compiling_plainly() if transformed() else softmax_is_watched()


def _routed(call: Call) -> Result:
    q, v = call.q, call.v
    if call.is_empty:
        return Result(_zeros(call))
    if call.scale is not None and call.scale <= 0:  # the causal kernels multiply their −∞ by the scale
        call = call.replace(q=q * (-1 if call.scale else 0), scale=-call.scale or 1.0)

    if not transformed() and not softmax_is_watched():
        call = _simplified(call)
        if plan.is_small(call):
            return _small(call)
        in_blocks = autograd.attend
    elif compiling_plainly() and compiled.is_worthwhile(call):
        in_blocks = compiled.attend
    else:
        out = sdpa.as_given(call)
        return blocks.at_once(call) if out is None else Result(out)

    call = flash.with_one_width(call) if q.is_cpu else call
    out = sdpa.as_given(call)
    out, lse = in_blocks(call) if out is None else Result(out)
    return Result(out if out.shape[3] == v.shape[3] else out[..., : v.shape[3]].contiguous(), lse)


def _simplified(call: Call) -> Call:
    """Without the positions, keys and rules that change nothing."""
    mask = call.mask
    if mask.window is not None or mask.beyond is not None or not call.has_default_positions:
        call = masks.trimmed(masks.with_default_positions(call))
    is_padding = mask.allowed is not None and mask.allowed.shape[2] == 1
    if is_padding and call.terms and call.is_readable and mask.allowed.all():  # type: ignore[union-attr]
        return call.with_mask(allowed=None)
    return call


def _small(call: Call) -> Result:
    if (bias := bias_cache.find(call)) is not None:
        return Result(sdpa.with_bias(call, bias))
    if (out := sdpa.as_given(call)) is not None:
        return Result(out)
    if call.terms and call.has_default_positions:
        call = terms.prepared(call)
    if call.needs_lse and not torch.is_grad_enabled() and flash.serves(call):
        return Result(*flash.forward(call))
    return blocks.at_once(call)


def _zeros(call: Call) -> Tensor:
    """They depend on every input, since DDP waits for the gradient of each weight."""
    read = [x for term in call.terms for x in term.inputs()]
    inputs = [x for x in (call.q, call.k, call.v, *call.positions.tensors(), *read) if x.is_floating_point()]
    nothing = torch.stack([x[None][:0].sum().to(call.q.dtype) for x in inputs]).sum()
    return nothing.expand(*call.shape[:3], call.v.shape[3]).clone()

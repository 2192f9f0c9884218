"""A block by matmuls, which gives the log-sum-exps on any device and under any tracer. It writes the scores out."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from posenc._ops.attention import scores
from posenc._ops.attention.call import Call, Result, by_key_head
from posenc._ops.torch_compat import tracer


def attend(call: Call) -> Result:
    return weighted_sum(masked_scores(call), call)


def masked_scores(call: Call) -> Tensor:
    q, k = call.q, call.k
    if not _multiplies_in_16_bits(call):
        return with_bias(by_key_head(q.to(call.dtype) * call.factor, k.to(call.dtype).mT), call)
    grouped = q.reshape(len(k) * k.shape[1], -1, q.shape[3])
    products = _WideProduct.apply(grouped, k.flatten(0, 1))  # type: ignore[no-untyped-call]
    return with_bias(products.view(call.shape) * call.factor, call)


def with_keys_converted(call: Call) -> Call:
    """Where every block would convert them to the dtype of the scores."""
    return call if _multiplies_in_16_bits(call) else call.replace(k=call.k.to(call.dtype))


def with_bias(found: Tensor, call: Call) -> Tensor:
    """These products plus the call's terms, with −∞ at the hidden keys."""
    bias = scores.bias(call)
    if bias.values is None:
        return found
    values = bias.in_order(bias.values)
    return found + values if values.is_floating_point() else found.masked_fill(~values, -math.inf)


def weighted_sum(found: Tensor, call: Call) -> Result:
    """Of the call's values, by the softmax of these scores."""
    hidden = None
    if call.terms or call.mask.may_hide_all_keys:
        hidden = found.detach().amax(3, keepdim=True) == -math.inf
        found = found.masked_fill(hidden, 0)
    weights = torch.nn.functional.dropout(found.softmax(3), call.dropout)
    out = by_key_head(weights.to(call.v.dtype), call.v)  # SDPA too rounds the weights to the dtype of the values
    lse = found.logsumexp(3) if call.needs_lse else None
    if hidden is None:
        return Result(out, lse)
    return Result(out.masked_fill(hidden, 0), None if lse is None else lse.masked_fill(hidden[..., 0], -math.inf))


def _multiplies_in_16_bits(call: Call) -> bool:
    q, k = call.q, call.k
    if q.is_cpu or q.dtype == call.dtype or k.dtype != q.dtype or tracer(q, k):
        return False
    return _has_wide_product(q.device, q.dtype)


@functools.cache
def _has_wide_product(device: torch.device, dtype: torch.dtype) -> bool:
    """Only CUDA has it, from torch 2.8, and for bfloat16 only on newer cards."""
    x = torch.zeros(1, 8, 8, device=device, dtype=dtype)
    try:
        torch.bmm(x, x, out_dtype=torch.float32)
    except (RuntimeError, TypeError):
        return False
    return True


class _WideProduct(torch.autograd.Function):
    """`q @ k.mT` of 16-bit tensors in float32. As in flash attention, its gradient is rounded to 16 bits."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor) -> Tensor:
        ctx.save_for_backward(q, k)
        return torch.bmm(q, k.mT, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        q, k = ctx.saved_tensors
        grad = grad.to(q.dtype)
        return grad @ k, grad.mT @ q

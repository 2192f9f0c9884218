"""A block by matmuls, which gives the log-sum-exps on any device and under any tracer. It writes the scores out."""

import math

import torch
from torch import Tensor

from posenc._ops.attention import scores
from posenc._ops.attention.call import Call, Result, by_key_head


def attend(call: Call) -> Result:
    return weighted_sum(masked_scores(call), call)


def masked_scores(call: Call) -> Tensor:
    return with_bias(by_key_head(call.q.to(call.dtype) * call.factor, call.k.to(call.dtype).mT), call)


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

"""A block by matmuls, which gives the log-sum-exps on any device and under any tracer. It writes the scores out."""

import math

import torch
from torch import Tensor

from posenc._ops.attention import scores
from posenc._ops.attention.call import Call, Result, by_key_head


def attend(call: Call) -> Result:
    return weighted_sum(masked_scores(call), call)


def masked_scores(call: Call) -> Tensor:
    """With −∞ at the hidden keys."""
    found = by_key_head(call.q.to(call.dtype) * call.factor, call.k.to(call.dtype).mT)
    bias = scores.bias(call)
    if bias.values is None:
        return found
    values = bias.in_order(bias.values)
    return found + values if values.is_floating_point() else found.masked_fill(~values, -math.inf)


def weighted_sum(found: Tensor, call: Call) -> Result:
    """Of the call's values, by the softmax of these scores."""
    hidden = found.detach().amax(3, keepdim=True) == -math.inf
    found = found.masked_fill(hidden, 0)
    weights = torch.nn.functional.dropout(found.softmax(3), call.dropout)
    out = by_key_head(weights, call.v.to(call.dtype)).masked_fill(hidden, 0).to(call.q.dtype)
    if not call.needs_lse:
        return Result(out)
    return Result(out, found.logsumexp(3).masked_fill(hidden[..., 0], -math.inf))

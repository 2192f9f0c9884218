"""A block on the CPU's flash kernel, which also gives the log-sum-exp of each query's scores.

Given those, the backward pass needs no second softmax, and any run of keys can be taken alone.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from posenc._ops.attention import scores
from posenc._ops.attention.call import Call
from posenc._ops.attention.gradients import gradients
from posenc._ops.torch_compat import cpu_flash_attention, cpu_flash_attention_backward, sdpa_is_fused


def serves(call: Call) -> bool:
    if call.dropout or not call.is_readable:
        return False
    return sdpa_is_fused(call.q, call.k, call.v, call.q.new_empty(1, 1, 1, 1, dtype=call.dtype))


def with_one_width(call: Call) -> Call:
    """The kernel needs q, k and v equally wide, with adjacent channels. SDPA's fallback keeps every score."""
    width = max(call.q.shape[3], call.v.shape[3])

    def widened(x: Tensor) -> Tensor:
        x = x if x.shape[3] == width else pad(x, (0, width - x.shape[3]))
        return x if x.stride(3) == 1 else x.clone(memory_format=torch.contiguous_format)

    scale = call.scale if width == call.q.shape[3] else call.factor
    return call.replace(q=widened(call.q), k=widened(call.k), v=widened(call.v), scale=scale)


def forward(call: Call) -> tuple[Tensor, Tensor]:
    bias = scores.bias(call)
    values = _floats(bias.values, call)
    out, lse = cpu_flash_attention(bias.in_order(call.q), call.k, call.v, values, call.scale)
    if call.needs_lse and values is not None:
        lse = lse.masked_fill(values.amax(3) == -math.inf, -math.inf)
    return bias.result(out), bias.in_order(lse)


def backward(call: Call, out: Tensor, lse: Tensor, grad: Tensor) -> list[Tensor]:
    """The gradients of q, k and v."""
    bias = scores.bias(call)
    q, out, lse, grad = map(bias.in_order, (call.q, out, lse, grad))
    q_grad, k_grad, v_grad = cpu_flash_attention_backward(
        grad, q, call.k, call.v, out, lse, _floats(bias.values, call), call.scale
    )
    return [bias.in_order(q_grad), k_grad, v_grad]


def backward_with_bias(call: Call, out: Tensor, lse: Tensor, grad: Tensor) -> list[Tensor | None]:
    """The gradient of each of the call's tensors that requires one. The kernel has none for a bias, so by matmuls."""
    with torch.enable_grad():
        bias = scores.bias(call)
        values = _floats(bias.values, call)
    batch, heads, queries, _ = call.shape

    def grouped(x: Tensor) -> Tensor:
        return bias.in_order(x).to(call.dtype).reshape(batch, heads // call.group, call.group * queries, -1)

    q, out, grad = grouped(call.q) * call.factor, grouped(out), grouped(grad)
    k, v = call.k.to(call.dtype), call.v.to(call.dtype)
    weights = q @ k.mT
    if values is not None:
        weights.view(call.shape).add_(values)
    weights.sub_(grouped(lse)).exp_()
    score_grad = (grad @ v.mT).sub_((grad * out).sum(-1, keepdim=True)).mul_(weights)

    q_grad = bias.in_order((score_grad @ k).view(batch, heads, queries, -1)) * call.factor
    found: list[Tensor | None] = [q_grad, score_grad.mT @ q, weights.mT @ grad]
    if values is None or not values.requires_grad:
        return found
    bias_grad = score_grad.view(call.shape).sum_to_size(values.shape)
    return found + gradients([values], call.tensors()[3:], [bias_grad])


def _floats(bias: Tensor | None, call: Call) -> Tensor | None:
    if bias is None:
        return None
    if not bias.is_floating_point():
        bias = torch.where(bias, bias.new_zeros((), dtype=call.dtype), -math.inf)
    return bias.contiguous() if bias.stride(3) > 1 else bias  # torch 2.6 takes this stride for 1

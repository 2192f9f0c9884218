"""A block on the CPU's fused kernel, which also gives the log-sum-exp of each query's scores.

Given those, the backward pass needs no second softmax, and any run of keys can be taken alone.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from posenc._ops.attention import scores
from posenc._ops.attention.call import Call
from posenc._ops.torch_compat import cpu_flash_attention, cpu_flash_attention_backward, sdpa_is_fused

INPUTS = ("q", "k", "v")


def serves(call: Call) -> bool:
    if call.dropout or not call.is_readable:
        return False
    return sdpa_is_fused(call.q, call.k, call.v, call.q.new_empty(1, 1, 1, 1, dtype=call.dtype))


def forward(call: Call) -> tuple[Tensor, Tensor]:
    """The log-sum-exp of a query that masks leave with no key is −∞."""
    terms = scores.terms(call)
    out, lse = cpu_flash_attention(terms.in_order(call.q), call.k, call.v, _floats(terms.bias, call), call.scale)
    lse = terms.in_order(lse)
    return terms.result(out), lse if terms.blind is None else lse.masked_fill(terms.blind[..., 0], -math.inf)


def backward(call: Call, out: Tensor, lse: Tensor, grad: Tensor) -> dict[str, Tensor]:
    """The gradients of q, k and v."""
    terms = scores.terms(call)
    q, out, lse, grad = map(terms.in_order, (call.q, out, lse, grad))
    q_grad, k_grad, v_grad = cpu_flash_attention_backward(
        grad, q, call.k, call.v, out, lse, _floats(terms.bias, call), call.scale
    )
    return {"q": terms.in_order(q_grad), "k": k_grad, "v": v_grad}


def backward_with_bias(
    call: Call, out: Tensor, lse: Tensor, grad: Tensor, leaves: Mapping[str, Tensor]
) -> dict[str, Tensor | None]:
    """Also those of the leaves that the bias is made from. The kernel has none for a bias, so this is by matmuls."""
    with torch.enable_grad():
        terms = scores.terms(call)
        bias = _floats(terms.bias, call)
    assert bias is not None
    batch, heads, queries, keys = call.shape

    def by_key_head(x: Tensor) -> Tensor:
        return terms.in_order(x).to(call.dtype).reshape(batch, heads // call.group, call.group * queries, -1)

    q, out, grad = by_key_head(call.q) * call.factor, by_key_head(out), by_key_head(grad)
    k, v = call.k.to(call.dtype), call.v.to(call.dtype)
    weights = q @ k.mT
    weights.view(call.shape).add_(bias)
    weights.sub_(by_key_head(lse)).exp_()
    score_grad = (grad @ v.mT).sub_((grad * out).sum(-1, keepdim=True)).mul_(weights)

    found: dict[str, Tensor | None] = {
        "q": terms.in_order((score_grad @ k).view(batch, heads, queries, -1)) * call.factor,
        "k": score_grad.mT @ q,
        "v": weights.mT @ grad,
    }
    sources = {name: leaf for name, leaf in leaves.items() if name not in INPUTS}
    if bias.requires_grad:
        bias_grad = score_grad.view(batch, heads, queries, keys).sum_to_size(bias.shape)
        gradients = torch.autograd.grad(bias, list(sources.values()), bias_grad, allow_unused=True)
        found.update(zip(sources, gradients, strict=True))
    return found


def _floats(bias: Tensor | None, call: Call) -> Tensor | None:
    if bias is None:
        return None
    if not bias.is_floating_point():
        bias = torch.where(bias, bias.new_zeros((), dtype=call.dtype), -math.inf)
    return bias.contiguous() if bias.stride(3) > 1 else bias  # torch 2.6 takes this stride for 1

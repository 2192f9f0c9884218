"""Cached biases for small calls, where making the bias would take longer than the attention."""

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from posenc._ops import table_cache
from posenc._ops.attention import plan, scores, terms
from posenc._ops.attention.call import Call, Positions
from posenc._ops.attention.terms.formula import Formula
from posenc._ops.torch_compat import is_observed, tracer, tracing, unobserved

MOST_QUERIES = 128
MOST_SCORES = 2**21


def find(call: Call) -> Tensor | None:
    """For a formula with a key. The queries are the last of the keys, so a larger bias ends with this one."""
    q, formula = call.q, call.terms[0] if len(call.terms) == 1 else None
    if not isinstance(formula, Formula) or formula.key is None or call.needs_lse or not call.is_toeplitz or tracing(q):
        return None
    _, heads, queries, keys = call.shape
    rows, columns = 1 << (queries - 1).bit_length(), 1 << max(8, (keys - 1).bit_length())
    if queries > MOST_QUERIES or heads * rows * columns > MOST_SCORES or call.positions.shift != keys - queries:
        return None
    if (key := _key(formula, call.mask.causal, call.mask.window, q, rows)) is None:
        return None
    found = table_cache.find(key, q)
    if found is None or found.shape[3] < keys:
        size = heads * rows * columns * (call.dtype if q.is_cpu else q.dtype).itemsize
        found = table_cache.store(key, q, size, lambda: _made(call, rows, columns))
    if found is None:
        with unobserved():
            found = _made(call, queries, keys)
    found = found[:, :, -queries:, -keys:]
    return found if q.is_cpu else found.clone(memory_format=torch.contiguous_format)  # kernels need it aligned


def shortcut(q: Any, k: Any, v: Any, formula: Formula, causal: Any, scale: Any) -> Tensor | None:
    """Attention on the CPU with a cached bias and no other argument, or None to leave the call to the full path.

    For a short decode step, the usual checks and routing would take longer than SDPA.
    """
    if type(q) is not Tensor or type(k) is not Tensor or type(v) is not Tensor or formula.key is None:
        return None
    if is_observed() or not q.is_cpu or q.is_nested or k.is_nested or v.is_nested or type(causal) is not bool:
        return None
    shape, k_shape, dtype = q.shape, k.shape, q.dtype
    if len(shape) != 4 or len(k_shape) != 4 or v.shape != k_shape or k.dtype != dtype or v.dtype != dtype:
        return None
    (batch, heads, queries, width), (k_batch, k_heads, keys, k_width) = shape, k_shape
    if not (0 < queries <= keys and 0 < batch == k_batch and width == k_width and k_heads and heads % k_heads == 0):
        return None
    if scale is not None and not (type(scale) is float and 0 < scale < math.inf):
        return None
    if queries > plan.FEWEST_QUERIES and batch * heads * queries * keys > plan.CPU_SCORES:
        return None
    rows = 1 << (queries - 1).bit_length()
    bias = table_cache.find(_key(formula, causal, None, q, rows), q)
    if bias is None or bias.shape[3] < keys:
        return None
    bias = bias.narrow(3, -keys, keys) if rows == queries else bias[:, :, -queries:, -keys:]
    return scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=heads != k_heads)


def _key(formula: Formula, causal: bool, window: int | None, q: Tensor, rows: int) -> Hashable:
    """A learned formula's key holds the bytes of its weight, so that no way of changing the weight can go unseen."""
    if not formula.listed:
        return formula.key, causal, window, q.dtype, rows
    (weight,) = formula.listed
    if (weight.requires_grad and torch.is_grad_enabled()) or not weight.is_cpu or tracer(weight):
        return None
    values = weight.detach().view(torch.int16) if weight.dtype == torch.bfloat16 else weight
    return formula.key, causal, window, q.dtype, rows, weight.dtype, values.numpy(force=True).tobytes()


def _made(call: Call, queries: int, keys: int) -> Tensor:
    q, k = (call.q.new_empty(1, call.q.shape[1], length, 0) for length in (queries, keys))
    bias = scores.bias(terms.prepared(call.replace(q=q, k=k, positions=Positions(keys - queries))), for_sdpa=True)
    assert bias.values is not None
    return bias.in_order(bias.values).contiguous()

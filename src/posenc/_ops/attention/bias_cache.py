"""Cached biases for small calls, where making the bias would take longer than the attention."""

import torch
from torch import Tensor

from posenc._ops import table_cache
from posenc._ops.attention import scores, terms
from posenc._ops.attention.call import Call, Positions
from posenc._ops.attention.terms.formula import Formula
from posenc._ops.torch_compat import tracing, unobserved

MOST_QUERIES = 128
MOST_SCORES = 2**21


def find(call: Call) -> Tensor | None:
    """For a formula that never changes. The queries are the last of the keys, so a larger bias ends with this one."""
    q, formula = call.q, call.terms[0] if len(call.terms) == 1 else None
    if not isinstance(formula, Formula) or formula.key is None or call.needs_lse or not call.is_toeplitz or tracing(q):
        return None
    _, heads, queries, keys = call.shape
    rows, columns = 1 << (queries - 1).bit_length(), 1 << max(8, (keys - 1).bit_length())
    if queries > MOST_QUERIES or heads * rows * columns > MOST_SCORES or call.positions.shift != keys - queries:
        return None
    key = formula.key, call.mask.causal, call.mask.window, q.dtype, rows
    found = table_cache.find(key, q)
    if found is None or found.shape[3] < keys:
        size = heads * rows * columns * (call.dtype if q.is_cpu else q.dtype).itemsize
        found = table_cache.store(key, q, size, lambda: _made(call, rows, columns))
    if found is None:
        with unobserved():
            found = _made(call, queries, keys)
    found = found[:, :, -queries:, -keys:]
    return found if q.is_cpu else found.clone(memory_format=torch.contiguous_format)  # kernels need it aligned


def _made(call: Call, queries: int, keys: int) -> Tensor:
    q, k = (call.q.new_empty(1, call.q.shape[1], length, 0) for length in (queries, keys))
    bias = scores.bias(terms.prepared(call.replace(q=q, k=k, positions=Positions(keys - queries))), for_sdpa=True)
    assert bias.values is not None
    return bias.in_order(bias.values).contiguous()

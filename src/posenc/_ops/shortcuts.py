"""The commonest small calls, straight from a cached table. For one token, the usual checks would double the time.

Each gives what the full path would, or None to leave the call to it. That covers every wrong argument, since only a
call that passed the checks has left a table under its key.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from posenc._ops import table_cache
from posenc._ops.angles import Angles
from posenc._ops.backends import FUNCTIONAL, choose
from posenc._ops.constant import Constant
from posenc._ops.engines import eager, traced
from posenc._ops.engines.base import Pairing
from posenc._ops.torch_compat import autocasting, exporting
from posenc.checks import MAX_POSITION

_PAIRINGS = {layout: Pairing(layout == "interleaved", 2, False, 0) for layout in eager.ROTATIONS}
_WORKING = {
    dtype: torch.promote_types(dtype, torch.float32)
    for dtype in (torch.half, torch.bfloat16, torch.float, torch.double)
}


def add_sinusoid(x: Any, formula: bytes, layout: str, dim: int, start: int, offset: Any, seq_dim: int) -> Tensor | None:
    if type(x) is not Tensor or type(offset) is not int or x.is_nested:
        return None
    engine = choose(x)
    if engine is FUNCTIONAL:  # selective checkpointing needs the same operations whether or not a table is cached
        return None
    if (name := engine.cache_name) is None:
        # In a graph, each function that a call passes through becomes a guard, which is checked at every call.
        if not is_dynamo_compiling() or exporting():
            return None
        if x.dtype != torch.float32 or x.ndim < 2 or x.shape[-1] != dim or seq_dim != -2:
            return None
        rows = traced.constant_rows(formula, start + offset, x.shape[-2], layout, dim, x.dtype, x.device)
        return None if rows is None else x + rows
    table = table_cache.find(table_cache.rows_key(name, formula, layout, dim, x.dtype, 1.0), x)
    shape, first = x.shape, start + offset
    is_sequence_first = seq_dim == 0 and len(shape) == 3
    if table is None or len(shape) < 2 or shape[-1] != dim or not (seq_dim == -2 or is_sequence_first):
        return None
    end = first + shape[seq_dim]
    if first < 0 or end > table.shape[0]:
        return None
    if end == first + 1:
        return x.add(table[first])
    return x.add(table[first:end, None] if is_sequence_first else table[first:end])


def rotate(
    xs: Sequence[Any], turns: Constant, pairs: int, gain: float, layout: str, positions: Any, offset: Any, seq_dim: int
) -> Sequence[Tensor] | None:
    q, k = xs[0], xs[-1]
    if type(q) is not Tensor or type(k) is not Tensor or type(offset) is not int or q.is_nested or k.is_nested:
        return None
    if ((q.requires_grad or k.requires_grad) and torch.is_grad_enabled()) or is_dynamo_compiling():
        return None
    shape, k_shape, dtype = q.shape, k.shape, q.dtype
    if len(shape) != 4 or len(k_shape) != 4 or seq_dim != -2 or layout not in eager.ROTATIONS:
        return None
    if dtype != k.dtype or dtype not in _WORKING or not ((q.is_cpu and k.is_cpu) or q.device == k.device):
        return None
    engine = choose(q, xs)
    if engine.cache_name is None or engine is FUNCTIONAL:
        return None
    batch, heads, length, width = shape
    if k_shape != (batch, k_shape[1], length, width) or width < 2 * pairs:
        return None
    if engine is not eager.EAGER:  # the C kernel, which computes its own angles
        if positions is not None or abs(offset) > MAX_POSITION:
            return None
        return engine.rotate(xs, Angles(turns.master, None, offset, gain), _PAIRINGS[layout])
    key = table_cache.rows_key(engine.cache_name, turns.key, eager.ROTATIONS[layout], 4 * pairs, _WORKING[dtype], gain)
    if q.numel() > eager.FEW_ELEMENTS or (table := table_cache.find(key, q)) is None:
        return None
    if positions is None:
        if offset < 0 or offset + length > table.shape[0]:
            return None
        rows = table[offset] if length == 1 else table[offset : offset + length]
    else:
        is_usual = type(positions) is Tensor and positions.dtype == torch.int64 and positions.is_cpu and q.is_cpu
        if not is_usual or offset or positions.shape != (batch, length):
            return None
        try:
            rows = torch.embedding(table, positions).unsqueeze(1)
        except IndexError:  # on the CPU the lookup checks its range, for less than a separate check would cost
            return None
    factors, interleaved = rows.split_with_sizes((2 * pairs, 2 * pairs), -1), layout == "interleaved"
    if dtype == table.dtype or q is k or length > 1 or autocasting():
        return [eager.rotated(x, factors, interleaved) for x in xs]
    # 16 bits take five operations for each tensor, so a decode step joins the two.
    both = eager.rotated(torch.cat((q, k), 1).float(), factors, interleaved)
    return [part.type_as(q) for part in both.split_with_sizes((heads, k_shape[1]), 1)]

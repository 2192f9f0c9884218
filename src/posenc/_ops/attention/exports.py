"""A relative bias in the forms that other attention functions take."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from posenc._ops.attention import masks
from posenc._ops.attention.terms.formula import BiasFunction
from posenc._ops.attention.terms.table import matrix
from posenc._ops.torch_compat import capturing, transformed

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]

PIECES = 16  # of a large bias, so that the formula's temporaries stay small beside it
SMALL_BIAS = 2**16  # pairs of a query and a key
MOST_DISTANCES = 2**22  # in the table of a score_mod


def default_bias(at: BiasFunction, queries: int, keys: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """At the default positions, `(heads, queries, keys)`."""
    if transformed() or queries == 0:
        index = torch.arange(keys, device=device)
        return at(index - index[keys - queries :, None], dtype)
    return matrix(at(torch.arange(1 - keys, queries, device=device), dtype), keys)


def bias(at: BiasFunction, q_positions: Tensor, k_positions: Tensor, dtype: torch.dtype) -> Tensor:
    """`(rows, heads, queries, keys)`."""
    queries, keys = q_positions.shape[1], k_positions.shape[1]

    def piece(some_queries: slice) -> Tensor:
        return at(masks.distances(q_positions[:, some_queries], k_positions), dtype).transpose(0, 1)

    if transformed() or queries * keys <= SMALL_BIAS:
        return piece(slice(None))
    step = math.ceil(queries / PIECES)
    first = piece(slice(step))
    out = first.new_empty(*first.shape[:2], queries, keys)
    for start in range(0, queries, step):
        out[:, :, start : start + step] = piece(slice(start, start + step)) if start else first
    return out


def default_score_mod(at: BiasFunction, queries: int, keys: int, dtype: torch.dtype, device: torch.device) -> ScoreMod:
    table = at(torch.arange(1 - keys, queries, device=device), dtype)
    return lambda score, batch, head, query, key: score + table[head, key - query + (queries - 1)]


def score_mod(at: BiasFunction, q_positions: Tensor, k_positions: Tensor, dtype: torch.dtype) -> ScoreMod:
    """A table where the distances can be listed, since compiled FlexAttention takes only pointwise formulas."""
    q_positions, k_positions = q_positions.clone(), k_positions.clone()  # the table must not go stale

    def distance(batch: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return _of_token(k_positions, batch, key) - _of_token(q_positions, batch, query)

    is_whole = not q_positions.is_floating_point() and not k_positions.is_floating_point()
    if is_whole and not capturing(k_positions) and q_positions.numel() and k_positions.numel():
        lowest, highest = masks.distance_range(q_positions, k_positions)
        if highest - lowest < MOST_DISTANCES:
            table = at(torch.arange(lowest, highest + 1, device=k_positions.device), dtype)
            return lambda score, batch, head, query, key: score + table[head, distance(batch, query, key) - lowest]
    return lambda score, batch, head, query, key: score + at(distance(batch, query, key), dtype)[head]


def _of_token(positions: Tensor, batch: Tensor, token: Tensor) -> Tensor:
    return positions[batch, token] if len(positions) > 1 else positions[0][token]

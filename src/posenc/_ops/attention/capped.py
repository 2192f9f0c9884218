"""Calls in which distant keys are scored by another pair of query and key than near ones, as in ReRoPE.

Such a call is split into pieces that are ordinary calls: the near keys, the far ones behind, and the far ones ahead.
Their results are merged by their log-sum-exps. No other file knows of the cap.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from posenc._ops.attention import masks, route
from posenc._ops.attention.call import Call, Result
from posenc._ops.attention.kernels import matmuls
from posenc._ops.torch_compat import autocast_dtype, transformed, without_autocast

#: See `functional.Far`.
Move = Callable[[Tensor, Tensor, int], Tensor]
BEHIND, AHEAD = 1, -1


def attend(call: Call, cap: int, move: Move, start: int) -> Tensor:
    """With far keys, at `cap` or more apart, for the queries from position `start` on."""
    _, _, queries, keys = call.shape
    early = _queries_before(call, start) if start else 0
    if early is None:
        is_early = call.position_tensors()[0][:, None, :, None] < start
        return torch.where(is_early, route.attend(call).out, _in_pieces(call, cap, move))
    if early == 0:
        return _in_pieces(call, cap, move)
    if early == queries:
        return route.attend(call).out
    seen = early + call.positions.shift if call.mask.causal and not call.mask.by_position else keys
    first = call.part(call.whole()._replace(queries=slice(0, early), keys=slice(0, seen)))
    rest = call.part(call.whole()._replace(queries=slice(early, queries)))
    return torch.cat((route.attend(first).out, _in_pieces(rest, cap, move)), 2)


def _queries_before(call: Call, position: int) -> int | None:
    """How many stand before a position, if that can be known and they are the same first ones in every row."""
    queries = call.shape[2]
    if call.has_default_positions and not transformed():
        return min(max(position - call.positions.shift, 0), queries)
    if not call.is_readable:
        return None
    is_before = call.position_tensors()[0] < position
    count = int(is_before[:1].sum())
    return count if (is_before == (torch.arange(queries, device=is_before.device) < count)).all() else None


def _in_pieces(call: Call, cap: int, move: Move) -> Tensor:
    sides = _sides(call, cap)
    if not sides:
        return route.attend(call).out
    near = call.with_mask(window=cap)
    if route.needs_standard_operators():
        return _in_one_softmax(near, [_far(call, cap, move, side)[0] for side in sides])
    total = route.attend(near.replace(needs_lse=True))
    dtype = total.out.dtype
    for side in sides:
        total = _merged(total, _far_result(call, cap, move, side))
    return total.out.to(dtype)


def _far(call: Call, cap: int, move: Move, side: int) -> tuple[Call, tuple[int, int]]:
    """The piece for one side, and how many of the first and of the last queries it leaves out."""
    q_positions, k_positions = call.position_tensors()
    piece, left_out = call.with_mask(beyond=-side * cap), (0, 0)
    if not transformed() and not route.needs_standard_operators():
        piece, (_, _, queries, keys) = masks.with_default_positions(piece), call.shape
        if piece.has_default_positions and side == BEHIND:
            left_out = max(cap - piece.positions.shift, 0), 0
        elif piece.has_default_positions:
            left_out = 0, max(queries + piece.positions.shift + cap - keys, 0)
        block = piece.whole()._replace(queries=slice(left_out[0], queries - left_out[1]))
        block = block._replace(keys=masks.key_span(piece, block))
        piece, q_positions, k_positions = piece.part(block), q_positions[:, block.queries], k_positions[:, block.keys]
    return piece.replace(q=move(piece.q, q_positions, side), k=move(piece.k, k_positions, 0), needs_lse=True), left_out


def _far_result(call: Call, cap: int, move: Move, side: int) -> Result:
    """For all the queries."""
    piece, left_out = _far(call, cap, move, side)
    out, lse = route.attend(piece)
    if left_out == (0, 0):
        return Result(out, lse)
    del piece  # its moved queries and keys are as large as the result
    assert lse is not None
    return Result(pad(out, (0, 0, *left_out)), pad(lse, left_out, value=torch.finfo(lse.dtype).min))


def _merged(one: Result, other: Result) -> Result:
    """The result of one softmax over the keys of both."""
    assert one.lse is not None
    assert other.lse is not None
    share = (other.lse - one.lse).sigmoid()[..., None]
    out = torch.lerp(one.out.to(share.dtype), other.out.to(share.dtype), share)
    return Result(out, torch.logaddexp(one.lse, other.lse))


def _in_one_softmax(near: Call, far: list[Call]) -> Tensor:
    """Each pair of query and key is in one piece at most, and has the score −∞ in the others."""
    dtype = autocast_dtype(near.q) or near.q.dtype
    with without_autocast(near.q):
        scores = [matmuls.masked_scores(piece) for piece in [near, *far]]
        return matmuls.weighted_sum(functools.reduce(torch.maximum, scores), near).out.to(dtype)


def _sides(call: Call, cap: int) -> list[int]:
    """Those on which a query may see a key that is `cap` or more away."""
    mask = call.mask
    if call.is_empty or (mask.window is not None and mask.window <= cap):
        return []
    has_behind, has_ahead = True, not (mask.causal and (call.has_default_positions or mask.by_position))
    if call.has_default_positions and not transformed():  # a graph must serve every length
        lowest, highest = call.distance_range()
        has_behind, has_ahead = lowest <= -cap, has_ahead and highest >= cap
    elif call.is_readable:
        q_positions, k_positions = call.position_tensors()
        is_in_order = mask.causal and bool((k_positions.diff() >= 0).all())
        # Each is negated, so that a position of NaN does not hide that others are far apart.
        has_behind = not (k_positions.amin(1) - q_positions.amax(1) > -cap).all()
        has_ahead = has_ahead and not is_in_order and not (k_positions.amax(1) - q_positions.amin(1) < cap).all()
    return [BEHIND] * has_behind + [AHEAD] * has_ahead

"""Calls in which distant keys are scored by another pair of query and key than near ones, as in ReRoPE.

Such a call is split into pieces that are ordinary calls: the near keys, the far ones behind, and the far ones ahead.
Their results are merged by their log-sum-exps. To the later steps a piece is only a call whose mask has a `window`
or a `beyond`.

At a temperature `T`, a far piece has its scores divided by `T`, and its log-sum-exp multiplied by `T`.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from posenc._ops.attention import masks, route
from posenc._ops.attention.call import Block, Call, Result
from posenc._ops.attention.kernels import matmuls
from posenc._ops.torch_compat import autocast_dtype, transformed, without_autocast

#: See `functional.Far`.
Move = Callable[[Tensor, Tensor, int], Tensor]
BEHIND, AHEAD = 1, -1


def attend(call: Call, cap: int, move: Move, start: int, temperature: float) -> Tensor:
    """With far keys, at `cap` or more apart, for the queries from position `start` on."""
    _, _, queries, keys = call.shape
    early = _queries_before(call, start) if start else 0
    if early is None:
        is_early = call.position_tensors()[0][:, None, :, None] < start
        return torch.where(is_early, route.attend(call).out, _in_pieces(call, cap, move, temperature))
    if early == 0:
        return _in_pieces(call, cap, move, temperature)
    if early == queries:
        return route.attend(call).out
    seen = early + call.positions.shift if call.mask.causal and not call.mask.by_position else keys
    first = call.part(call.whole()._replace(queries=slice(0, early), keys=slice(0, seen)))
    rest = call.part(call.whole()._replace(queries=slice(early, queries)))
    return torch.cat((route.attend(first).out, _in_pieces(rest, cap, move, temperature)), 2)


def is_long_step(call: Call, cap: int, start: int) -> bool:
    """Whether it is a decode step on the CPU that has far keys, and sees most of its keys."""
    if call.q.shape[2] != 1 or not call.is_readable or call.mask.window is not None or autocast_dtype(call.q):
        return False
    return call.k.shape[2] > max(cap, start) and _queries_before(call, start) == 0 and bool(_sides(call, cap))


def step(
    call: Call, cap: int, step_scores: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor], temperature: float
) -> Tensor:
    """One softmax over the scheme's own scores, which it can compute without moving the keys."""
    batch, heads, _, keys = call.shape
    q = call.q.to(call.dtype).reshape(batch, heads // call.group, call.group, -1) * call.factor
    products = step_scores(q, call.k, *call.position_tensors()).view(batch, heads, 1, keys)
    if call.has_default_positions:
        call = call.with_mask(causal=False)  # the query is the last token
    scores = matmuls.with_bias(products, call)
    if temperature != 1 and call.has_default_positions:
        far, near = scores.tensor_split([keys - cap], 3)
        scores = torch.cat((_beside_near(far / temperature, temperature), near), 3)
    elif temperature != 1:
        q_position, k_positions = call.position_tensors()
        for side in _sides(call, cap):
            is_far = (side * (q_position - k_positions) >= cap)[:, None, None]
            far = torch.where(is_far, scores / temperature, -math.inf)
            scores = torch.where(is_far, _beside_near(far, temperature), scores)
    return matmuls.weighted_sum(scores, call).out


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


def _in_pieces(call: Call, cap: int, move: Move, temperature: float) -> Tensor:
    sides = _sides(call, cap)
    if not sides:
        return route.attend(call).out
    near, far = call.with_mask(window=cap), _at_temperature(call, temperature)
    if route.needs_standard_operators():
        pieces = [_moved(far.with_mask(beyond=-side * cap), call, move, side) for side in sides]
        return _in_one_softmax(near, pieces, temperature)
    total = route.attend(near.replace(needs_lse=True))
    dtype = total.out.dtype
    for side in sides:
        out, lse = _far_result(far, cap, move, side)
        total = _merged(total, Result(out, lse * temperature))
    return total.out.to(dtype).contiguous()


def _at_temperature(call: Call, temperature: float) -> Call:
    """With its scores divided by that. `attend` has refused any term that is not dense."""
    if temperature == 1:
        return call
    terms = tuple([term.map(lambda bias: bias.to(call.dtype) / temperature) for term in call.terms])
    return call.replace(scale=call.factor / temperature, terms=terms)


def _beside_near(scores: Tensor, temperature: float) -> Tensor:
    """The scores of a far piece, lowered until their log-sum-exp is `temperature` times what it was."""
    if temperature == 1:
        return scores
    has_no_key = scores.detach().amax(3, keepdim=True) == -math.inf
    return scores - (1 - temperature) * scores.masked_fill(has_no_key, 0).logsumexp(3, keepdim=True)


def _far_result(call: Call, cap: int, move: Move, side: int) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp for all the queries, though only those that have a far key are run."""
    piece, block = call.with_mask(beyond=-side * cap), None
    if not transformed():
        piece = masks.with_default_positions(piece)
        block = piece.whole()._replace(queries=masks.query_span(piece))
        block = block._replace(keys=masks.key_span(piece, block))
    out, lse = route.attend(_moved(piece, call, move, side, block))
    assert lse is not None
    if block is None or block.shape[2] == call.shape[2]:
        return out, lse
    left_out = block.queries.start, call.shape[2] - block.queries.stop
    return pad(out, (0, 0, *left_out)), pad(lse, left_out, value=-math.inf)


def _moved(piece: Call, call: Call, move: Move, side: int, block: Block | None = None) -> Call:
    """A block of a far piece, with its own queries and keys. `call` has their true positions."""
    q_positions, k_positions = call.position_tensors()
    if block is not None:
        piece, q_positions, k_positions = piece.part(block), q_positions[:, block.queries], k_positions[:, block.keys]
    return piece.replace(q=move(piece.q, q_positions, side), k=move(piece.k, k_positions, 0), needs_lse=True)


def _merged(one: Result, other: Result) -> Result:
    """The result of one softmax over the keys of both."""
    assert one.lse is not None
    assert other.lse is not None
    lse = torch.stack((one.lse, other.lse))
    has_no_key = (lse == -math.inf).all(0)
    lse = lse.masked_fill(has_no_key, 0)  # or the softmax and its gradients would be NaN
    shares = lse.softmax(0)[..., None]
    out = (one.out * shares[0]).addcmul_(other.out, shares[1])
    return Result(out, lse.logsumexp(0).masked_fill(has_no_key, -math.inf))


def _in_one_softmax(near: Call, far: list[Call], temperature: float) -> Tensor:
    """Each pair of query and key is in one piece at most, and has the score −∞ in the others."""
    dtype = autocast_dtype(near.q) or near.q.dtype
    with without_autocast(near.q):
        scores = [_beside_near(matmuls.masked_scores(piece), temperature) for piece in far]
        joined = functools.reduce(torch.maximum, scores, matmuls.masked_scores(near))
        return matmuls.weighted_sum(joined, near).out.to(dtype)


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

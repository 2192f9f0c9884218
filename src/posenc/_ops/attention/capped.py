"""Calls in which a distant key is scored by another pair of query and key than a near one, as in ReRoPE."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from posenc._ops.attention import fused, masks, scores
from posenc._ops.attention.call import FAR, Block, Call
from posenc._ops.torch_compat import cpu_flash_attention, transformed

INPUTS = (*fused.INPUTS, *FAR)


class Piece(NamedTuple):
    """The near keys of a call, or the far ones on one side, as a call of the usual kind."""

    call: Call
    block: Block  # where it lies in the whole
    names: dict[str, str]  # for its q, k and v, the tensors of the whole


def with_far(call: Call, cap: int, move: Callable[[Tensor, Tensor, int], Tensor]) -> Call:
    """Add the far queries and keys, on the sides where any key may be that far. See `functional.Far`."""
    has_behind, has_ahead = _sides(call, cap)
    if not (has_behind or has_ahead):
        return call
    q_positions, k_positions = call.positions()
    return call.replace(
        cap=cap,
        far_k=move(call.k, k_positions, 0),
        behind_q=move(call.q, q_positions, 1) if has_behind else None,
        ahead_q=move(call.q, q_positions, -1) if has_ahead else None,
    )


def by_matmuls(call: Call) -> Tensor:
    """On any device, and under any tracer. It writes the scores out."""
    assert call.cap is not None
    assert call.far_k is not None

    def products(q: Tensor, k: Tensor) -> Tensor:
        return _by_key_head(q.to(call.dtype) * call.factor, k.to(call.dtype).mT)

    distances = masks.distances(*call.positions())[:, None]
    found = products(call.q, call.k)
    if call.behind_q is not None:
        found = torch.where(distances <= -call.cap, products(call.behind_q, call.far_k), found)
    if call.ahead_q is not None:
        found = torch.where(distances >= call.cap, products(call.ahead_q, call.far_k), found)
    terms = scores.terms(call)
    if terms.bias is not None:
        bias = terms.in_order(terms.bias)
        found = found + bias if bias.is_floating_point() else found.masked_fill(~bias, -math.inf)
    weights = torch.nn.functional.dropout(found.softmax(3), call.dropout)
    out = _by_key_head(weights, call.v.to(call.dtype)).to(call.q.dtype)
    return out if terms.blind is None else out.masked_fill(terms.blind, 0)


def runs_in_pieces(call: Call) -> bool:
    """Only the CPU's fused kernel gives the log-sum-exps that join them."""
    return call.cap is not None and not call.has_relative_bias and not call.lookups and fused.serves(call)


def pieces(call: Call) -> Iterator[Piece]:
    """The near one comes first, and has every query."""
    assert call.cap is not None
    cap, whole = call.cap, call.whole()
    plain = call.replace(cap=None, **dict.fromkeys(FAR))
    if call.dense is not None:  # or a query for which it hides a whole piece would still count that piece
        is_finite = call.dense != -math.inf
        plain = plain.replace(mask=is_finite if call.mask is None else call.mask & is_finite)
    yield _piece(plain.replace(window=min(cap, call.window or cap)), whole, "q", "k")

    _, _, queries, keys = call.shape
    first, end = (cap - call.shift, keys - cap - call.shift) if call.is_counted else (0, queries)
    if call.behind_q is not None and first < queries:
        behind = plain.replace(q=call.behind_q, k=call.far_k, beyond=-cap)
        yield _piece(behind, whole._replace(queries=slice(max(first, 0), queries)), "behind_q", "far_k")
    if call.ahead_q is not None and end > 0 and not (call.causal and call.is_counted):
        ahead = plain.replace(q=call.ahead_q, k=call.far_k, beyond=cap)
        yield _piece(ahead, whole._replace(queries=slice(0, min(end, queries))), "ahead_q", "far_k")


def decode_step(call: Call) -> Tensor | None:
    """The result, if this is the last token alone. Its two pieces then need no plan and no mask."""
    if call.cap is None or call.behind_q is None or call.far_k is None:
        return None
    q, k, v, far = call.q, call.k, call.v, call.k.shape[2] - call.cap
    is_last = q.shape[2] == 1 and call.shift == k.shape[2] - 1 and far > 0
    is_bare = call.mask is None and call.dense is None and call.k_documents is None and call.window is None
    needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v, call.behind_q, call.far_k))
    if not (is_last and is_bare and call.is_counted) or needs_grad or not runs_in_pieces(call):
        return None
    out, lse = cpu_flash_attention(q, k[:, :, far:], v[:, :, far:], None, call.scale)
    out = out.to(call.dtype)
    join(out, lse, *cpu_flash_attention(call.behind_q, call.far_k[:, :, :far], v[:, :, :far], None, call.scale))
    return out.to(q.dtype)


def join(out: Tensor, lse: Tensor, more: Tensor, more_lse: Tensor) -> None:
    """Make `out` and `lse` those of a softmax over the keys of both."""
    share = (more_lse - lse).sigmoid().masked_fill(more_lse == -math.inf, 0)
    out.lerp_(more.to(out.dtype), share[..., None])
    torch.logaddexp(lse, more_lse, out=lse)


def _by_key_head(x: Tensor, y: Tensor) -> Tensor:
    """`x @ y`, where each head of `y` serves a group of those of `x`."""
    batch, heads, queries, width = x.shape
    if transformed():  # export cannot prove that merging heads and queries is a view at every length
        return x @ y.repeat_interleave(heads // y.shape[1], 1)
    return (x.reshape(batch, y.shape[1], -1, width) @ y).view(batch, heads, queries, -1)


def _piece(call: Call, block: Block, q: str, k: str) -> Piece:
    block = block._replace(keys=masks.key_span(call, block))
    return Piece(call.part(block), block, {"q": q, "k": k, "v": "v"})


def _sides(call: Call, cap: int) -> tuple[bool, bool]:
    """Whether a query may see a key that is `cap` or more behind it, and one that far ahead."""
    if call.window is not None and call.window <= cap:
        return False, False
    looks_ahead = not (call.causal and (call.is_counted or call.by_position))
    if transformed():  # a graph must serve every length
        return True, looks_ahead
    if 0 in call.shape:
        return False, False
    lowest: float
    highest: float
    if call.is_counted:
        lowest, highest = call.distance_range(call.whole())
    elif call.is_readable:
        q_positions, k_positions = (x.detach() for x in call.positions())
        lowest = (k_positions.amin(1) - q_positions.amax(1)).min().item()
        highest = (k_positions.amax(1) - q_positions.amin(1)).max().item()
        looks_ahead = looks_ahead and not (call.causal and bool((k_positions.diff() >= 0).all()))
    else:
        return True, looks_ahead
    return not lowest > -cap, looks_ahead and not highest < cap

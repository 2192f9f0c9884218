"""Which keys a query may see."""

import functools
import operator

import torch
from torch import Tensor

from posenc._ops.attention.call import Block, Call


def allowed(call: Call) -> Tensor | None:
    """With the axes of the scores, or None where every key is."""
    rules = [] if call.mask is None else [call.mask]
    if call.q_documents is not None and call.k_documents is not None:
        rules.append(call.q_documents[:, None, :, None] == call.k_documents[:, None, None])
    if call.causal:
        q_places, k_places = call.positions() if call.by_position else call.indices()
        rules.append(q_places[:, None, :, None] >= k_places[:, None, None])
    if call.window is not None:
        rules.append(distances(*call.positions()).abs()[:, None] < call.window)
    if call.beyond is not None:
        apart = distances(*call.positions())[:, None]
        rules.append(apart <= call.beyond if call.beyond < 0 else apart >= call.beyond)
    return functools.reduce(operator.and_, rules) if rules else None


def distances(q_positions: Tensor, k_positions: Tensor) -> Tensor:
    """`(rows, queries, keys)`."""
    return k_positions[:, None] - q_positions[:, :, None]


def can_hide_every_key(call: Call) -> bool:
    has_mask = call.mask is not None or call.dense is not None or call.k_documents is not None
    return has_mask or call.by_position or call.beyond is not None


def counted(call: Call) -> Call:
    """Drop positions that only count the keys, with the queries at consecutive keys."""
    if call.is_counted or not call.is_readable:
        return call
    q_positions, k_positions = call.positions()
    if q_positions.is_floating_point() or k_positions.is_floating_point():
        return call
    _, _, queries, keys = call.shape
    origin = k_positions[:, :1]
    shift = int(q_positions[0, 0] - origin[0])
    if not 0 <= shift <= keys - queries:
        return call
    plain = call.replace(shift=shift, by_position=False, q_positions=None, k_positions=None)
    q_indices, k_indices = plain.indices()
    return plain if (k_positions - origin == k_indices).all() and (q_positions - origin == q_indices).all() else call


def trimmed(call: Call) -> Call:
    """Drop the first and last keys where position alone hides them, and then a window that hides nothing."""
    whole = call.whole()
    keys = key_span(call.replace(mask=None, q_documents=None, k_documents=None), whole)
    if keys != whole.keys:
        call = call.part(whole._replace(keys=keys))
    if call.is_counted and call.window is not None:
        _, _, queries, count = call.shape
        behind, ahead = call.shift + queries - 1, 0 if call.causal else count - 1 - call.shift
        if max(behind, ahead) < call.window:
            return call.replace(window=None)
    return call


def key_span(call: Call, block: Block) -> slice:
    """A run of at least one key that holds all those that the block's queries may see."""
    start, stop = 0, call.shape[3]
    first, last = block.queries.start + call.shift, block.queries.stop - 1 + call.shift
    if call.is_counted and call.window is not None:
        start, stop = max(start, first - call.window + 1), min(stop, last + call.window)
    if call.is_counted and call.beyond is not None and call.beyond < 0:
        stop = min(stop, last + call.beyond + 1)
    elif call.is_counted and call.beyond is not None:
        start = max(start, first + call.beyond)
    if call.causal and not call.by_position:
        stop = min(stop, last + 1)
    start = min(start, call.shape[3] - 1)
    stop = max(stop, start + 1)
    if call.is_toeplitz or not call.is_readable:
        return slice(start, stop)
    rules = _possible_keys(call.part(block._replace(keys=slice(start, stop))))
    if not rules:
        return slice(start, stop)
    found = functools.reduce(operator.and_, rules).any(0).nonzero()
    return slice(start + int(found[0]), start + int(found[-1]) + 1) if len(found) else slice(start, start + 1)


def _possible_keys(call: Call) -> list[Tensor]:
    """For each rule, `(rows, keys)`: False where it hides a key from every query."""
    rules = []
    if call.mask is not None and call.mask.shape[2] == 1:
        rules.append(call.mask.any(1)[:, 0])
    if call.q_documents is not None and call.k_documents is not None:
        lowest, highest = call.q_documents.aminmax(dim=1, keepdim=True)
        rules.append((call.k_documents >= lowest) & (call.k_documents <= highest))
    if call.q_positions is not None and call.k_positions is not None:
        lowest, highest = call.q_positions.detach().aminmax(dim=1, keepdim=True)
        # Each is negated, so that one query at NaN hides no key from the others.
        if call.causal and call.by_position:
            rules.append(~(call.k_positions > highest))
        if call.window is not None:
            rules.append(~(lowest - call.k_positions >= call.window) & ~(call.k_positions - highest >= call.window))
        if call.beyond is not None and call.beyond < 0:
            rules.append(~(call.k_positions - highest > call.beyond))
        elif call.beyond is not None:
            rules.append(~(call.k_positions - lowest < call.beyond))
    return rules


def keys_at(q_positions: Tensor, k_positions: Tensor) -> tuple[Tensor, Tensor]:
    """For each query, the index of a key at the same position, and the number of such keys."""
    rows, dtype = max(len(q_positions), len(k_positions)), torch.result_type(q_positions, k_positions)
    ordered, order = k_positions.to(dtype).expand(rows, -1).contiguous().sort()
    wanted = q_positions.to(dtype).expand(rows, -1).contiguous()
    first, end = torch.searchsorted(ordered, wanted), torch.searchsorted(ordered, wanted, right=True)
    return order.gather(1, first.clamp(max=order.shape[1] - 1)), end - first


def own_keys(call: Call) -> tuple[Tensor, Tensor]:
    """For each query, the index of a key at distance 0, `(batch, queries)`, and whether each head may see it."""
    batch, heads, queries, keys = call.shape
    if call.by_position:
        own, count = keys_at(*call.positions())
        is_seen = count > 0
    else:
        index = call.indices()[0]
        own = index.clamp(0, keys - 1)
        is_seen = own == index
    own = own.expand(batch, -1)
    if call.k_documents is not None:
        is_seen = is_seen & (call.k_documents.expand(batch, -1).gather(1, own) == call.q_documents)
    is_seen = is_seen[:, None].expand(batch, heads, queries)
    if call.mask is not None:
        index = own[:, None, :, None].expand(batch, heads, queries, 1)
        is_seen = is_seen & call.mask.expand(call.shape).gather(3, index)[..., 0]
    return own, is_seen

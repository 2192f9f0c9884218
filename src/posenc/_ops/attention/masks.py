"""Which keys a query may see."""

import functools
import operator

import torch
from torch import Tensor

from posenc._ops.attention.call import Block, Call, Positions


def allowed(call: Call) -> Tensor | None:
    """With the axes of the scores, or None where every key is."""
    mask = call.mask
    rules = [] if mask.allowed is None else [mask.allowed]
    if mask.q_documents is not None and mask.k_documents is not None:
        rules.append(mask.q_documents[:, None, :, None] == mask.k_documents[:, None, None])
    if mask.causal:
        q_places, k_places = call.position_tensors() if mask.by_position else call.indices()
        rules.append(q_places[:, None, :, None] >= k_places[:, None, None])
    if mask.window is not None:
        rules.append(distances(*call.position_tensors()).abs()[:, None] < mask.window)
    if mask.beyond is not None:
        apart = distances(*call.position_tensors())[:, None]
        rules.append(apart <= mask.beyond if mask.beyond < 0 else apart >= mask.beyond)
    return functools.reduce(operator.and_, rules) if rules else None


def distances(q_positions: Tensor, k_positions: Tensor) -> Tensor:
    """`(rows, queries, keys)`."""
    return k_positions[:, None] - q_positions[:, :, None]


def distance_range(q_positions: Tensor, k_positions: Tensor) -> tuple[int, int]:
    (q_lowest, q_highest), (k_lowest, k_highest) = q_positions.aminmax(dim=1), k_positions.aminmax(dim=1)
    return int((k_lowest - q_highest).min()), int((k_highest - q_lowest).max())


def with_default_positions(call: Call) -> Call:
    """Drop positions that only count the keys, with the queries at consecutive keys."""
    if call.has_default_positions or not call.is_readable:
        return call
    q_positions, k_positions = call.position_tensors()
    if q_positions.is_floating_point() or k_positions.is_floating_point():
        return call
    _, _, queries, keys = call.shape
    origin = k_positions[:, :1]
    shift = int(q_positions[0, 0] - origin[0])
    if not 0 <= shift <= keys - queries:
        return call
    plain = call.replace(positions=Positions(shift), mask=call.mask.replace(by_position=False))
    q_indices, k_indices = plain.indices()
    return plain if (k_positions - origin == k_indices).all() and (q_positions - origin == q_indices).all() else call


def trimmed(call: Call) -> Call:
    """Drop the first and last keys where position alone hides them, and then the rules that hide nothing."""
    whole = call.whole()
    by_distance = call.with_mask(allowed=None, q_documents=None, k_documents=None) if call.mask.has_tensors else call
    keys = key_span(by_distance, whole)
    if keys != whole.keys:
        call = call.part(whole._replace(keys=keys))
    if not call.has_default_positions:
        return call
    mask, (lowest, highest) = call.mask, call.distance_range()
    if mask.window is not None and max(-lowest, 0 if mask.causal else highest) < mask.window:
        mask = mask.replace(window=None)
    if mask.beyond is not None and (highest <= mask.beyond if mask.beyond < 0 else lowest >= mask.beyond):
        mask = mask.replace(beyond=None)
    if mask.causal and highest <= 0:
        mask = mask.replace(causal=False)
    return call if mask is call.mask else call.replace(mask=mask)


def query_span(call: Call) -> slice:
    """The queries that `beyond` leaves any key."""
    (_, _, queries, keys), beyond, shift = call.shape, call.mask.beyond, call.positions.shift
    if beyond is None or not call.has_default_positions:
        return slice(0, queries)
    return slice(max(-beyond - shift, 0), queries) if beyond < 0 else slice(0, min(keys - beyond - shift, queries))


def key_span(call: Call, block: Block) -> slice:
    """A run of at least one key that holds all those that the block's queries may see."""
    mask, start, stop = call.mask, 0, call.shape[3]
    first = block.queries.start + call.positions.shift
    last = block.queries.stop - 1 + call.positions.shift
    if call.has_default_positions and mask.window is not None:
        start, stop = max(start, first - mask.window + 1), min(stop, last + mask.window)
    if call.has_default_positions and mask.beyond is not None and mask.beyond < 0:
        stop = min(stop, last + mask.beyond + 1)
    elif call.has_default_positions and mask.beyond is not None:
        start = max(start, first + mask.beyond)
    if mask.causal and not mask.by_position:
        stop = min(stop, last + 1)
    start = min(start, call.shape[3] - 1)
    stop = max(stop, start + 1)
    if (call.has_default_positions and not mask.has_tensors) or not call.is_readable:
        return slice(start, stop)
    rules = _possible_keys(call.replace(terms=()).part(block._replace(keys=slice(start, stop))))
    if not rules:
        return slice(start, stop)
    found = functools.reduce(operator.and_, rules).any(0).nonzero()
    return slice(start + int(found[0]), start + int(found[-1]) + 1) if len(found) else slice(start, start + 1)


def _possible_keys(call: Call) -> list[Tensor]:
    """For each rule, `(rows, keys)`: False where it hides a key from every query."""
    mask, rules = call.mask, []
    if mask.allowed is not None and mask.allowed.shape[2] == 1:
        rules.append(mask.allowed.any(1)[:, 0])
    if mask.q_documents is not None and mask.k_documents is not None:
        lowest, highest = mask.q_documents.aminmax(dim=1, keepdim=True)
        rules.append((mask.k_documents >= lowest) & (mask.k_documents <= highest))
    if call.has_default_positions:
        return rules
    q_positions, k_positions = call.position_tensors()
    lowest, highest = q_positions.detach().aminmax(dim=1, keepdim=True)
    # Each is negated, so that one query at NaN hides no key from the others.
    if mask.causal and mask.by_position:
        rules.append(~(k_positions > highest))
    if mask.window is not None:
        rules.append(~(lowest - k_positions >= mask.window) & ~(k_positions - highest >= mask.window))
    if mask.beyond is not None and mask.beyond < 0:
        rules.append(~(k_positions - highest > mask.beyond))
    elif mask.beyond is not None:
        rules.append(~(k_positions - lowest < mask.beyond))
    return rules


def keys_at(q_positions: Tensor, k_positions: Tensor) -> tuple[Tensor, Tensor]:
    """For each query, the index of a key at the same position, and the number of such keys."""
    rows, dtype = max(len(q_positions), len(k_positions)), torch.result_type(q_positions, k_positions)
    ordered, order = k_positions.to(dtype).expand(rows, -1).contiguous().sort()
    wanted = q_positions.to(dtype).expand(rows, -1).contiguous()
    first, end = torch.searchsorted(ordered, wanted), torch.searchsorted(ordered, wanted, right=True)
    return order.gather(1, first.clamp(max=order.shape[1] - 1)), end - first

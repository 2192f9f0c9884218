"""Keys too far away to change the result, under a bias that falls with distance as ALiBi's does.

A query's softmax holds at least its own key, whose score is known. Any other key scores at most `|q|·|k|·scale` plus
the highest bias that its distance allows. The difference bounds that key's weight, and is raised further where its k
or v is longer than the own key's, which covers the gradients too. Keys are dropped from either end while those bounds
sum to less than an eighth of the dtype's epsilon. A NaN fails every comparison, so its key stays.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from posenc._ops.attention import masks
from posenc._ops.attention.call import Block, Call
from posenc._ops.attention.terms.table import Table

FEWEST_KEYS = 1200  # with fewer, finding the bounds takes longer than it saves

_ALL = slice(None)
_PIECE = 512  # queries
_NO_UNDERFLOW = -80.0  # exp is slow where its result is subnormal


def is_worthwhile(call: Call, blocks: Sequence[Block]) -> bool:
    if max(block.shape[3] for block in blocks) < FEWEST_KEYS:
        return False
    if len(call.terms) != 1 or not isinstance(term := call.terms[0], Table):
        return False  # the bounds know only q·k and a table
    if call.mask.beyond is not None or not 0 <= -term.first_distance < term.table.shape[1]:
        return False  # no query sees its own key
    if not call.is_readable:
        return False
    fall = term.table[:, -term.first_distance] - term.table.amin(1)
    return bool(fall.max() > -math.log(_negligible(call)))


def by_head(call: Call, blocks: Sequence[Block]) -> list[list[Block]]:
    """Each block as one for each head of keys, with only the run of keys that can matter."""
    bounds, group = _Bounds(call), call.group
    return [
        [
            block._replace(heads=slice(head * group, (head + 1) * group), keys=keys)
            for head, keys in enumerate(bounds.key_spans(block))
        ]
        for block in blocks
    ]


class _Bounds:
    """Tensors here have the axes (batch, heads of keys, heads in a group, tokens)."""

    def __init__(self, call: Call) -> None:
        (term,) = call.terms
        assert isinstance(term, Table)
        self.call, self.positions, self.first_distance = call, call.position_tensors(), term.first_distance
        self.highest_up_to = term.table.cummax(1).values
        self.highest_from = term.table.flip(1).cummax(1).values.flip(1)
        q, k, v = (x.unflatten(1, (call.k.shape[1], -1)) for x in (call.q, call.k, call.v))
        self.q_norms = vector_norm(q, dim=-1, dtype=call.dtype) * call.factor
        self.k_norms = vector_norm(k, dim=-1, dtype=call.dtype)
        self.log_norms = torch.stack((self.k_norms, vector_norm(v, dim=-1, dtype=call.dtype))).log()

        own, is_seen = _own_keys(call)
        self.own_log_norms = self.log_norms.gather(4, own[:, None, None].expand(*self.log_norms.shape[:4], -1))
        own_scores = _own_products(call, q, k, own).flatten(1, 2) * call.factor
        own_scores += term.table[:, -term.first_distance, None]
        self.own_scores = own_scores.masked_fill(~is_seen, -math.inf).view(self.q_norms.shape)

    def key_spans(self, block: Block) -> list[slice]:
        queries, keys = ((..., block.rows, _ALL, _ALL, tokens) for tokens in (block.queries, block.keys))
        longest_q = self.q_norms[queries].amax(-1, keepdim=True)
        highest = torch.addcmul(self._highest_bias(block), longest_q, self.k_norms[keys])
        log_weights = highest - self.own_scores[queries].amin(-1, keepdim=True)
        log_ratios = self.log_norms[keys] - self.own_log_norms[queries].amin(-1, keepdim=True)
        log_weights += log_ratios.clamp_(min=0).sum(0)

        shares = log_weights.amax((0, 2)).clamp_(_NO_UNDERFLOW, 0).exp_()
        limit = _negligible(self.call)
        from_start, from_end = ((x.cumsum(1) < limit).sum(1).tolist() for x in (shares, shares.flip(1)))
        return [slice(block.keys.start + a, block.keys.stop - b) for a, b in zip(from_start, from_end, strict=True)]

    def _highest_bias(self, block: Block) -> Tensor:
        """For each key, over the block's queries."""
        q_positions, k_positions = (x[block.rows] if len(x) > 1 else x for x in self.positions)
        columns = k_positions[:, block.keys] - self.first_distance
        earliest, latest = q_positions[:, block.queries].aminmax(dim=1, keepdim=True)
        found = torch.minimum(_at(self.highest_up_to, columns - earliest), _at(self.highest_from, columns - latest))
        return torch.unflatten(found, 1, self.q_norms.shape[1:3])


def _own_keys(call: Call) -> tuple[Tensor, Tensor]:
    """For each query, the index of a key at distance 0, `(batch, queries)`, and whether each head may see it."""
    (batch, heads, queries, keys), mask = call.shape, call.mask
    if mask.by_position:
        own, count = masks.keys_at(*call.position_tensors())
        is_seen = count > 0
    else:
        index = call.indices()[0]
        own = index.clamp(0, keys - 1)
        is_seen = own == index
    own = own.expand(batch, -1)
    if mask.k_documents is not None:
        is_seen = is_seen & (mask.k_documents.expand(batch, -1).gather(1, own) == mask.q_documents)
    is_seen = is_seen[:, None].expand(batch, heads, queries)
    if mask.allowed is not None:
        index = own[:, None, :, None].expand(batch, heads, queries, 1)
        is_seen = is_seen & mask.allowed.expand(call.shape).gather(3, index)[..., 0]
    return own, is_seen


def _own_products(call: Call, q: Tensor, k: Tensor, own: Tensor) -> Tensor:
    """`q·k` for each query and its own key, a piece at a time so that neither is copied whole."""
    batch, _, queries, _ = call.shape
    rows = torch.arange(batch, device=own.device)[:, None]
    products = q.new_empty(q.shape[:4], dtype=call.dtype)
    for start in range(0, queries, _PIECE):
        piece = slice(start, start + _PIECE)
        if call.has_default_positions:
            own_k = k.narrow(3, call.positions.shift, queries)[:, :, :, piece]
        else:
            own_k = k.movedim(3, 1)[rows, own[:, piece]].movedim(1, 3)
        products[..., piece] = (q[:, :, :, piece].to(call.dtype) * own_k).sum(-1)
    return products


def _at(table: Tensor, columns: Tensor) -> Tensor:
    return table.expand(len(columns), -1, -1).gather(2, columns[:, None].expand(-1, len(table), -1))


def _negligible(call: Call) -> float:
    return torch.finfo(call.dtype).eps / 8

"""Keys too far away to change the result, under a bias that falls with distance as ALiBi's does.

A query's softmax holds at least its own key, whose score is known. Any other key scores at most `|q|·|k|·scale` plus
the highest bias that its distance allows. The difference bounds that key's weight, and is raised further where its k
or v is longer than the own key's, which covers the gradients too. Keys are dropped from either end while those bounds
sum to less than an eighth of the dtype's epsilon. A NaN fails every comparison, so its key stays.
"""

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

from posenc._ops.attention import masks
from posenc._ops.attention.call import Block, Call

_NO_UNDERFLOW = -80.0  # exp is slow where its result is subnormal


def can_skip(call: Call) -> bool:
    if call.table is None or call.dense is not None or not call.is_readable:
        return False
    if not 0 <= -call.first_distance < call.table.shape[1]:
        return False
    fall = call.table[:, -call.first_distance] - call.table.amin(1)
    return bool(fall.max() > -math.log(_negligible(call)))


class Bounds:
    def __init__(self, call: Call) -> None:
        assert call.table is not None
        self.call = call
        self.k_norms, self.v_norms = (vector_norm(x, dim=-1, dtype=call.dtype) for x in (call.k, call.v))
        self.own_bias = call.table[:, -call.first_distance, None]
        self.highest_up_to = call.table.cummax(1).values
        self.highest_from = call.table.flip(1).cummax(1).values.flip(1)

    def key_spans(self, block: Block) -> list[slice]:
        """For each head of keys, the run of the block's keys that can matter."""
        part = self.call.part(block)
        batch, heads, queries, keys = part.shape
        key_heads = heads // part.group
        k_norms, v_norms = self.k_norms[block.rows, :, block.keys], self.v_norms[block.rows, :, block.keys]
        own, is_seen = masks.own_keys(part)
        own = own[:, None].expand(batch, key_heads, queries)

        q = part.q.to(part.dtype).unflatten(1, (key_heads, -1))
        own_k = part.k.gather(2, own[..., None].expand(-1, -1, -1, q.shape[-1]))
        own_scores = (q * own_k[:, :, None]).sum(-1).flatten(1, 2) * part.factor + self.own_bias
        lowest_own = own_scores.masked_fill(~is_seen, -math.inf).amin(-1, keepdim=True)

        longest_q = vector_norm(q, dim=-1).amax(-1, keepdim=True) * part.factor
        highest = (longest_q * k_norms[:, :, None]).flatten(1, 2) + self._highest_bias(part)
        log_weights = (highest - lowest_own).view(batch, key_heads, -1, keys).amax(2)
        for norms in (k_norms, v_norms):
            log_weights += (norms / norms.gather(2, own).amin(-1, keepdim=True)).clamp(min=1).log()

        shares = log_weights.amax(0).clamp(_NO_UNDERFLOW, 0).exp()
        from_start, from_end = ((x.cumsum(1) < _negligible(part)).sum(1).tolist() for x in (shares, shares.flip(1)))
        return [slice(block.keys.start + a, block.keys.stop - b) for a, b in zip(from_start, from_end, strict=True)]

    def _highest_bias(self, part: Call) -> Tensor:
        """For each key, over the block's queries: `(rows, heads, keys)`."""
        q_positions, k_positions = part.positions()
        columns = k_positions - self.call.first_distance
        earliest, latest = q_positions.aminmax(dim=1, keepdim=True)
        return torch.minimum(_at(self.highest_up_to, columns - earliest), _at(self.highest_from, columns - latest))


def _at(table: Tensor, columns: Tensor) -> Tensor:
    return table.expand(len(columns), -1, -1).gather(2, columns[:, None].expand(-1, len(table), -1))


def _negligible(call: Call) -> float:
    return torch.finfo(call.dtype).eps / 8

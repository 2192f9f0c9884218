"""A bias for each distance, from a table.

At the default positions it is a Toeplitz matrix, which `queries + keys − 1` values describe. With the queries in
reverse order that is a sliding window over those values, which SDPA on the CPU reads without a copy.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from posenc._ops.attention import masks
from posenc._ops.attention.call import Block, Call, Mask, Pointwise, Term, sliced
from posenc._ops.attention.terms import pointwise


@dataclass
class Table(Term):
    table: Tensor  # (1 or heads, distances); at the default positions, exactly those of the call
    first_distance: int  # that of the first column
    is_linear: bool = False  # whether it is a slope times the absolute distance, with nothing learned

    uses_positions = is_relative = True

    def part(self, call: Call, block: Block) -> "Table":
        table = sliced(self.table, block.heads)
        if not call.has_default_positions:
            return self.replace(table=table)
        lowest, highest = call.distance_range(block)
        return Table(table[:, lowest - self.first_distance : highest - self.first_distance + 1], lowest, self.is_linear)

    def values(self, call: Call) -> Tensor:
        """At the default positions, with the last query first."""
        if call.has_default_positions:
            return reversed_view(self.table, call.shape[3])[None]
        q_positions, k_positions = call.position_tensors()
        columns = masks.distances(q_positions + self.first_distance, k_positions)
        rows, heads = len(columns), len(self.table)
        found = self.table.expand(rows, heads, -1).gather(2, columns.view(rows, 1, -1).expand(rows, heads, -1))
        return torch.unflatten(found, 2, columns.shape[1:])

    def pointwise(self, call: Call) -> Pointwise:
        heads, first, last = call.q.shape[1], self.first_distance, self.first_distance + self.table.shape[1] - 1
        if not self.is_linear:
            return pointwise.clamped(self.table, first, heads)
        furthest = max(first, last, key=abs)
        return pointwise.slopes(self.table[:, furthest - first] / max(abs(furthest), 1), heads)

    def rows_and_heads(self, call: Call) -> tuple[int, int]:
        return 1, self.table.shape[0]

    def masked(self, mask: Mask) -> Tensor:
        """The table with −∞ at the distances that the mask hides."""
        count = self.table.shape[1]
        reach = math.inf if mask.window is None else mask.window - 1
        first, last = -reach, 0 if mask.causal else reach
        if mask.beyond is not None:
            first, last = (first, mask.beyond) if mask.beyond < 0 else (mask.beyond, last)
        before = int(max(0, first - self.first_distance))
        after = int(max(0, self.first_distance + count - 1 - last))
        if before + after >= count:
            return torch.full_like(self.table, -math.inf)
        if before + after == 0:
            return self.table
        return pad(self.table[:, before : count - after], (before, after), value=-math.inf)


def reversed_view(table: Tensor, keys: int) -> Tensor:
    """`(heads, queries, keys)`, last query first."""
    if table.shape[1] == keys:
        return table[:, None]
    if table.requires_grad and torch.is_grad_enabled():
        return _SlidingWindow.apply(table, keys)  # type: ignore[no-any-return, no-untyped-call]
    return table.unfold(1, keys, 1)


def matrix(table: Tensor, keys: int) -> Tensor:
    """`(heads, queries, keys)`, contiguous, in one allocation."""
    view = reversed_view(table, keys)
    out = table.new_empty(view.shape)
    out[:, torch.arange(view.shape[1] - 1, -1, -1, device=table.device)] = view
    return out


class _SlidingWindow(torch.autograd.Function):
    """`unfold`, whose own backward pass takes longer than the attention."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, keys: int) -> Tensor:
        return table.unfold(1, keys, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        heads, queries, keys = grad.shape
        # Read back with rows one element shorter, each padded row moves one further right, and diagonals line up.
        width = queries + keys - 1
        skewed = pad(grad, (0, queries)).flatten(1)[:, : queries * width]
        return skewed.view(heads, queries, width).sum(1), None

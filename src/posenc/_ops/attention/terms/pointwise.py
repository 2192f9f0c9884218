"""The forms of a relative bias that a fused kernel can compute for one score at a time."""

from typing import NamedTuple

import torch
from torch import Tensor


class Slopes(NamedTuple):
    slopes: Tensor  # (heads,): the bias at a distance of 1

    def at(self, head: Tensor, distance: Tensor) -> Tensor:
        return self.slopes[head] * distance.abs()


class Clamped(NamedTuple):
    """A table whose ends serve every further distance."""

    table: Tensor  # (heads, distances)
    first: Tensor  # (1,): the distance of the first column; a number here would be compiled into the kernel
    last: Tensor

    def at(self, head: Tensor, distance: Tensor) -> Tensor:
        first, last = self.first[0], self.last[0]
        return self.table[head, distance.maximum(first).minimum(last) - first]


def slopes(at_one: Tensor, heads: int) -> Slopes:
    return Slopes(at_one.expand(heads).contiguous())


def clamped(table: Tensor, first: int, heads: int) -> Clamped:
    ends = (table.new_full((1,), end, dtype=torch.int32) for end in (first, first + table.shape[1] - 1))
    return Clamped(table.expand(heads, -1).contiguous(), *ends)

"""A bias of `j − i` alone is a Toeplitz matrix, so `queries + keys − 1` values describe it.

With the queries in reverse order it is a sliding window over those values, which SDPA on the CPU reads without a copy.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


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

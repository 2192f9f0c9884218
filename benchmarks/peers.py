"""The usual designs that posenc replaces, where no package has them."""

import math

import torch
from torch import Tensor


class Tutorial(torch.nn.Module):
    """A float32 table in a buffer, sliced and added."""

    def __init__(self, dim: int, rows: int = 5000) -> None:
        super().__init__()
        index = torch.arange(rows, dtype=torch.float32)[:, None]
        rates = torch.exp(torch.arange(0, dim, 2) * (-math.log(10000) / dim))
        table = torch.zeros(rows, dim)
        table[:, 0::2], table[:, 1::2] = torch.sin(index * rates), torch.cos(index * rates)
        self.register_buffer("pe", table[None])

    def forward(self, x: Tensor, offset: int = 0) -> Tensor:
        return x + self.pe[:, offset : offset + x.size(1)]

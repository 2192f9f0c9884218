"""Replace a pasted position module in one line, and keep the old checkpoint."""

import torch
from torch import nn

import posenc


class Pasted(nn.Module):
    """Whatever is in your code today. Its name, its arguments and the name of its table do not matter."""

    def __init__(self, width: int, rate: float = 0.1, longest: int = 5000) -> None:
        super().__init__()
        angles = torch.arange(longest)[:, None] / 10000 ** (torch.arange(0, width, 2) / width)
        self.register_buffer("table", torch.stack((angles.sin(), angles.cos()), -1).flatten(1))
        self.dropout = nn.Dropout(rate)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.dropout(x + self.table[: x.shape[1]])


model = nn.Sequential(nn.Embedding(100, 64), Pasted(64))
checkpoint = model.state_dict()

print(posenc.replace(model, (torch.randint(100, (2, 30)),)))  # this line is the whole migration

model.load_state_dict(checkpoint, strict=True)
print("saved from now on =", list(model.state_dict()))
print("past the old limit =", tuple(model(torch.randint(100, (1, 20_000))).shape))

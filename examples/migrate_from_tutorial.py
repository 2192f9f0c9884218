"""Replace the tutorial module, and keep the old checkpoint."""

import torch
from torch import nn

from posenc.compat import PositionalEncoding  # this import is the whole migration

# A checkpoint as the tutorial module leaves it, with its float32 table under "pe".
angles = torch.arange(5000.0)[:, None] / 10000 ** (torch.arange(0, 64, 2) / 64)
old_table = torch.stack((angles.sin(), angles.cos()), -1).flatten(1)[None]
checkpoint = {"0.weight": torch.randn(100, 64), "1.pe": old_table}

model = nn.Sequential(nn.Embedding(100, 64), PositionalEncoding(64, max_len=5000))
model.load_state_dict(checkpoint, strict=True)

tokens = torch.randint(100, (2, 30))
torch.testing.assert_close(model(tokens), checkpoint["0.weight"][tokens] + old_table[:, :30])
print("saved from now on:", list(model.state_dict()))
print("past max_len:", tuple(model(torch.randint(100, (1, 20_000))).shape))

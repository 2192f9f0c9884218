"""Find a common bug in a rotary model. It raises no error, and the model still trains."""

import torch
from torch import nn

import posenc


class Attention(nn.Module):
    def __init__(self, is_mended):
        super().__init__()
        self.qkv, self.is_mended = nn.Linear(64, 3 * 64), is_mended

    def rotate(self, x):
        angles = torch.arange(x.size(2))[:, None] / 10000 ** (torch.arange(0, 16, 2) / 16)
        angles = angles.repeat(1, 2) if self.is_mended else angles.repeat_interleave(2, -1)
        first, second = x.chunk(2, -1)
        return x * angles.cos() + torch.cat((-second, first), -1) * angles.sin()

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        out = nn.functional.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True)
        return x + out.transpose(1, 2).flatten(2)


for is_mended in (False, True):
    model = nn.Sequential(nn.Embedding(100, 64))
    model.blocks = nn.Sequential(*(Attention(is_mended) for _ in range(4)))
    print(posenc.audit(model, (torch.randint(100, (2, 32)),)), end="\n\n")

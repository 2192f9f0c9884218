"""KERPLE (Chi et al., 2022) as a scheme of your own: ALiBi with a learned curve in place of the straight line.

From this folder, `posenc compare --schemes alibi,kerple:make` trains it beside ALiBi.
"""

import torch
from torch import Tensor, nn

import posenc
from posenc.testing import check_encoding

SMALLEST = 0.01  # keeps the bias falling with distance


class Kerple(posenc.RelativeBias):
    """Subtracts `p · ln(1 + a·|i − j|)`. `bias_p` and `bias_a` have the names and shapes of KERPLE's checkpoints."""

    def __init__(self, num_heads: int) -> None:
        super().__init__(num_heads)
        self.bias_p = nn.Parameter(torch.empty(num_heads, 1, 1))
        self.bias_a = nn.Parameter(torch.empty(num_heads, 1, 1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.bias_p, 0, 2)
        nn.init.uniform_(self.bias_a, 0, 1)

    def at(self, distances: Tensor, dtype: torch.dtype) -> Tensor:
        per_head = -1, *[1] * distances.ndim
        p, a = (weight.to(dtype).clamp(min=SMALLEST).view(per_head) for weight in (self.bias_p, self.bias_a))
        return -p * (a * distances.abs().to(dtype)).log1p()


def make(model: posenc.ModelSpec) -> Kerple:
    return Kerple(model.num_heads)


def main() -> None:
    check_encoding(make)

    torch.manual_seed(0)
    pe, blank = Kerple(1), torch.zeros(1, 1, 64, 8)
    one_hot = torch.eye(64)[None, None]
    optimizer = torch.optim.Adam(pe.parameters(), lr=0.1)
    for _ in range(20):
        nearest = pe.attend(blank, blank, one_hot, causal=True)[0, 0, -1, -4:].sum()
        optimizer.zero_grad()
        (-nearest).backward()
        optimizer.step()
    print(f"Trained to look near, the last 4 of 64 keys get {nearest:.2f} against {4 / 64:.2f} with no bias.")


if __name__ == "__main__":
    main()

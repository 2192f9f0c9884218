"""Rotary encoding with learned frequencies, as a scheme of your own.

From this folder, `posenc compare --schemes rotary,learned_rotary:make` trains it beside plain rotary.
"""

import torch
from torch import Tensor, nn

import posenc
from posenc.testing import check_encoding


class LearnedRotary(posenc.RotaryBase):
    """`freqs` loads from rotary-embedding-torch. The angles are float32 products, so they lose precision far out."""

    has_linear_angles = True  # so `shift` can move cached keys

    def __init__(self, head_dim: int) -> None:
        super().__init__(head_dim, posenc.functional.Frequencies.from_base(head_dim), layout="interleaved")
        self.freqs = nn.Parameter(torch.empty(head_dim // 2))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.freqs.detach().copy_(self.frequencies())

    def cos_sin(
        self, positions: Tensor, *, length: int | None = None, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        angles = positions[..., None] * self.freqs.to(dtype or torch.float32)
        return angles.cos(), angles.sin()


def make(model: posenc.ModelSpec) -> LearnedRotary:
    return LearnedRotary(model.head_dim)


def main() -> None:
    check_encoding(make)

    x, wanted = torch.ones(8, 2), 0.8
    pe, target = LearnedRotary(2), posenc.Rotary(2, frequencies=[wanted])(x)
    optimizer = torch.optim.SGD(pe.parameters(), lr=0.01)
    for _ in range(50):
        optimizer.zero_grad()
        nn.functional.mse_loss(pe(x), target).backward()
        optimizer.step()
    print(f"It learns a frequency of {pe.freqs.item():.3f} from vectors that turn by {wanted:.3f} radians a token.")


if __name__ == "__main__":
    main()

"""Inkling's bias, which each query mixes from learned profiles over distance."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from posenc import checks
from posenc.encodings.base import Encoding
from posenc.encodings.learned import INIT_STD, new_table
from posenc.functional import Lookup


class ProfileBias(Encoding):
    """Adds `mixes_i · weight[:, i − j]` to the scaled score, where `0 ≤ i − j < extent`, and nothing elsewhere.

    `weight` is `(profiles, extent)`, and all heads share it. The model makes `mixes` from each token's content, with a
    projection of its own, and gives them to `attend`.

    Args:
        profiles: Inkling's `d_rel`.
        extent: its `rel_extent`, or in a sliding layer the size of the window.

    Examples:
        >>> q, mixes = torch.randn(1, 4, 100, 16), torch.randn(1, 4, 100, 8)
        >>> ProfileBias(8, 64).attend(q, q, q, causal=True, mixes=mixes).shape
        torch.Size([1, 4, 100, 16])
    """

    profiles: int
    extent: int

    def __init__(self, profiles: int, extent: int, *, device: Device = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.set_options(profiles=checks.width("profiles", profiles), extent=checks.integer("extent", extent, 1))
        self.weight = new_table(self.profiles, self.extent, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=INIT_STD)

    def term(self, mixes: Tensor) -> Lookup:
        """The bias as one of the `lookups` of any `attend`. `mixes` is `(batch, heads, queries, profiles)`."""
        if checks.floats("mixes", mixes).ndim != 4 or mixes.shape[3] != self.profiles:
            raise ValueError(
                f"mixes has shape {tuple(mixes.shape)}, but must be (batch, heads, queries, {self.profiles})"
            )
        table = nn.functional.pad(self.weight.T.flip(0), (0, 0, 1, 1))  # any other distance takes a row of zeros
        return Lookup(mixes, table, -self.extent, scaled=False)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None = None, **options: Any) -> Tensor:
        """As `Encoding.attend`, and it also needs `mixes=`."""
        if "mixes" not in options:
            raise TypeError(f"ProfileBias.attend needs mixes=, of shape (batch, heads, queries, {self.profiles})")
        term = self.term(options.pop("mixes"))
        return super().attend(q, k, v, positions, lookups=[*options.pop("lookups", ()), term], **options)

"""A learned table for images and video."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from posenc import checks
from posenc.encodings.additive import Additive
from posenc.encodings.learned import INIT_STD, copy_of, new_table
from posenc.functional import Offset, grids
from posenc.functional.grids import Resampling


class LearnedGrid(Additive):
    """Adds a trained row for each cell of a grid, and for each prefix token, as ViT does (Dosovitskiy et al., 2021).

    `weight` is `(prefix_tokens + cells, dim)`, row-major. The input is all those tokens, `(batch, tokens, dim)`;
    or the prefix and any subset, with its coordinates; or, with no prefix, a map `(batch, *shape, dim)`.

    `mode`, `antialias` and `align_corners` say how `resized` resamples it, as in `torch.nn.functional.interpolate`.

    Examples:
        >>> vit = LearnedGrid((14, 14), 64, prefix_tokens=1)
        >>> vit.resized((14, 28))(torch.zeros(2, 1 + 14 * 28, 64)).shape
        torch.Size([2, 393, 64])
    """

    shape: tuple[int, ...]
    axes: int
    prefix_tokens: int
    weight: Tensor
    mode: Resampling = "bicubic"
    antialias: bool = False
    align_corners: bool = False

    def __init__(
        self,
        shape: Sequence[int],
        dim: int,
        *,
        prefix_tokens: int = 0,
        mode: Resampling = "bicubic",
        antialias: bool = False,
        align_corners: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(checks.width("dim", dim))
        self.set_options(
            shape=grids.grid_shape(shape),
            axes=len(shape),
            prefix_tokens=checks.integer("prefix_tokens", prefix_tokens, 0),
            **_resampling(mode, antialias, align_corners),
        )
        self.weight = new_table(self.prefix_tokens + math.prod(self.shape), self.dim, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in self.parameters():
            if not weight.is_meta:
                nn.init.normal_(weight, std=INIT_STD)

    @staticmethod
    def from_weight(weight: Tensor, shape: Sequence[int], *, prefix_tokens: int = 0) -> "LearnedGrid":
        """A module with a trainable copy of a table, `(rows, dim)` or, as ViT stores it, `(1, rows, dim)`."""
        weight = weight.squeeze(0) if checks.tensor("weight", weight).ndim == 3 else weight
        grids.check_grid_table(weight, grids.grid_shape(shape), prefix_tokens)
        new = LearnedGrid(shape, weight.shape[1], prefix_tokens=prefix_tokens, device="meta")
        new.weight = copy_of(weight)
        return new

    def resized(
        self,
        shape: Sequence[int],
        *,
        mode: Resampling | None = None,
        antialias: bool | None = None,
        align_corners: bool | None = None,
    ) -> "LearnedGrid":
        """This table seen at another shape. It is resampled at each use, so gradients reach this module's `weight`.

        An option that is None is this module's own. For a table of its own at the new shape, pass the result's `weight`
        to `from_weight`.
        """
        resampling = _resampling(
            self.mode if mode is None else mode,
            self.antialias if antialias is None else antialias,
            self.align_corners if align_corners is None else align_corners,
        )
        return _Resized(self, grids.grid_shape(shape, self.axes), **resampling)

    def forward(self, x: Tensor, positions: Tensor | None = None, *, offset: Offset = 0) -> Tensor:
        return grids.add_grid_rows(
            x, self.weight, self.shape, positions, offset=offset, prefix_tokens=self.prefix_tokens
        )

    def table(self, *, dtype: torch.dtype | None = None, device: Device = None) -> Tensor:  # type: ignore[override]
        """A differentiable copy of `weight`."""
        weight = self.weight
        return weight.to(device=device, dtype=checks.float_dtype(dtype or weight.dtype), copy=True)

    def encode(self, positions: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
        """The row at each of these integer coordinates, `positions.shape[:-1] + (dim,)`."""
        found = grids.grid_rows(positions, self.weight, self.shape, prefix_tokens=self.prefix_tokens)
        return found.to(checks.float_dtype(dtype or found.dtype))


class _Resized(LearnedGrid):
    def __init__(
        self,
        source: LearnedGrid,
        shape: tuple[int, ...],
        mode: Resampling,
        antialias: bool,
        align_corners: bool = False,
    ) -> None:
        Additive.__init__(self, source.dim)
        checks.elements("a table", *shape, source.dim)
        self.source = source
        self.set_options(shape=shape, axes=source.axes, prefix_tokens=source.prefix_tokens)
        self.set_options(mode=mode, antialias=antialias, align_corners=align_corners)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return grids.resize_grid(
            self.source.weight, self.source.shape, self.shape, prefix_tokens=self.prefix_tokens,
            mode=self.mode, antialias=self.antialias, align_corners=self.align_corners,
        )  # fmt: skip


def _resampling(mode: Resampling, antialias: bool, align_corners: bool) -> dict[str, Any]:
    return {
        "mode": checks.choice("mode", mode, Resampling),
        "antialias": checks.flag("antialias", antialias),
        "align_corners": checks.flag("align_corners", align_corners),
    }

"""The sinusoid for images and video."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from posenc import checks
from posenc.encodings.additive import Additive
from posenc.functional import Offset, WaveLayout, Waves, grids
from posenc.positions import grid, normalized

PRESETS: dict[str, dict[str, Any]] = {
    "mae": {"layout": "sin_cos", "order": (1, 0)},
    "rt_detr": {"layout": "sin_cos"},
    "detr": {"normalize": True, "channels_first": True},
    "video": {"layout": "sin_cos", "axes": 3, "order": (0, 2, 1), "shares": (2, 3, 3)},
    "positional_encodings": {"round_up": True},
}


class SinusoidalGrid(Additive):
    """Adds a block of `Sinusoidal` channels for each axis of a grid. Coordinates follow the tensor: (row, column).

    Called with coordinates, `(seq, axes)` or `(batch, seq, axes)`, it takes flat tokens `(batch, prefix_tokens + seq,
    dim)`, which may be any subset of the patches. Called without, it takes a map, `(batch, *grid, dim)`.

    Args:
        order: the axes in the order of their blocks; `(1, 0)` puts the column first.
        shares: each axis's part of the width, as whole numbers; equal by default.
        round_up: where `dim` does not split evenly, round the blocks up and cut the last one short.
        prefix_tokens: leading flat tokens, such as a class token, that have no coordinates and get zeros.
        channels_first: maps are `(batch, dim, *grid)`.
        normalize: a map's coordinates are those of `positions.normalized`, from its padding `mask`.

    Examples:
        >>> SinusoidalGrid(8)(torch.zeros(1, 2, 3, 8))[0, 0, 1]
        tensor([0.0000, 1.0000, 0.0000, 1.0000, 0.8415, 0.5403, 0.0100, 0.9999])
    """

    axes: int
    prefix_tokens: int
    channels_first: bool
    normalize: bool

    def __init__(
        self,
        dim: int,
        *,
        axes: int = 2,
        base: float = 10000.0,
        layout: WaveLayout = "interleaved",
        order: Sequence[int] | None = None,
        shares: Sequence[int] | None = None,
        round_up: bool = False,
        prefix_tokens: int = 0,
        channels_first: bool = False,
        normalize: bool = False,
    ) -> None:
        super().__init__(checks.width("dim", dim))
        axes = checks.integer("axes", axes, 1, 32)
        order = None if order is None else checks.sequence("order", order)
        shares = None if shares is None else checks.sequence("shares", shares)
        if order is not None and sorted(order) != list(range(axes)):
            raise ValueError(f"order must list each of the {axes} axes once, from 0, but got {order}")
        if shares is not None and len(shares) != axes:
            raise ValueError(f"shares must have one number for each of the {axes} axes, but got {shares}")
        parts = [checks.width("each share", n) for n in shares or [1] * axes]
        unit = 2 * math.ceil(dim / (2 * sum(parts)))
        block_axes = order or range(axes)
        excess = unit * sum(parts) - dim
        if excess >= (unit * parts[block_axes[-1]] if checks.flag("round_up", round_up) else 1):
            raise ValueError(
                f"dim={dim} cannot be split over {axes} axes so that each gets its sines and cosines; "
                f"use a multiple of {2 * sum(parts)}"
            )
        self._blocks = [(axis, Waves(unit * parts[axis], base=base, layout=layout)) for axis in block_axes]
        for axis, waves in self._blocks:
            self.register_constant(f"_waves_{axis}", waves)
        self.set_options(
            axes=axes,
            base=float(base),
            layout=layout,
            order=order,
            shares=shares,
            round_up=round_up,
            prefix_tokens=checks.integer("prefix_tokens", prefix_tokens, 0),
            channels_first=checks.flag("channels_first", channels_first),
            normalize=checks.flag("normalize", normalize),
        )

    @classmethod
    def preset(cls, name: str, dim: int, **overrides: Any) -> "SinusoidalGrid":
        """A model family's convention: mae (also DiT's), rt_detr, detr, video or positional_encodings."""
        return cls(dim, **PRESETS[checks.choice("preset", name, PRESETS)] | overrides)

    def forward(
        self, x: Tensor, positions: Tensor | None = None, *, offset: Offset = 0, mask: Tensor | None = None
    ) -> Tensor:
        """Add to flat tokens at `positions`, or to a map. `mask`, `(batch, *grid)`, is True on a map's real cells."""
        if mask is not None and (positions is not None or not self.normalize):
            raise ValueError("mask is only for normalising the coordinates of a map; pass normalize=True, or no mask")
        if positions is not None:
            self._check_normalized(positions)
            return grids.add_grid_sinusoid(
                x, self._blocks, self.dim, positions, offset=offset, prefix_tokens=self.prefix_tokens
            )
        if self.prefix_tokens:
            raise ValueError("a map has no prefix tokens; pass flat tokens and posenc.positions.grid(height, width)")
        if self.normalize:
            cells = checks.floats("x", x).shape[2:] if self.channels_first else x.shape[1:-1]
            mask = x.new_ones((1, *cells), dtype=torch.bool) if mask is None else checks.tensor("mask", mask)
            if mask.shape[1:] != cells or (mask.shape[0] != 1 and mask.shape[0] != x.shape[0]):
                raise ValueError(f"mask has shape {tuple(mask.shape)}, but the map needs {(x.shape[0], *cells)}")
            positions = normalized(mask)
        return grids.add_map_sinusoid(
            x, self._blocks, self.dim, positions, offset=offset, channels_first=self.channels_first
        )

    def table(self, shape: Sequence[int], *, dtype: torch.dtype | None = None, device: Device = None) -> Tensor:  # type: ignore[override]
        """The whole grid in row-major order after a zero row for each prefix token, `(prefix_tokens + cells, dim)`."""
        where = self.default_device if device is None else torch.device(device)
        if self.normalize:
            cells = grid(*grids.grid_shape(shape, self.axes), device=where)
            found = self.encode(normalized(torch.ones_like(cells[:, 0]).view(1, *shape))[0], dtype=dtype)
        else:
            found = grids.grid_sinusoid_table(shape, self._blocks, self.dim, dtype=dtype, device=where).flatten(0, -2)
        return torch.nn.functional.pad(found, (0, 0, self.prefix_tokens, 0)) if self.prefix_tokens else found

    def encode(self, positions: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
        """The vector at each of these coordinates, `positions.shape[:-1] + (dim,)`."""
        self._check_normalized(positions)
        return grids.grid_sinusoid(positions, self._blocks, self.dim, dtype=dtype)

    def _check_normalized(self, positions: Tensor) -> None:
        if self.normalize and not checks.tensor("positions", positions).is_floating_point():
            raise TypeError(
                f"with normalize=True, positions of {positions.dtype} do not say where the grid ends; "
                "pass posenc.positions.normalized(mask)"
            )

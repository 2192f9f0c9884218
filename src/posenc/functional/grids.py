"""Positions with several axes: sinusoids and learned tables on grids."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from posenc import checks
from posenc._ops import reference, table_cache
from posenc._ops.angles import working_dtype
from posenc._ops.backends import choose
from posenc._ops.torch_compat import all_true
from posenc.functional._arguments import Offset, check_coordinates, locate, sequence_axis
from posenc.functional.sinusoids import Waves, sinusoid, sinusoid_table
from posenc.functional.tables import add_vectors
from posenc.positions import grid

Resampling = Literal["bicubic", "bilinear"]
#: The blocks of channels in order, each with the axis that it encodes.
Blocks = Sequence[tuple[int, Waves]]


def grid_shape(shape: Sequence[int], axes: int | None = None, least: int = 1) -> tuple[int, ...]:
    if not isinstance(shape, Sequence) or not shape or (axes is not None and len(shape) != axes):
        raise ValueError(f"shape must give the size of {axes or 'the'} axes, as in (height, width), but got {shape!r}")
    return tuple(checks.integer("each size of a grid", n, least) for n in shape)


def grid_sinusoid(
    positions: Tensor, blocks: Blocks, dim: int, *, offset: int = 0, dtype: torch.dtype | None = None
) -> Tensor:
    """The vector at each of these coordinates, `positions.shape[:-1] + (dim,)`. See `SinusoidalGrid`."""
    check_coordinates(positions, len(blocks))
    parts = [sinusoid(positions[..., axis], waves, offset=offset, dtype=_wide(dtype)) for axis, waves in blocks]
    return _join(parts, dim, dtype)


def grid_sinusoid_table(
    shape: Sequence[int], blocks: Blocks, dim: int, *, offset: int = 0, dtype: torch.dtype | None, device: torch.device
) -> Tensor:
    """The vectors of a whole grid, `(*shape, dim)`. Each axis is computed once and repeated along the others."""
    shape = grid_shape(shape, len(blocks), least=0)
    checks.elements("a table", *shape, dim)
    parts = []
    for axis, waves in blocks:
        line = sinusoid_table(shape[axis], waves, offset=offset, dtype=_wide(dtype), device=device)
        parts.append(line[(slice(None),) + (None,) * (len(shape) - 1 - axis)].expand(*shape, waves.dim))
    return _join(parts, dim, dtype)


def add_grid_sinusoid(
    x: Tensor, blocks: Blocks, dim: int, positions: Tensor, *, offset: Offset = 0, prefix_tokens: int = 0
) -> Tensor:
    """Add to flat tokens, `(..., prefix_tokens + seq, dim)`. Prefix tokens have no coordinates and get zeros."""
    coordinates, offset = _patch_coordinates(x, dim, positions, offset, len(blocks), prefix_tokens)
    found = grid_sinusoid(coordinates, blocks, dim, offset=offset, dtype=working_dtype(x.dtype))
    found = F.pad(found, (0, 0, prefix_tokens, 0)) if prefix_tokens else found
    return add_vectors(x, found)


def add_map_sinusoid(
    x: Tensor,
    blocks: Blocks,
    dim: int,
    positions: Tensor | None = None,
    *,
    offset: Offset = 0,
    channels_first: bool = False,
) -> Tensor:
    """Add to a map, `(batch, *grid, dim)` or `(batch, dim, *grid)`, at its own cells or else at `positions`."""
    if checks.floats("x", x).ndim != len(blocks) + 2:
        raise ValueError(
            f"x has shape {tuple(x.shape)}, which is not a batch of maps with {len(blocks)} axes; "
            "for flat tokens pass their coordinates, such as posenc.positions.grid(height, width)"
        )
    last = x.movedim(1, -1) if channels_first else x
    checks.input_width(last, dim, f"x (channels_first={channels_first})")
    shape, dtype = last.shape[1:-1], working_dtype(x.dtype)
    if isinstance(offset, Tensor):
        cells = grid(*shape, device=x.device) if positions is None else positions
        positions, offset = locate(last.flatten(1, -2), 1, cells, offset, len(blocks))
    start = checks.integer("offset", offset)

    def table() -> Tensor:
        if positions is None:
            found = grid_sinusoid_table(shape, blocks, dim, offset=start, dtype=dtype, device=x.device)[None]
        else:
            found = grid_sinusoid(positions.to(x.device), blocks, dim, offset=start, dtype=dtype).unflatten(1, shape)
        return found.movedim(-1, 1).contiguous() if channels_first else found

    found = None
    if positions is None and (name := choose(x, (x,)).cache_name) is not None:
        formulas = tuple((axis, waves.turns.key, waves.layout, waves.dim, waves.start) for axis, waves in blocks)
        key = name, formulas, dim, shape, start, channels_first, dtype
        found = table_cache.get(key, x, shape.numel() * dim * dtype.itemsize, table)
    return reference.add(x, table() if found is None else found, 1.0)


def grid_rows(positions: Tensor, weight: Tensor, shape: Sequence[int], *, prefix_tokens: int = 0) -> Tensor:
    """The row at each of these coordinates, `positions.shape[:-1] + (dim,)`. See `LearnedGrid`."""
    check_coordinates(positions, len(shape))
    coordinates = checks.integers("positions", positions).to(weight.device).unbind(-1)
    inside = torch.stack([(c >= 0) & (c < n) for c, n in zip(coordinates, shape, strict=True)]).all(0)
    if not all_true(inside, f"a coordinate is outside the learned grid of shape {tuple(shape)}"):
        stray = tuple(positions[~inside][0].tolist())
        raise ValueError(f"coordinates {stray} are outside the learned grid of shape {tuple(shape)}; use .resized")
    cell = coordinates[0]
    for coordinate, size in zip(coordinates[1:], shape[1:], strict=True):
        cell = cell * size + coordinate
    return F.embedding(torch.where(inside, cell + prefix_tokens, weight.shape[0]), weight)


def add_grid_rows(
    x: Tensor,
    weight: Tensor,
    shape: Sequence[int],
    positions: Tensor | None = None,
    *,
    offset: Offset = 0,
    prefix_tokens: int = 0,
) -> Tensor:
    """Add a learned grid to flat tokens or to a map. See `LearnedGrid`."""
    dim = weight.shape[1]
    if positions is not None:
        coordinates, offset = _patch_coordinates(x, dim, positions, offset, len(shape), prefix_tokens)
        found = grid_rows(coordinates + offset, weight, shape, prefix_tokens=prefix_tokens)
        if prefix_tokens:
            prefix = weight[:prefix_tokens].expand(found.shape[0], -1, -1)
            found = torch.cat((prefix.to(working_dtype(weight.dtype)), found.to(working_dtype(weight.dtype))), 1)
        return add_vectors(x, found)
    sequence_axis(x, -2)
    checks.input_width(x, dim)
    if isinstance(offset, Tensor) or offset != 0:
        raise ValueError(f"offset={offset} would move the whole grid off its table; pass the coordinates of a part")
    if not prefix_tokens and x.ndim == len(shape) + 2 and tuple(x.shape[1:-1]) == tuple(shape):
        return reference.add(x, weight.view(*shape, dim), 1.0)
    if x.ndim > 3 or x.shape[-2] != weight.shape[0]:
        raise ValueError(
            f"x has shape {tuple(x.shape)}, but a grid of shape {tuple(shape)} with {prefix_tokens} prefix tokens "
            f"takes (batch, {weight.shape[0]}, dim) or a map of that shape; "
            "use .resized for another shape, or pass the coordinates of a subset"
        )
    return reference.add(x, weight, 1.0)


def resize_grid(
    weight: Tensor,
    shape: Sequence[int],
    new_shape: Sequence[int],
    *,
    prefix_tokens: int = 0,
    mode: Resampling = "bicubic",
    antialias: bool = False,
    align_corners: bool = False,
) -> Tensor:
    """Resample a `(prefix_tokens + cells, dim)` table to another grid, in at least float32. Prefix rows are kept.

    The last three options are those of `torch.nn.functional.interpolate`.

    Examples:
        >>> resize_grid(torch.zeros(1 + 2 * 3, 8), (2, 3), (4, 5), prefix_tokens=1).shape
        torch.Size([21, 8])
    """
    shape = grid_shape(shape)
    check_grid_table(weight, shape, prefix_tokens)
    new_shape = grid_shape(new_shape, len(shape))
    checks.elements("a table", *new_shape, weight.shape[1])
    checks.choice("mode", mode, Resampling)
    checks.flag("antialias", antialias)
    checks.flag("align_corners", align_corners)
    wide = weight.to(working_dtype(weight.dtype))
    cells = wide[prefix_tokens:].unflatten(0, shape)
    # Resampling is separable, so any number of axes can go one at a time; last first, the order of F.interpolate.
    for axis, size in reversed(list(enumerate(new_shape))):
        lines = cells.movedim(axis, -1)
        flat = lines.reshape(1, -1, 1, shape[axis])
        flat = F.interpolate(flat, (1, size), mode=mode, antialias=antialias, align_corners=align_corners)
        cells = flat.reshape(*lines.shape[:-1], size).movedim(-1, axis)
    return torch.cat((wide[:prefix_tokens], cells.flatten(0, -2))).to(weight.dtype)


def check_grid_table(weight: Tensor, shape: Sequence[int], prefix_tokens: int) -> None:
    rows = checks.integer("prefix_tokens", prefix_tokens, 0) + math.prod(shape)
    if checks.floats("weight", weight).ndim != 2 or weight.shape[0] != rows:
        raise ValueError(
            f"a grid of shape {tuple(shape)} with prefix_tokens={prefix_tokens} needs a weight of shape ({rows}, dim), "
            f"but got {tuple(weight.shape)}"
        )


def _patch_coordinates(
    x: Tensor, dim: int, positions: Tensor, offset: Offset, axes: int, prefix_tokens: int
) -> tuple[Tensor, int]:
    seq_axis = sequence_axis(x, -2)
    checks.input_width(x, dim)
    if x.shape[-2] < prefix_tokens:
        raise ValueError(f"x has {x.shape[-2]} tokens, fewer than prefix_tokens={prefix_tokens}")
    coordinates, offset = locate(x[..., prefix_tokens:, :], seq_axis, positions, offset, axes)
    assert coordinates is not None
    return coordinates, offset


def _wide(dtype: torch.dtype | None) -> torch.dtype:
    return working_dtype(checks.float_dtype(dtype))


def _join(parts: list[Tensor], dim: int, dtype: torch.dtype | None) -> Tensor:
    parts[-1] = parts[-1][..., : dim - sum(part.shape[-1] for part in parts[:-1])]
    return torch.cat(parts, -1).to(checks.float_dtype(dtype))

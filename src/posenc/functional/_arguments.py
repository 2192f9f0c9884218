"""The `x`, `positions`, `offset` and `seq_dim` arguments, which every scheme reads the same way."""

import torch
from torch import Tensor

from posenc import _checks

Offset = int | Tensor


def sequence_axis(x: Tensor, seq_dim: int, name: str = "x") -> int:
    ndim = _checks.floats(name, x).ndim
    if ndim < 2:
        raise ValueError(f"{name} must have shape (..., seq, dim), but got {tuple(x.shape)}; one token is {name}[None]")
    axis = seq_dim + ndim if seq_dim < 0 else seq_dim
    if not 0 <= axis < ndim - 1:
        raise ValueError(
            f"seq_dim={seq_dim} does not name an axis before the channels of {name}, whose shape is {tuple(x.shape)}"
        )
    return axis


def check_width(x: Tensor, dim: int, name: str = "x", option: str = "dim") -> None:
    if (found := x.shape[-1]) != dim:
        raise ValueError(
            f"{name} has width {found} but this encoding was built with {option}={dim}; "
            f"pass {option}={found} or project {name} first"
        )


def position_values(positions: Tensor) -> Tensor:
    """As int64, float32 or float64."""
    dtype = _checks.tensor("positions", positions).dtype
    if dtype == torch.int64 or dtype == torch.float32 or dtype == torch.float64:
        return positions
    if dtype not in _checks.INTEGERS:
        why = " (16-bit floats merge neighbouring positions)" if dtype in _checks.FLOATS else ""
        raise TypeError(f"positions has dtype {dtype}{why}; make them as integers, float32 or float64")
    return positions.long()


def check_coordinates(positions: Tensor, axes: int) -> None:
    if _checks.tensor("positions", positions).ndim < 2 or positions.shape[-1] != axes:
        raise ValueError(
            f"positions must be coordinates on {axes} axes, of shape (seq, {axes}) or (batch, seq, {axes}), "
            f"but got {tuple(positions.shape)}; posenc.positions.grid makes them"
        )


def locate(
    x: Tensor, seq_axis: int, positions: Tensor | None, offset: Offset, axes: int | None = None
) -> tuple[Tensor | None, int]:
    """Positions as `(rows or 1, seq, axes)` on the device of `x`, or None for 0, 1, 2, …, and a plain offset.

    Where `axes` is given, positions are coordinates and come with that last axis.
    """
    if positions is not None:
        positions = position_values(positions)
        if axes is not None:
            check_coordinates(positions, axes)
        positions = per_token("positions", positions, x, seq_axis, axes is not None)
    if type(offset) is int or not isinstance(offset, Tensor):  # the first test is the quicker
        return positions, _checks.integer("offset", offset)
    if offset.ndim or offset.dtype not in _checks.INTEGERS or (positions is not None and positions.is_floating_point()):
        raise TypeError(
            f"a tensor offset must be one integer, added to integer positions, but got {offset.dtype} of shape "
            f"{tuple(offset.shape)}; add it to positions yourself"
        )
    return counted(x, seq_axis, positions) + offset.to(x.device), 0


def counted(x: Tensor, seq_axis: int, positions: Tensor | None, axes: int = 1) -> Tensor:
    """What `locate` returned, with None spelt out."""
    if positions is not None:
        return positions
    return torch.arange(x.shape[seq_axis], device=x.device)[None, :, None].expand(1, -1, axes)


def per_token(name: str, values: Tensor, x: Tensor, seq_axis: int, has_channels: bool) -> Tensor:
    """View `values`, one for each token of `x`, as `(rows or 1, seq, channels)`."""
    shape, length = values.shape, x.shape[seq_axis]
    lead = len(shape) - has_channels
    batch = 1 if x.ndim == 2 else x.shape[1 if seq_axis == 0 else 0]
    if lead not in (1, 2) or shape[lead - 1] != length or (lead == 2 and shape[0] != 1 and shape[0] != batch):
        tail = f", {shape[-1]}" if has_channels and shape else ""
        raise ValueError(
            f"{name} has shape {tuple(shape)}, but the input of shape {tuple(x.shape)} has {length} tokens along "
            f"axis {seq_axis}; pass shape ({length}{tail or ','}) or ({batch}, {length}{tail}), "
            "or check the order of its axes"
        )
    if lead == 1:
        values = values[None] if has_channels else values[None, :, None]
    elif not has_channels:
        values = values.unsqueeze(-1)
    return values if values.is_cpu and x.is_cpu else values.to(x.device)

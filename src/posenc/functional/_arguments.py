"""The `x`, `positions`, `offset` and `seq_dim` arguments, which every scheme reads the same way."""

import numbers

import torch
from torch import Tensor

from posenc import checks
from posenc._ops.torch_compat import all_true

Offset = int | Tensor


def token_positions(
    x: Tensor, positions: Tensor | None = None, *, offset: Offset = 0, seq_dim: int = -2, axes: int | None = None
) -> Tensor:
    """The position of each token of `x`, offset included: `(1 or batch, seq)`, or with `axes` coordinates last.

    Examples:
        >>> token_positions(torch.zeros(2, 3, 8), offset=5)
        tensor([[5, 6, 7]])
    """
    seq_axis = sequence_axis(x, seq_dim)
    positions, offset = locate(x, seq_axis, positions, offset, axes)
    positions = or_arange(x, seq_axis, positions)
    if positions.is_floating_point() and offset != 0:
        positions = _add_to_floats(positions.to(torch.promote_types(positions.dtype, x.dtype)), offset)
    else:
        positions = positions + offset
    return positions[..., 0] if axes is None else positions.expand(-1, -1, axes)


def token_deltas(x: Tensor, delta: float | Tensor, *, seq_dim: int = -2, axes: int | None = None) -> Tensor:
    """How far each token of `x` is to move, in the shape of its positions."""
    seq_axis = sequence_axis(x, seq_dim)
    if not isinstance(delta, Tensor):
        is_whole = isinstance(delta, numbers.Integral)
        value = checks.integer("delta", delta) if is_whole else checks.number("delta", delta)
        wide = torch.float32 if x.is_mps else torch.float64
        delta = torch.full((), value, dtype=torch.int64 if is_whole else wide, device=x.device)
    shape = _batch(x, seq_axis), x.shape[seq_axis], *([] if axes is None else [axes])
    full = checks.positions(delta, "delta")[(None,) * (len(shape) - delta.ndim)]
    if full.ndim != len(shape) or any(n != 1 and n != wanted for n, wanted in zip(full.shape, shape, strict=True)):
        raise ValueError(
            f"delta has shape {tuple(delta.shape)}, which does not broadcast to the positions' {shape}; "
            "one for each row is delta[:, None]"
        )
    return full.expand(-1, *shape[1:])


def _add_to_floats(positions: Tensor, offset: int) -> Tensor:
    """The whole parts are added as integers, so that a sum too large for the dtype is seen before it is rounded."""
    rounded = positions.detach().round()
    whole = rounded.long() + offset
    check_indices(whole, positions.dtype)
    return whole + (positions - rounded)


def check_indices(indices: Tensor, dtype: torch.dtype) -> None:
    limit = int(2 / torch.finfo(dtype).eps)  # the dtype holds every integer up to here
    exact = (indices >= -limit) & (indices <= limit) & (indices.to(dtype).to(indices.dtype) == indices)
    if not all_true(exact, f"{dtype} cannot hold an index exactly"):
        raise ValueError(
            f"{dtype} cannot hold the index {indices[~exact][-1].item()} exactly (it holds integers up to {limit}); "
            "use a wider dtype or a bounded encoding such as Sinusoidal"
        )


def sequence_axis(x: Tensor, seq_dim: int, name: str = "x") -> int:
    ndim = checks.floats(name, x).ndim
    if ndim < 2:
        raise ValueError(f"{name} must have shape (..., seq, dim), but got {tuple(x.shape)}; one token is {name}[None]")
    axis = seq_dim + ndim if seq_dim < 0 else seq_dim
    if not 0 <= axis < ndim - 1:
        raise ValueError(
            f"seq_dim={seq_dim} does not name an axis before the channels of {name}, whose shape is {tuple(x.shape)}"
        )
    return axis


def check_coordinates(positions: Tensor, axes: int) -> None:
    if checks.tensor("positions", positions).ndim < 2 or positions.shape[-1] != axes:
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
        positions = checks.positions(positions)
        if axes is not None:
            check_coordinates(positions, axes)
        positions = per_token("positions", positions, x, seq_axis, axes is not None)
    if type(offset) is int or not isinstance(offset, Tensor):  # the first test is the quicker
        return positions, checks.integer("offset", offset)
    if positions is not None and positions.is_floating_point():
        raise TypeError("a tensor offset must be added to integer positions; add it to fractional ones yourself")
    return or_arange(x, seq_axis, positions) + row_offsets(offset, _batch(x, seq_axis)).to(x.device), 0


def row_offsets(offset: Tensor, batch: int) -> Tensor:
    """As `(batch or 1, 1, 1)`."""
    if offset.dtype not in checks.INTEGERS:
        raise TypeError(f"a tensor offset must hold integers, but has dtype {offset.dtype}; add it to positions")
    if offset.ndim > 1 or (offset.ndim == 1 and offset.shape[0] != 1 and offset.shape[0] != batch):
        raise ValueError(
            f"offset has shape {tuple(offset.shape)}, but must be one integer, or one for each row: ({batch},)"
        )
    return offset.reshape(-1, 1, 1)


def _batch(x: Tensor, seq_axis: int) -> int:
    return 1 if x.ndim == 2 else x.shape[1 if seq_axis == 0 else 0]


def or_arange(x: Tensor, seq_axis: int, positions: Tensor | None, axes: int = 1) -> Tensor:
    """What `locate` returned, with 0, 1, 2, … in place of None."""
    if positions is not None:
        return positions
    return torch.arange(x.shape[seq_axis], device=x.device)[None, :, None].expand(1, -1, axes)


def one_for_each(name: str, values: Tensor, x: Tensor) -> Tensor:
    """One value for each of the queries or keys in `x`, as `(rows or 1, tokens)`."""
    return per_token(name, values, x, 2, False)[..., 0]


def per_token(name: str, values: Tensor, x: Tensor, seq_axis: int, has_channels: bool) -> Tensor:
    """View `values`, one for each token of `x`, as `(rows or 1, seq, channels)`."""
    shape, length = values.shape, x.shape[seq_axis]
    lead = len(shape) - has_channels
    batch = _batch(x, seq_axis)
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

"""The sinusoid and the rotation as plain expressions: what the kernels must equal, and what tracers see."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from posenc._ops.angles import (
    RADIANS_PER_PHASE,
    Angles,
    Source,
    Tables,
    is_fractional,
    phases,
    radians,
    working_dtype,
    wraps,
)
from posenc._ops.torch_compat import autocasting, without_autocast

QUARTER_TURN = 2**62

#: For each layout, its blocks of channels in order. The members of a block take turns.
_BLOCKS = {
    "interleaved": (("sin", "cos"),),
    "sin_cos": (("sin",), ("cos",)),
    "cos_sin": (("cos",), ("sin",)),
    "complex": (("cos", "sin"),),
    # A rotation is x · (the first half of these) + (x with each pair swapped) · (the second half).
    "rotate_half": (("cos",), ("cos",), ("-sin",), ("sin",)),
    "rotate_interleaved": (("cos", "cos"), ("-sin", "sin")),
}


class Channels(NamedTuple):
    """What a row of waves holds. An odd width drops the last channel, or ends on a zero where the pairs fall short."""

    layout: str
    width: int
    dtype: torch.dtype


def cos_sin(source: Source, length: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if isinstance(source, Tables):
        return source.cos.to(dtype), source.sin.to(dtype)
    angle = radians(source, length, dtype)
    cos, sin = angle.cos(), angle.sin()
    return (cos, sin) if source.gain == 1 else (cos * source.gain, sin * source.gain)


def align(values: Tensor, ndim: int, seq_axis: int) -> Tensor:
    """View (rows or 1, seq, channels) to broadcast against a tensor whose rows are its first axis other than seq."""
    if values.ndim == 2:  # all rows alike
        return values if seq_axis == ndim - 2 else values[(slice(None),) + (None,) * (ndim - 2 - seq_axis)]
    if ndim == 2:
        return values[0]
    if seq_axis == 0:
        return values.transpose(0, 1)[(slice(None), slice(None)) + (None,) * (ndim - 3)]
    return values[(slice(None),) + (None,) * (seq_axis - 1) + (slice(None),) + (None,) * (ndim - 2 - seq_axis)]


def arranged(cos: Tensor, sin: Tensor, width: int, layout: str) -> Tensor:
    """Put values that are given for each pair in the order of the channels."""
    parts = {"cos": cos, "sin": sin, "-sin": -sin}
    blocks = [_interleaved([parts[name] for name in block]) for block in _BLOCKS[layout]]
    row = blocks[0] if len(blocks) == 1 else torch.cat(blocks, -1)
    return row if row.shape[-1] == width else pad(row, (0, width - row.shape[-1]))


def _interleaved(parts: list[Tensor]) -> Tensor:
    # Not flatten, which autograd's batched gradients cannot do.
    return torch.stack(parts, -1).reshape(*parts[0].shape[:-1], len(parts) * parts[0].shape[-1])


def turns_by_channel(turns: Tensor, width: int, layout: str) -> Tensor:
    """`(rows or 1, axes + 1, width)`: each channel's turns on each axis, and then its shift.

    A cosine is the sine of a quarter turn more, and a negative sine that of the negative frequency. So a whole row is
    one `sin`, and nothing has to be interleaved afterwards.
    """
    fine = turns[:, 0]
    of_cosines, of_sines = (torch.cat((fine, torch.full_like(fine[:, :1], shift)), 1) for shift in (QUARTER_TURN, 0))
    return arranged(of_cosines, of_sines, width, layout)


def sinusoid(angles: Angles, length: int, width: int, layout: str, dtype: torch.dtype) -> Tensor:
    """`(rows or 1, length, width)`."""
    if is_fractional(angles):
        return arranged(*cos_sin(angles, length, dtype), width, layout)
    return sines(angles, length, turns_by_channel(angles.turns, width, layout), dtype)


def sines(angles: Angles, length: int, by_channel: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """The same for integer positions, from `turns_by_channel`."""
    turns, shifts = by_channel.split((by_channel.shape[1] - 1, 1), 1)
    if wraps(turns):
        phase = phases(angles, length, turns) + shifts
    else:
        phase = (phases(angles.on_cpu(), length, turns.cpu()) + shifts.cpu()).to(turns.device)
    angle = phase.to(dtype) * RADIANS_PER_PHASE
    return torch.sin(angle, out=out) if angles.gain == 1 else torch.mul(angle.sin(), angles.gain, out=out)


def add(x: Tensor, encoding: Tensor, input_scale: float) -> Tensor:
    """`x * input_scale + encoding`, rounded once to the dtype of `x`."""
    if input_scale == 1:
        out = x + encoding
        return out if out.dtype == x.dtype else out.to(x.dtype)
    return torch.add(encoding, x.to(working_dtype(x.dtype)), alpha=input_scale).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, seq_axis: int, skipped: int = 0) -> Tensor:
    """Turn each pair `(u, v)` into `(u·cos − v·sin, u·sin + v·cos)`."""
    pairs = cos.shape[-1]
    cos, sin = align(cos, x.ndim, seq_axis), align(sin, x.ndim, seq_axis)
    is_whole = 2 * pairs == x.shape[-1]
    wide = (x if is_whole else x[..., skipped : skipped + 2 * pairs]).to(cos.dtype)
    u, v = (wide[..., 0::2], wide[..., 1::2]) if interleaved else (wide[..., :pairs], wide[..., pairs:])
    joined = cos.dtype if autocasting() else x.dtype  # rounding first saves Inductor a pass over memory
    members = [(u * cos - v * sin).to(joined), (u * sin + v * cos).to(joined)]
    out = (_interleaved(members) if interleaved else torch.cat(members, -1)).to(x.dtype)
    return out if is_whole else with_other_channels(x, out, skipped)


def with_other_channels(x: Tensor, rotated: Tensor, skipped: int) -> Tensor:
    """Put the channels of `x` that no pair covers around the rotated ones."""
    parts = x[..., :skipped], rotated, x[..., skipped + rotated.shape[-1] :]
    with without_autocast(x):
        return torch.cat([part for part in parts if part.shape[-1]], -1)

"""Exact angles at any position, without float64.

A frequency is held as the integer N = frequency / 2π · 2^64, so a whole turn is 2^64. Multiplying N by a position in
wrapping 64-bit arithmetic drops the whole turns exactly. What is left, the phase, is an angle within ±π, small enough
for float32. A `turns` tensor has shape (rows or 1, 2, axes, pairs) and holds, along its second axis:

- fine: N modulo 2^64, for the whole part of a position;
- coarse: N >> 31, which keeps the whole turns that a fraction of a position needs.
"""

import math
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

import torch
from torch import Tensor

from posenc._ops.constant import Constant
from posenc._precise import TAU, precisely
from posenc.checks import MAX_POSITION

RADIANS_PER_PHASE = math.tau / 2**64
MAX_FREQUENCY = 2**30


class Angles(NamedTuple):
    """Angles still to be computed: the sum over axes of (position + offset) · frequency."""

    turns: Tensor
    positions: Tensor | None  # (rows or 1, seq, axes), int64, float32 or float64; None is 0, 1, 2, … on one axis
    offset: int
    gain: float  # multiplies the sines and cosines


class Tables(NamedTuple):
    """Angles already computed, each (rows or 1, seq, pairs)."""

    cos: Tensor
    sin: Tensor


Source = Angles | Tables


def to_turns(frequencies: Sequence[Sequence[Decimal]]) -> Constant:
    """Convert an axes × pairs matrix of radians per position."""
    with precisely():
        largest = max((max(map(abs, row), default=0) for row in frequencies), default=0)
        if not largest <= MAX_FREQUENCY:
            raise ValueError(f"a frequency of {largest:.3g} radians per position is over the limit of 2^30")
        scale = 2**64 / TAU
        whole = [[round(value * scale) for value in row] for row in frequencies]
    fine = [[(n + 2**63) % 2**64 - 2**63 for n in row] for row in whole]
    return Constant([[fine, [[n >> 31 for n in row] for row in whole]]], torch.int64)


def to_frequencies(turns: Tensor, dtype: torch.dtype) -> Tensor:
    """Radians per position, (rows, axes, pairs)."""
    return (turns[:, 1].to(dtype) * 2.0**31 + (turns[:, 0] % 2**31).to(dtype)) * RADIANS_PER_PHASE


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def radians(angles: Angles, length: int, dtype: torch.dtype) -> Tensor:
    """The angles less their whole turns, (rows or 1, length, pairs), differentiable in fractional positions."""
    turns, positions, offset, _ = angles
    if positions is None:
        whole = torch.arange(offset, offset + length, device=turns.device)[None, :, None]
    elif positions.is_floating_point():
        return _fractional_radians(turns, positions, offset, dtype)
    else:
        whole = positions if type(offset) is int and offset == 0 else positions + offset
    phase = _dot(whole, turns[:, 0]).to(dtype)
    # In place is faster, but torch 2.6 cannot export it.
    return phase * RADIANS_PER_PHASE if torch.compiler.is_compiling() else phase.mul_(RADIANS_PER_PHASE)


def _fractional_radians(turns: Tensor, positions: Tensor, offset: int, dtype: torch.dtype) -> Tensor:
    valid = positions.detach().abs() < float(MAX_POSITION)
    whole = torch.where(valid, positions.detach().round(), 0.0)
    part = torch.where(valid, positions - whole, math.nan)
    phase = _dot(whole.long() + offset, turns[:, 0])
    if dtype != torch.float64:
        # Adding in float32 would cost two more roundings, so all but the last 2^-32 of the part joins the phase.
        steps = (torch.where(valid, part.detach(), 0.0) * 2.0**31).round()
        phase, part = phase + _dot(steps.long(), turns[:, 1]), part - steps * 2.0**-31
    return phase.to(dtype) * RADIANS_PER_PHASE + _dot(part.to(dtype), to_frequencies(turns, dtype))


def _dot(coordinates: Tensor, matrix: Tensor) -> Tensor:
    """(rows, seq, axes) by (rows, axes, pairs). Not a matmul: GPUs have none for int64, and autocast would lower it."""
    if matrix.shape[1] == 1:
        return coordinates * matrix
    products = [coordinates[..., axis, None] * matrix[:, axis, None] for axis in range(matrix.shape[1])]
    return sum(products[1:], products[0])

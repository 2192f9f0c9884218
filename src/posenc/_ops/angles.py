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
from posenc._ops.torch_compat import constant_in_graphs, unobserved
from posenc._precise import TAU, precisely
from posenc.checks import MAX_POSITION

RADIANS_PER_PHASE = math.tau / 2**64
MAX_FREQUENCY = 2**30

_wrapping: dict[torch.device, bool] = {}


class Angles(NamedTuple):
    """Angles still to be computed: the sum over axes of (position + offset) · frequency."""

    turns: Tensor
    positions: Tensor | None  # (rows or 1, seq, axes), int64, float32 or float64; None is 0, 1, 2, … on one axis
    offset: int
    gain: float  # multiplies the sines and cosines
    formula: bytes | None = None  # the same for equal turns, so it is the key of whatever is cached for them
    recurs: bool = True  # False where the turns change with the length, so that a table of them would serve once

    def part(self, first: int, count: int) -> "Angles":
        if self.positions is None:
            return self._replace(offset=self.offset + first)
        return self._replace(positions=self.positions.narrow(1, first, count))

    def on_cpu(self) -> "Angles":
        return self._replace(turns=self.turns.cpu(), positions=None if self.positions is None else self.positions.cpu())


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


def geometric_turns(ratio: Decimal, pairs: int) -> list[list[list[int]]]:
    """One row of turns for the frequencies 1, ratio, ratio², … with a ratio of at most 1, in fixed-point integers."""
    with precisely():
        step, value = int(ratio * 2**128), int(2**128 / TAU)
    fine = []
    for _ in range(pairs):
        fine.append((value + 2**63) >> 64)
        value = value * step >> 128
    return [[fine], [[n >> 31 for n in fine]]]


def to_frequencies(turns: Tensor, dtype: torch.dtype) -> Tensor:
    """Radians per position, (rows, axes, pairs)."""
    return (turns[:, 1].to(dtype) * 2.0**31 + (turns[:, 0] % 2**31).to(dtype)) * RADIANS_PER_PHASE


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def is_fractional(angles: Angles) -> bool:
    return angles.positions is not None and angles.positions.is_floating_point()


def wraps(x: Tensor) -> bool:
    """Whether int64 arithmetic wraps on the device of `x`. Metal does not promise it, so on MPS it is tried once."""
    return not x.is_mps or _wraps_on(x.device)


@constant_in_graphs
def _wraps_on(device: torch.device) -> bool:
    if device not in _wrapping:
        with unobserved():
            numbers = torch.tensor([3, -7, 2**31 + 5, 2**62 + 12345, -(2**63) + 987654321987], device="cpu")
            there = numbers.to(device)
            _wrapping[device] = torch.equal(
                (there[:, None] * there + there).cpu(), numbers[:, None] * numbers + numbers
            )
    return _wrapping[device]


def radians(angles: Angles, length: int, dtype: torch.dtype) -> Tensor:
    """The angles less their whole turns, (rows or 1, length, pairs), differentiable in fractional positions."""
    turns, positions, offset = angles.turns, angles.positions, angles.offset
    if not wraps(turns):
        return radians(angles.on_cpu(), length, dtype).to(turns.device)
    if positions is not None and positions.is_floating_point():
        return _fractional_radians(turns, positions, offset, dtype)
    return phases(angles, length, turns[:, 0]).to(dtype) * RADIANS_PER_PHASE


def phases(angles: Angles, length: int, fine: Tensor) -> Tensor:
    """The wrapping product of integer positions with `(rows or 1, axes, channels)` turns."""
    positions, offset = angles.positions, angles.offset
    if positions is None:
        return _dot(torch.arange(offset, offset + length, device=fine.device)[None, :, None], fine)
    return _dot(positions if type(offset) is int and offset == 0 else positions + offset, fine)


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

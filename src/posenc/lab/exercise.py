"""Checking a sinusoid that a reader wrote, and naming its mistake if it is a usual one."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import posenc
from posenc import checks
from posenc.migrate import identify

SIZES = ((50, 16), (9, 6))  # two, so that a number that should have been an argument shows
TOLERANCE = 1e-4  # float32 angles pass

_MISTAKES = {
    "nothing": "It returns nothing. End it with `return`.",
    "not_a_table": "Its result is not a table of numbers: {error}.",
    "shape": "Its result has the shape {found}, but should be (length, dim) = {wanted}.",
    "transposed": "Its axes are swapped. Give each position a row, and each channel a column.",
    "integers": "The table holds integers, which cut every value to −1, 0 or 1. Make it of floats.",
    "not_finite": "It holds NaN or infinity. Look for a division by zero, or a power that overflows.",
    "zeros": "Every value is 0: the table is made, but never filled in.",
    "one_row": "Only the first row is filled in. Is `return` inside the loop over positions?",
    "brackets": "The exponent has lost its brackets: `10000 ** 2 * i / dim` is not `10000 ** (2 * i / dim)`.",
    "fixed_width": "The exponent divides by {width}, where it should divide by the argument `dim`.",
    "constant": "Every position gets the same vector. The angle must grow with the position.",
    "half_filled": "Every other channel is still 0. Even channels take the sine, and odd ones the cosine.",
    "one_wave": "Both channels of each pair hold the same wave. Even channels take the sine, and odd ones the cosine.",
    "no_waves": "These are the angles themselves. Take their sines and cosines.",
    "swapped": "Sine and cosine are swapped. Even channels take the sine, so position 0 is 0, 1, 0, 1, ….",
    "by_position": "Sine and cosine take turns by position. They should take turns by channel.",
    "degrees": "The angles were converted from degrees, but they are radians already.",
    "halves": "All the sines come first and all the cosines after, or the other way round. Many models do that, and it "
    "works as well, but the paper interleaves them.",
    "start": "The first row is position {start}. Positions count from 0.",
    "exponent": "The exponent is i/dim, which is the same as a base of 100. For pair i it should be 2i/dim.",
    "base": "The frequencies are those of a base of {base:g}, not 10000.",
    "frequencies": "The frequencies are wrong. For pair k and width d it computes {formula}.",
    "unknown": "At length {wanted[0]} and dim {wanted[1]}, position {row}, channel {channel} is {value:.6f}, but "
    "should be {right:.6f}.",
}


@dataclass(frozen=True, repr=False)
class Feedback:
    """It is true if the attempt is right. Otherwise `mistake` is a short code, and `message` says what to change."""

    mistake: str | None
    message: str

    def __bool__(self) -> bool:
        return self.mistake is None

    def __repr__(self) -> str:
        return self.message


def check_sinusoid(attempt: Callable[[int, int], Any]) -> Feedback:
    """Compare `attempt(length, dim)`, a tensor, array or list of rows, with the table of "Attention Is All You Need".

    Examples:
        >>> check_sinusoid(lambda length, dim: posenc.Sinusoidal(dim).table(length, offset=1))
        Not yet. The first row is position 1. Positions count from 0.
    """
    if not callable(attempt):
        raise TypeError(f"attempt must be a function of (length, dim), but got {checks.describe(attempt)}")
    for length, dim in SIZES:
        right = posenc.Sinusoidal(dim).table(length, dtype=torch.float64, device="cpu")
        for mistake, details in _mistakes(attempt(length, dim), right):
            return Feedback(mistake, "Not yet. " + _MISTAKES[mistake].format(wanted=(length, dim), **details))
    return Feedback(None, "Right. That is the sinusoid of the paper.")


def _mistakes(result: Any, right: Tensor) -> Iterator[tuple[str, dict[str, Any]]]:
    """The likeliest first. Only the first is read, so each test may assume that the earlier ones found nothing."""
    if result is None or result is ...:
        yield "nothing", {}
    try:
        is_rows = isinstance(result, (list, tuple))
        given = (torch.stack(list(map(torch.as_tensor, result))) if is_rows else torch.as_tensor(result)).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        yield "not_a_table", {"error": error}
    table = given.squeeze().double()
    if table.shape != right.shape:
        yield "transposed" if table.shape == right.T.shape else "shape", {"found": tuple(given.shape)}
    if _is_near(table, right):
        return
    if not table.isfinite().all():
        yield "not_finite", {}
    if not table.any():
        yield "zeros", {}
    if not given.is_floating_point():
        yield "integers", {}
    yield from ((mistake, {}) for mistake, is_made in _value_mistakes(table, right).items() if is_made)

    found = identify(table)
    if found.formula:
        yield "frequencies", {"formula": found.formula}
    if found.is_sinusoid:
        if found.sinusoid(table.shape[1]).layout != "interleaved":
            yield "halves", {}
        if found.start:
            yield "start", {"start": found.start}
        width = table.shape[1] * math.log(10000) / math.log(found.base) if found.base > 1 else 0
        if found.base not in (100, 10000) and found.base % 10 and abs(width - round(width)) < 1e-3 * width:
            yield "fixed_width", {"width": round(width)}
        if found.base != 10000:
            yield "exponent" if found.base == 100 else "base", {"base": found.base}
    row, channel = (table - right).abs().gt(TOLERANCE).nonzero()[0].tolist()
    yield "unknown", {"row": row, "channel": channel, "value": table[row, channel], "right": right[row, channel]}


def _value_mistakes(table: Tensor, right: Tensor) -> dict[str, bool]:
    length, dim = right.shape
    positions, is_odd = torch.arange(length, device="cpu")[:, None], torch.arange(dim, device="cpu") % 2 == 1
    angles = positions * posenc.Sinusoidal(dim).frequencies().cpu().repeat_interleave(2)
    even, odd = table[:, ::2], table[:, 1::2]
    return {
        "one_row": not table[1:].any(),
        "brackets": 0 < float(even.abs().max()) < length / 10000**2,
        "constant": _is_near(table, table[0]),
        "half_filled": not even.any() or not odd.any(),
        "no_waves": _is_near(table, angles),
        "by_position": _is_near(table, torch.where(positions % 2 == 1, angles.cos(), angles.sin())),
        "one_wave": _is_near(even, odd),
        "swapped": _is_near(table, torch.where(is_odd, angles.sin(), angles.cos())),
        "degrees": _is_near(table, torch.where(is_odd, angles.deg2rad().cos(), angles.deg2rad().sin())),
    }


def _is_near(a: Tensor, b: Tensor) -> bool:
    return bool((a - b).abs().max() <= TOLERANCE)

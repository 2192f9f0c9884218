"""Rows of sines and cosines in their final order of channels: from a kept table where possible, and else computed.

A cosine is the sine of a quarter turn more, and a negative sine that of the negative frequency. With one frequency and
one shift for each channel, a whole row is therefore one `sin`, and nothing has to be interleaved afterwards.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from posenc._ops import kept, reference
from posenc._ops.angles import RADIANS_PER_PHASE, Angles, phases

QUARTER_TURN = 2**62
FEWEST_ROWS = 256  # of a kept table; it doubles from there
BLOCK_ELEMENTS = 2**17  # on the CPU, so that the 64-bit phases stay in cache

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
    """What a row holds. An odd width drops the last channel, or ends on a zero where the pairs fall short."""

    layout: str
    width: int
    dtype: torch.dtype


#: Writes the rows of `angles` into a `(rows or 1, length, width)` tensor.
Writer = Callable[[Tensor, Angles, Channels], None]


def rows(angles: Angles, length: int, channels: Channels, x: Tensor) -> Tensor:
    """`(length, width)` where the positions are counted, else `(rows or 1, length, width)`. Not to be written to."""
    found = kept_rows(angles, length, channels, x, write)
    if found is None:
        found = computed(angles, length, channels)
        return found[0] if angles.positions is None else found
    return found


def kept_rows(angles: Angles, length: int, channels: Channels, x: Tensor, writer: Writer) -> Tensor | None:
    """The same from a kept table, or None. Positions on an accelerator are never read back to see if they fit."""
    _, positions, offset, gain, formula, recurs = angles
    if formula is None or not recurs:
        return None
    if positions is None:
        first, end = offset, offset + length
    elif positions.is_cpu and positions.dtype == torch.int64 and positions.shape[2] == 1 and positions.numel():
        lowest, highest = positions.aminmax()
        first, end = offset + int(lowest), offset + int(highest) + 1
    else:
        return None
    key = table_key(formula, *channels, gain, writer is write)
    table = kept.find(key, x)
    if first < 0:
        return None
    if table is None or table.shape[0] < end:
        count = max(FEWEST_ROWS, 1 << (end - 1).bit_length())

        def make() -> Tensor:
            table = angles.turns.new_empty((count, channels.width), dtype=channels.dtype)
            writer(table[None], angles._replace(positions=None, offset=0), channels)
            return table

        table = kept.keep(key, x, count * channels.width * channels.dtype.itemsize, make)
        if table is None:
            return None
    if positions is None:
        return table[first:end]
    return torch.embedding(table, (positions + offset if offset else positions).squeeze(2))


def table_key(
    formula: bytes, layout: str, width: int, dtype: torch.dtype, gain: float, is_plain: bool | None
) -> Hashable:
    """A kernel's sines differ from plain PyTorch's in the last bit, so each has its own tables."""
    return formula, layout, width, dtype, gain, is_plain


def write(out: Tensor, angles: Angles, channels: Channels) -> None:
    length = out.shape[1]
    step = max(1, BLOCK_ELEMENTS // (len(out) * channels.width)) if out.is_cpu else length
    by_channel = spread(angles, channels)
    for first in range(0, length, step):
        count = min(step, length - first)
        _computed(angles.part(first, count), count, channels, by_channel, out.narrow(1, first, count))


def computed(angles: Angles, length: int, channels: Channels) -> Tensor:
    return _computed(angles, length, channels, spread(angles, channels), None)


def _computed(angles: Angles, length: int, channels: Channels, by_channel: Tensor, out: Tensor | None) -> Tensor:
    if angles.positions is not None and angles.positions.is_floating_point():
        cos, sin = reference.cos_sin(angles, length, channels.dtype)
        result = arranged({"sin": sin, "cos": cos, "-sin": -sin}, channels)
        return result if out is None else out.copy_(result)
    turns, shifts = by_channel.split((by_channel.shape[1] - 1, 1), 1)
    phase = (phases(angles, length, turns) + shifts).to(channels.dtype)
    result = torch.sin(phase * RADIANS_PER_PHASE, out=out if angles.gain == 1 else None)
    return result if angles.gain == 1 else torch.mul(result, angles.gain, out=out)


def spread(angles: Angles, channels: Channels) -> Tensor:
    """`(rows or 1, axes + 1, width)`: each channel's turns on each axis, and then its shift."""
    turns = angles.turns

    def make() -> Tensor:
        fine = turns[:, 0]
        sines, cosines = (torch.nn.functional.pad(fine, (0, 0, 0, 1)) for _ in range(2))
        cosines[:, -1] = QUARTER_TURN
        return arranged({"sin": sines, "cos": cosines, "-sin": -sines}, channels)

    if angles.formula is None:
        return make()
    key = angles.formula, channels.layout, channels.width
    found = kept.find(key, turns)
    if found is None:
        found = kept.keep(key, turns, 8 * len(turns) * (turns.shape[2] + 1) * channels.width, make)
    return make() if found is None else found


def arranged(parts: dict[str, Tensor], channels: Channels) -> Tensor:
    """Put values that are given for each pair in the order of the channels."""
    blocks = [torch.stack([parts[name] for name in block], -1).flatten(-2) for block in _BLOCKS[channels.layout]]
    row = blocks[0] if len(blocks) == 1 else torch.cat(blocks, -1)
    return row if row.shape[-1] == channels.width else torch.nn.functional.pad(row, (0, channels.width - row.shape[-1]))

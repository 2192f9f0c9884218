"""Whether a table from a checkpoint is a given sinusoid, allowing for how such tables are made and stored."""

import torch
from torch import Tensor

from posenc.encodings import Sinusoidal

_BLOCK_ROWS = 4096


class TableMismatchError(ValueError, RuntimeError):
    """A stored table is not the sinusoid. It is a `RuntimeError` too, like other failures of `load_state_dict`."""


def rounding_of(table: Tensor) -> torch.dtype:
    """The narrowest dtype that holds every value. A table may have been through it on its way to a wider one."""
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        if torch.equal(table.to(dtype).to(table.dtype), table):
            return dtype
    return torch.float64


def first_mismatch(table: Tensor, sinusoid: Sinusoidal, offset: int = 0) -> str | None:
    """Where `(rows, dim)` values differ from the formula by more than rounding and float32 angles explain."""
    rounding = max(torch.finfo(rounding_of(table)).eps, 2.0**-23) / 2
    frequencies = sinusoid.frequencies()
    frequencies = frequencies.repeat_interleave(2) if sinusoid.layout == "interleaved" else frequencies.repeat(2)
    frequencies = torch.cat((frequencies, frequencies.new_ones(1)))[: sinusoid.dim]  # an odd width may end in zeros
    # A float32 angle is off by a few parts in 2^24, and more for a slow pair, whose exponent is large.
    drift = frequencies * (2 + frequencies.log().abs()) * 2.0**-22
    for first in range(0, len(table), _BLOCK_ROWS):
        rows = table[first : first + _BLOCK_ROWS].cpu().double()
        positions = torch.arange(len(rows), device="cpu") + first + offset
        exact = sinusoid.encode(positions, dtype=torch.float64)
        allowed = (positions[:, None] + sinusoid.start).abs() * drift + rounding + 2.0**-22
        wrong = ~((rows - exact).abs() <= allowed)
        if wrong.any():
            row, channel = wrong.nonzero()[0].tolist()
            return f"row {first + row}, channel {channel} holds {rows[row, channel]:.6g}, not {exact[row, channel]:.6g}"
    return None

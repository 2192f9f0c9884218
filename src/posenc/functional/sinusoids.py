"""The sinusoid: as a table, at given positions, or added to embeddings."""

from typing import Literal

import torch
from torch import Tensor
from torch.types import Device

from posenc import checks
from posenc._ops import dispatch, shortcuts
from posenc._ops.angles import Angles, to_frequencies, to_turns
from posenc._precise import inverse_frequencies
from posenc.functional._arguments import Offset, locate, sequence_axis

WaveLayout = Literal["interleaved", "sin_cos", "cos_sin"]
Odd = Literal["truncate", "pad"]


class Waves:
    """Which sinusoid: the exact frequencies, and the order of the channels. `Sinusoidal` explains the arguments.

    Make one outside `torch.compile` and pass it in.

    Examples:
        >>> sinusoid_table(2, Waves(2))
        tensor([[0.0000, 1.0000],
                [0.8415, 0.5403]])
    """

    def __init__(
        self,
        dim: int,
        *,
        base: float = 10000.0,
        layout: WaveLayout = "interleaved",
        freq_shift: float = 0,
        start: int = 0,
        odd: Odd = "truncate",
    ) -> None:
        self.dim = checks.width("dim", dim)
        self.layout = checks.choice("layout", layout, WaveLayout)
        self.start = checks.integer("start", start, -(2**32), 2**32)
        truncate = checks.choice("odd", odd, Odd) == "truncate"
        pairs = (self.dim + truncate) // 2
        steps = (self.dim / 2 if truncate else pairs) - checks.number("freq_shift", freq_shift)
        if pairs and steps <= 0:
            raise ValueError(f"freq_shift={freq_shift} must be less than half of dim={dim}; use a wider dim")
        self.turns = to_turns([inverse_frequencies(pairs, checks.number("base", base, above=0), steps or 1)])

    def frequencies(self) -> Tensor:
        """Radians per position for each sine, in float64 on the CPU."""
        return to_frequencies(self.turns.master, torch.float64)[0, 0]


def sinusoid(positions: Tensor, waves: Waves, *, offset: int = 0, dtype: torch.dtype | None = None) -> Tensor:
    """The vector of each position, `positions.shape + (dim,)`. See `Sinusoidal.encode`."""
    positions = checks.positions(positions)
    count = positions.numel()
    checks.elements("an encoding", count, waves.dim)
    offset = checks.integer("offset", offset) + waves.start
    angles = Angles(waves.turns.on(positions.device), positions.reshape(1, count, 1), offset, 1.0, waves.turns.key)
    return dispatch.sinusoid(angles, (*positions.shape, waves.dim), count, waves.layout, checks.float_dtype(dtype))


def sinusoid_table(
    length: int, waves: Waves, *, offset: int = 0, dtype: torch.dtype | None = None, device: Device = None
) -> Tensor:
    """The vectors of `length` positions from `offset` on, `(length, dim)`. See `Sinusoidal.table`."""
    length = checks.integer("length", length, 0)
    checks.elements("a table", length, waves.dim)
    turns = waves.turns.on(torch.empty(0, device=device).device)
    angles = Angles(turns, None, checks.integer("offset", offset) + waves.start, 1.0, waves.turns.key)
    return dispatch.sinusoid(angles, (length, waves.dim), length, waves.layout, checks.float_dtype(dtype))


def add_sinusoid(
    x: Tensor,
    waves: Waves,
    positions: Tensor | None = None,
    *,
    offset: Offset = 0,
    input_scale: float = 1.0,
    seq_dim: int = -2,
) -> Tensor:
    """`x * input_scale + PE(positions + offset)` in one pass. See `Sinusoidal`."""
    if positions is None and input_scale == 1:
        found = shortcuts.add_sinusoid(x, waves.turns.key, waves.layout, waves.dim, waves.start, offset, seq_dim)
        if found is not None:
            return found
    seq_axis = sequence_axis(x, seq_dim)
    checks.input_width(x, waves.dim)
    if input_scale != 1:
        input_scale = checks.number("input_scale", input_scale)
    positions, offset = locate(x, seq_axis, positions, offset)
    angles = Angles(waves.turns.on(x.device), positions, offset + waves.start, 1.0, waves.turns.key)
    return dispatch.add_sinusoid(x, angles, waves.layout, seq_axis, input_scale)

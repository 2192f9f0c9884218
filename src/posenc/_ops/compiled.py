"""Rows of sines and cosines under `torch.compile`. Nothing here adds a guard on the length, so nothing recompiles."""

import pickle
from typing import Any

import torch
from torch import Tensor

from posenc._ops import kept, waves
from posenc._ops.angles import Angles
from posenc._ops.torch_compat import constant_in_graphs
from posenc._ops.waves import Channels

MOST_CONSTANT_ELEMENTS = 2**24


def rows(angles: Angles, length: int, channels: Channels, device: torch.device) -> Tensor:
    """As `waves.rows`, for integer positions."""
    if angles.positions is None and angles.formula is not None:
        constant = constant_rows(angles.formula, angles.offset, length, *channels, device)
        if constant is not None:
            return constant if angles.gain == 1 else constant * angles.gain
    found = waves.computed(angles._replace(formula=None), length, channels)
    # Inductor would compute the sines again for every head, but a strided view needs memory to look at.
    return found.as_strided(found.shape, found.stride())


def constant_rows(
    formula: bytes, offset: int, length: int, layout: str, width: int, dtype: torch.dtype, device: torch.device
) -> Tensor | None:
    """Rows of a table that the graph reads, if the compiler knows the offset and a bound on the length."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value, statically_known_true

    count, channels = 256, guard_scalar(width)
    while has_static_value(offset) and count * channels <= MOST_CONSTANT_ELEMENTS:
        if statically_known_true(length <= count):
            name = _name_of_table(formula, guard_scalar(offset), count, layout, channels, dtype, device)
            # A slice would guard on whether it is the whole table.
            return getattr(kept.in_graphs, name)[torch.arange(length, device=device)] if name else None
        count *= 2
    return None


@constant_in_graphs
def _name_of_table(formula: Any, offset: Any, count: int, layout: str, width: Any, dtype: Any, device: Any) -> str:
    """It runs while the graph is traced. It returns no tensor, since a graph can hold only one from each function."""

    def make() -> Tensor:
        angles = Angles(torch.tensor(pickle.loads(formula), device=device), None, offset, 1.0)
        return waves.computed(angles, count, Channels(layout, width, dtype))[0]

    key = formula, offset, count, layout, width, dtype, device
    return kept.keep_for_graphs(key, count * width * dtype.itemsize, make)

"""The engine for anything that traces or compiles: the expressions of `reference`, which define the results."""

import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from posenc._ops import reference, table_cache
from posenc._ops.angles import Angles, Source, working_dtype
from posenc._ops.engines.base import Engine, Pairing
from posenc._ops.reference import Channels
from posenc._ops.torch_compat import constant_in_graphs, exporting

MOST_CONSTANT_ELEMENTS = 2**24


class Traced(Engine):
    is_differentiable = True

    def sinusoid(self, angles: Angles, shape: Sequence[int], length: int, channels: Channels) -> Tensor:
        found = reference.sinusoid(angles, length, channels.width, channels.layout, working_dtype(channels.dtype))
        return found.to(channels.dtype).reshape(shape)

    def add(self, x: Tensor, angles: Angles, channels: Channels, seq_axis: int, input_scale: float) -> Tensor:
        rows = _rows(angles, x.shape[seq_axis], channels, x.device)
        return reference.add(x, reference.align(rows, x.ndim, seq_axis), input_scale)

    def rotate(self, xs: Sequence[Tensor], source: Source, pairing: Pairing) -> Sequence[Tensor]:
        length, dtype, count = xs[0].shape[pairing.seq_axis], working_dtype(xs[0].dtype), source[0].shape[-1]
        if isinstance(source, Angles):
            both = _rows(source, length, Channels("cos_sin", 2 * count, dtype), xs[0].device)
            cos, sin = both[..., :count], both[..., count:]
        else:
            cos, sin = reference.cos_sin(source, length, dtype)
        sin = -sin if pairing.inverse else sin
        return [reference.rotate(x, cos, sin, pairing.interleaved, pairing.seq_axis, pairing.skipped) for x in xs]


def _rows(angles: Angles, length: int, channels: Channels, device: torch.device) -> Tensor:
    """Nothing here adds a guard on the length, so nothing recompiles."""
    is_compiled = torch.compiler.is_dynamo_compiling() and not exporting()
    if is_compiled and angles.positions is None and angles.formula is not None:
        constant = constant_rows(angles.formula, angles.offset, length, *channels, device)
        if constant is not None:
            return constant if angles.gain == 1 else constant * angles.gain
    found = reference.sinusoid(angles, length, channels.width, channels.layout, channels.dtype)
    # Inductor would compute the sines again for every head, but a strided view needs memory to look at.
    return found.as_strided(found.shape, found.stride()) if is_compiled else found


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
            return getattr(table_cache.in_graphs, name)[torch.arange(length, device=device)] if name else None
        count *= 2
    return None


@constant_in_graphs
def _name_of_table(formula: Any, offset: Any, count: int, layout: str, width: Any, dtype: Any, device: Any) -> str:
    """It runs while the graph is traced. It returns no tensor, since a graph can hold only one from each function."""

    def make() -> Tensor:
        angles = Angles(torch.tensor(pickle.loads(formula), device=device), None, offset, 1.0)
        return reference.sinusoid(angles, count, width, layout, dtype)[0]

    key = formula, offset, count, layout, width, dtype, device
    return table_cache.store_for_graphs(key, count * width * dtype.itemsize, make)

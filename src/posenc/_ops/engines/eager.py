"""The engine for plain PyTorch where nothing traces, on rows from the table cache.

A rotation is `x · cos + swapped(x) · sin`, with the two members of each pair swapped and the sines signed to match. On
the CPU, 16-bit input goes a block at a time, so that its float32 copy stays in the processor's cache.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from posenc._ops import reference, table_cache
from posenc._ops.angles import Angles, Source, Tables, is_fractional, working_dtype
from posenc._ops.engines.base import Engine, Pairing
from posenc._ops.reference import Channels

PHASE_ELEMENTS = 2**17  # of 64-bit phases, in a block
ROW_ELEMENTS = 2**20  # of waves that are not cached, in a block
INPUT_ELEMENTS = 2**19  # of input that is widened to float32, in a block
FEW_ELEMENTS = 2**18  # up to here the time goes on launching operations, and not on memory
ROTATIONS = {"half": "rotate_half", "interleaved": "rotate_interleaved"}  # the layouts of their rows


class Eager(Engine):
    cache_name = "torch"

    def sinusoid(self, angles: Angles, shape: Sequence[int], length: int, channels: Channels) -> Tensor:
        out = angles.turns.new_empty(shape, dtype=channels.dtype)
        rows = out.view(-1, length, channels.width)
        for first, count in _blocks(rows, 1, PHASE_ELEMENTS):
            _waves(angles.part(first, count), count, channels, rows.narrow(1, first, count))
        return out

    def add(self, x: Tensor, angles: Angles, channels: Channels, seq_axis: int, input_scale: float) -> Tensor:
        out, rows_of_angles = torch.empty_like(x), 1 if angles.positions is None else len(angles.positions)
        step = ROW_ELEMENTS // (rows_of_angles * channels.width) if x.is_cpu else x.shape[seq_axis]
        for first, count in _runs(x.shape[seq_axis], step):
            rows = self._rows(angles.part(first, count), count, channels, x, seq_axis)
            given, target = x.narrow(seq_axis, first, count), out.narrow(seq_axis, first, count)
            torch.add(rows, given, alpha=input_scale, out=target)
        return out

    def rotate(self, xs: Sequence[Tensor], source: Source, pairing: Pairing) -> Sequence[Tensor]:
        x = xs[0]
        if pairing.interleaved and x.numel() > FEW_ELEMENTS and (x.is_cpu or x.is_cuda):
            turns = _as_complex(self._rotation_rows(source, "complex", x, pairing.seq_axis))
            factors: Sequence[Tensor] = [turns.conj() if pairing.inverse else turns]
        else:
            factors = self.factors(source, x, pairing)
        return [_rotated_in_blocks(x, factors, pairing) for x in xs]

    def factors(self, source: Source, x: Tensor, pairing: Pairing) -> Sequence[Tensor]:
        """Cosines and signed sines, each as wide as the rotated channels."""
        layout = ROTATIONS["interleaved" if pairing.interleaved else "half"]
        cos, sin = self._rotation_rows(source, layout, x, pairing.seq_axis).chunk(2, -1)
        return cos, -sin if pairing.inverse else sin

    def _rotation_rows(self, source: Source, layout: str, x: Tensor, seq_axis: int) -> Tensor:
        width = (2 if layout == "complex" else 4) * source[0].shape[-1]
        channels, length = Channels(layout, width, working_dtype(x.dtype)), x.shape[seq_axis]
        if not isinstance(source, Tables):
            return self._rows(source, length, channels, x, seq_axis)
        cos, sin = reference.cos_sin(source, length, channels.dtype)
        return reference.align(reference.arranged(cos, sin, width, layout), x.ndim, seq_axis)

    def _rows(self, angles: Angles, length: int, channels: Channels, x: Tensor, seq_axis: int) -> Tensor:
        """Aligned with `x`, and not to be written to."""
        found = table_cache.rows(EAGER, angles, length, channels, x)
        if found is None:
            rows = max(len(angles.turns), 1 if angles.positions is None else len(angles.positions))
            found = self.sinusoid(angles, (rows, length, channels.width), length, channels)
        return reference.align(found, x.ndim, seq_axis)


class Functional(Eager):
    """The same with nothing overwritten, for a dispatch mode: selective checkpointing may have saved any result."""

    is_differentiable = True

    def sinusoid(self, angles: Angles, shape: Sequence[int], length: int, channels: Channels) -> Tensor:
        return _waves(angles, length, channels).to(channels.dtype).reshape(shape)

    def add(self, x: Tensor, angles: Angles, channels: Channels, seq_axis: int, input_scale: float) -> Tensor:
        return reference.add(x, self._rows(angles, x.shape[seq_axis], channels, x, seq_axis), input_scale)

    def rotate(self, xs: Sequence[Tensor], source: Source, pairing: Pairing) -> Sequence[Tensor]:
        factors = self.factors(source, xs[0], pairing)
        return [rotated(x, factors, pairing.interleaved, pairing.skipped, may_overwrite=False) for x in xs]


EAGER = Eager()


def rotated(
    x: Tensor, factors: Sequence[Tensor], interleaved: bool, skipped: int = 0, may_overwrite: bool = True
) -> Tensor:
    """By cosines and signed sines, or by one complex factor, which is 3 times as fast for long interleaved input."""
    width = factors[0].shape[-1] * (2 if len(factors) == 1 else 1)
    is_whole = width == x.shape[-1]
    part = x if is_whole else x[..., skipped : skipped + width]
    if len(factors) == 1:
        out = torch.view_as_real(_as_complex(part.to(working_dtype(x.dtype))) * factors[0]).flatten(-2)
    else:
        cos, sin = factors
        if x.is_cpu and x.dtype != cos.dtype:  # where an operation on mixed dtypes is slow
            part = part.float()
        out = _swapped(part, interleaved)
        if not may_overwrite:
            out = torch.addcmul(out * sin, part, cos)
        elif out.dtype == cos.dtype:
            out.mul_(sin).addcmul_(part, cos)
        else:
            torch.addcmul(out * sin, part, cos, out=out)
    if out.dtype != x.dtype:
        out = out.type_as(x)
    elif may_overwrite and (interleaved or not part.is_contiguous()):
        out = out.detach()  # it is a view, and autograd would not let the caller edit that
    return out if is_whole else reference.with_other_channels(x, out, skipped)


def _swapped(x: Tensor, interleaved: bool) -> Tensor:
    """A copy with the members of each pair swapped, in the order that `x` has in memory."""
    if interleaved:
        return torch.unflatten(x, -1, (-1, 2)).flip(-1).flatten(-2)
    return x.roll(x.shape[-1] // 2, -1) if x.is_contiguous() else torch.unflatten(x, -1, (2, -1)).flip(-2).flatten(-2)


def _rotated_in_blocks(x: Tensor, factors: Sequence[Tensor], pairing: Pairing) -> Tensor:
    if x.dtype == working_dtype(x.dtype) or not x.is_cpu or x.numel() <= INPUT_ELEMENTS:
        return rotated(x, factors, pairing.interleaved, pairing.skipped)
    out = torch.empty_like(x)
    for piece, target, *parts in _pieces(x, out, *(factor.expand(*x.shape[:-1], -1) for factor in factors)):
        target.copy_(rotated(piece.float(), parts, pairing.interleaved, pairing.skipped))
    return out


def _pieces(x: Tensor, *others: Tensor) -> Iterator[Sequence[Tensor]]:
    """Of about `INPUT_ELEMENTS`, cut along the axes that are outermost in the memory of `x`, and the others alike."""
    if x.numel() <= max(INPUT_ELEMENTS, x.shape[-1]):
        yield x, *others
        return
    axis = max(range(x.ndim - 1), key=lambda n: (x.shape[n] > 1, x.stride(n)))
    step = max(1, INPUT_ELEMENTS * x.shape[axis] // x.numel())
    for pieces in zip(*(tensor.split(step, axis) for tensor in (x, *others)), strict=True):
        yield from _pieces(*pieces)


def _as_complex(x: Tensor) -> Tensor:
    if x.stride(-1) != 1 or any(n % 2 for n in (x.storage_offset(), *x.stride()[:-1])):
        x = x.clone(memory_format=torch.contiguous_format)
    return torch.view_as_complex(x.unflatten(-1, (-1, 2)))


def _waves(angles: Angles, length: int, channels: Channels, out: Tensor | None = None) -> Tensor:
    """`reference.sinusoid`, with its turns from the cache."""
    dtype = working_dtype(channels.dtype)
    if not is_fractional(angles):
        return reference.sines(angles, length, _turns_by_channel(angles, channels), dtype, out)
    found = reference.sinusoid(angles, length, channels.width, channels.layout, dtype)
    return found if out is None else out.copy_(found)


def _turns_by_channel(angles: Angles, channels: Channels) -> Tensor:
    turns = angles.turns

    def make() -> Tensor:
        return reference.turns_by_channel(turns, channels.width, channels.layout)

    if angles.formula is None:
        return make()
    size = 8 * len(turns) * (turns.shape[2] + 1) * channels.width
    found = table_cache.get((angles.formula, channels.layout, channels.width), turns, size, make)
    return make() if found is None else found


def _blocks(x: Tensor, axis: int, elements: int) -> Iterator[tuple[int, int]]:
    """Runs along an axis, each of about so many elements on the CPU."""
    length = x.shape[axis]
    return _runs(length, elements * length // x.numel() if x.is_cpu else length)


def _runs(length: int, step: int) -> Iterator[tuple[int, int]]:
    step = max(step, 1)
    return ((first, min(step, length - first)) for first in range(0, length, step))

"""The reference backend where nothing is tracing: plain PyTorch on kept tables.

On the CPU, large inputs go a block at a time, so that the temporaries stay small and in cache.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from posenc._ops import reference, waves
from posenc._ops.angles import Angles, Source, Tables, working_dtype
from posenc._ops.waves import Channels

BLOCK_ELEMENTS = 2**20  # of angles
CACHED_ELEMENTS = 2**19  # of an input that is widened to float32
FEW_ELEMENTS = 2**18  # up to here the time goes on launching operations, and not on memory
ROTATIONS = "rotate_half", "rotate_interleaved"


def sinusoid(x: Tensor | None, out: Tensor, angles: Angles, layout: str, seq_axis: int, input_scale: float) -> None:
    channels = Channels(layout, out.shape[-1], working_dtype(out.dtype))
    if x is None and out.dtype == channels.dtype:
        return waves.write(out, angles, channels)
    for first, count, block in _blocks(angles, out, seq_axis):
        assert isinstance(block, Angles)
        target = out if block is angles else out.narrow(seq_axis, first, count)
        if x is None:
            target.copy_(waves.computed(block, count, channels))
            continue
        given = x if block is angles else x.narrow(seq_axis, first, count)
        rows = reference.align(waves.rows(block, count, channels, out), out.ndim, seq_axis)
        torch.add(rows, given, alpha=input_scale, out=target)


def factors(source: Source, length: int, interleaved: bool, x: Tensor, seq_axis: int) -> Sequence[Tensor]:
    """Cosines and signed sines, each as wide as the rotated channels."""
    return _rows(source, length, ROTATIONS[interleaved], x, seq_axis).chunk(2, -1)


def rotated(
    xs: Sequence[Tensor], factors: Sequence[Tensor], interleaved: bool, is_watched: bool = False
) -> list[Tensor]:
    """In the fewest operations, which is what counts for a small input."""
    cos, sin = factors
    width, dtype = cos.shape[-1], xs[0].dtype
    is_whole, is_wide = width == xs[0].shape[-1], dtype == cos.dtype
    outs = []
    for x in xs:
        wide = x if is_wide else x.float()
        part = wide if is_whole else wide[..., :width]
        swapped = part.unflatten(-1, (-1, 2)).roll(1, -1).flatten(-2) if interleaved else part.roll(width // 2, -1)
        # Selective checkpointing may have saved any result that it watched, so then none is overwritten.
        out = torch.addcmul(part * cos, swapped, sin) if is_watched else (part * cos).addcmul_(swapped, sin)
        out = out if is_whole else torch.cat((out, wide[..., width:]), -1)
        outs.append(out if is_wide else out.type_as(x))
    return outs


def rotate(
    xs: Sequence[Tensor], outs: Sequence[Tensor], source: Source, interleaved: bool, seq_axis: int, inverse: bool
) -> None:
    """In the fewest passes over memory."""
    as_complex = interleaved and all(map(_is_complex_like, (*xs, *outs)))
    width = 2 * source[0].shape[-1]
    for first, count, block in _blocks(source, xs[0], seq_axis):
        if as_complex:
            turn = _as_complex(_rows(block, count, "complex", xs[0], seq_axis))
            by = [turn.conj() if inverse else turn]
        else:
            cos, sin = factors(block, count, interleaved, xs[0], seq_axis)
            sines = _members(sin, interleaved)
            by = [cos, *(sines[::-1] if inverse else sines)]
        for x, out in zip(xs, outs, strict=True):
            target = out if block is source else out.narrow(seq_axis, first, count)
            given = target if out is x else x if block is source else x.narrow(seq_axis, first, count)
            if width < x.shape[-1]:
                if out is not x:
                    target[..., width:] = given[..., width:]
                given, target = given[..., :width], target[..., :width]
            is_direct = out is not x and (x.dtype == working_dtype(x.dtype) or not (x.is_cpu or as_complex))
            for piece in [(given, target, by)] if is_direct else _widened(given, target, by):
                _turn(*piece, interleaved)


def _turn(x: Tensor, out: Tensor, by: Sequence[Tensor], interleaved: bool) -> None:
    if len(by) == 1:
        torch.mul(_as_complex(x), by[0], out=_as_complex(out))
        return
    cos, sin_u, sin_v = by
    straight = torch.mul(x, cos, out=out if out.dtype == cos.dtype else None)
    (u, v), (straight_u, straight_v) = _members(x, interleaved), _members(straight, interleaved)
    out_u, out_v = (straight_u, straight_v) if straight is out else _members(out, interleaved)
    torch.addcmul(straight_u, v, sin_u, out=out_u)
    torch.addcmul(straight_v, u, sin_v, out=out_v)


def _members(x: Tensor, interleaved: bool) -> Sequence[Tensor]:
    """The first and the second members of the pairs."""
    return x.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x.chunk(2, -1)


def _widened(x: Tensor, out: Tensor, tables: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor, Sequence[Tensor]]]:
    """Pieces of `x` copied to float32, each with room for its result and its part of the tables.

    The result is then rounded once into `out`, which may be `x`.
    """
    tensors = x, out, *(table.expand(*x.shape[:-1], -1) for table in tables)
    axis = max(range(x.ndim - 1), key=lambda n: (x.shape[n] > 1, x.stride(n)))  # the outermost in memory
    step = CACHED_ELEMENTS * x.shape[axis] // x.numel() if x.is_cpu else x.shape[axis]
    wide = result = x.new_empty(0)
    for piece, target, *parts in zip(*(tensor.split(max(step, 1), axis) for tensor in tensors), strict=True):
        if step == 0 and x.shape[axis] > 1:
            yield from _widened(piece, target, parts)
            continue
        if wide.shape != piece.shape:
            wide, result = (torch.empty_like(piece, dtype=working_dtype(x.dtype)) for _ in range(2))
        yield wide.copy_(piece), result, parts
        target.copy_(result)


def _rows(source: Source, length: int, layout: str, x: Tensor, seq_axis: int) -> Tensor:
    pairs = source[0].shape[-1]
    channels = Channels(layout, (2 if layout == "complex" else 4) * pairs, working_dtype(x.dtype))
    if isinstance(source, Tables):
        cos, sin = reference.cos_sin(source, length, channels.dtype)
        rows = waves.arranged({"cos": cos, "sin": sin, "-sin": -sin}, channels)
    else:
        rows = waves.rows(source, length, channels, x)
    return reference.align(rows, x.ndim, seq_axis)


def _is_complex_like(x: Tensor) -> bool:
    even = all(n % 2 == 0 for n in (x.shape[-1], x.storage_offset(), *x.stride()[:-1]))
    return even and (x.is_cpu or x.is_cuda)


def _as_complex(x: Tensor) -> Tensor:
    return torch.view_as_complex(x.unflatten(-1, (-1, 2)))


def _blocks(source: Source, x: Tensor, seq_axis: int) -> Iterator[tuple[int, int, Source]]:
    """Cut the positions up, so that angles that are not kept take little memory."""
    length = x.shape[seq_axis]
    per_token = source.cos if isinstance(source, Tables) else source.positions
    rows = 1 if per_token is None else len(per_token)
    step = max(1, BLOCK_ELEMENTS // (rows * x.shape[-1])) if x.is_cpu else length
    for first in range(0, length, step):
        count = min(step, length - first)
        yield first, count, source if count == length else source.part(first, count)

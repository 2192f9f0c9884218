"""The Triton kernel, as the `Kernels` of `native`.

Each program loads a tile of tokens and channels from four heads, and computes the tile's angles once for all four.
Loads are 128 bits wide where the address, the strides and the widths allow it. `WARPS`, `HEADS` and `MAX_PAIRS` size
the tile.
"""

import math
import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from posenc._ops.angles import Angles, Source
from posenc._ops.engines.triton_kernels import INTERPRETED, VERSION, encode

if not INTERPRETED and not torch.cuda.is_available():
    raise ImportError("torch sees no CUDA device, and TRITON_INTERPRET=1 is not set")

# Triton builds its launcher with a C compiler at the first call, and looks for these.
if not INTERPRETED and not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
    raise ImportError("Triton finds no C compiler; install GCC or Clang, or set CC")

DETAIL = f"Triton {VERSION}, {'interpreted (for tests only)' if INTERPRETED else 'on CUDA'}"

WARPS = 4
VECTOR_BYTES = 16  # the widest load of one thread
HEADS = 4  # in a tile: they share one set of angles, and give each thread eight loads in flight
MIN_PAIRS, MAX_PAIRS = 16, 64  # in a tile
#: The interpreter spends its time on programs rather than on elements, so it takes up to this many tokens in one.
INTERPRETER_TOKENS = 1024 if INTERPRETED else 0

_interpreter_lock = threading.Lock()  # it keeps the running program in globals


class _Operand(NamedTuple):
    """An input and its output, seen as (rows, heads, length, width)."""

    x: Tensor
    out: Tensor
    tokens: int  # rows × length
    heads: int
    strides: tuple[int, ...]  # of a row, a head and a token in x, then in out


def serves(x: Tensor) -> bool:
    return x.is_cuda or (x.is_cpu and bool(INTERPRETED))


def sinusoid(x: Tensor | None, out: Tensor, angles: Angles, layout: str, seq_axis: int, input_scale: float) -> None:
    for operand in _operands(out if x is None else x, out, seq_axis, angles):
        _launch("table" if x is None else "add", [operand], out.shape[seq_axis], angles, layout, 1.0, input_scale)


def rotate(
    xs: Sequence[Tensor], outs: Sequence[Tensor], source: Source, interleaved: bool, seq_axis: int, inverse: bool
) -> None:
    operands = [operand for x, out in zip(xs, outs, strict=True) for operand in _operands(x, out, seq_axis, source)]
    length, layout = xs[0].shape[seq_axis], "interleaved" if interleaved else "sin_cos"
    for first in range(0, len(operands), 2):
        _launch("rotate", operands[first : first + 2], length, source, layout, -1.0 if inverse else 1.0, 1.0)


def _operands(x: Tensor, out: Tensor, seq_axis: int, source: Source) -> Iterator[_Operand]:
    """One operand, unless there are several axes of heads and their strides do not let them merge."""
    if not x.data_ptr():
        raise ValueError("a tensor has no memory; its storage may have been freed")
    if x.ndim > 4:
        x, out = x.movedim(seq_axis, -2), out.movedim(seq_axis, -2)
        try:
            shape = x.shape[0], -1, *x.shape[-2:]
            parts = [(x.view(shape), out.view(shape))]
        except RuntimeError:
            parts = list(zip(x.unbind(1), out.unbind(1), strict=True))
        for part, part_out in parts:
            yield from _operands(part, part_out, part.ndim - 2, source)
        return

    # The stride of an axis of one element means nothing, and must not spoil the alignment.
    axes = [axis if axis[0] > 1 else (1, 0, 0) for axis in zip(x.shape[:-1], x.stride(), out.stride(), strict=False)]
    token = axes.pop(seq_axis)
    row, head, *_ = *axes, (1, 0, 0), (1, 0, 0)
    per_token = source.positions if isinstance(source, Angles) else source.cos
    if head[0] < min(HEADS, row[0]) and (per_token is None or per_token.shape[0] == 1):
        row, head = head, row  # the rows share their angles too, and fill a tile better
    yield _Operand(x, out, row[0] * token[0], head[0], (row[1], head[1], token[1], row[2], head[2], token[2]))


def _launch(
    operation: str,
    operands: Sequence[_Operand],
    length: int,
    source: Source,
    layout: str,
    sine_sign: float,
    input_scale: float,
) -> None:
    first, last = operands[0], operands[-1]
    pairs, width = source[0].shape[-1], first.out.shape[-1]
    aligned = not (first.x.data_ptr() | last.x.data_ptr()) % VECTOR_BYTES
    vector = VECTOR_BYTES // first.out.element_size() if aligned else 1
    unit = math.gcd(vector, pairs, width, *first.strides, *last.strides)

    # A thread takes one vector of pairs in each head. Nothing that the compiler sees depends on batch size or length.
    tile_heads = 1 if operation == "table" else HEADS
    tile_pairs = min(max(_power_of_two(pairs), MIN_PAIRS), MAX_PAIRS)
    tile_tokens = min(_power_of_two(first.tokens), INTERPRETER_TOKENS) or WARPS * 32 * max(unit, 2) // tile_pairs
    in_place = operation == "rotate" and first.x.data_ptr() == first.out.data_ptr()
    blocks = _covering(pairs, tile_pairs) + (0 if in_place else _covering(max(width - 2 * pairs, 0), 2 * tile_pairs))

    arguments: list[object] = []
    programs = []
    for x, out, tokens, heads, strides in first, last:
        groups = _covering(heads, tile_heads)
        arguments += x, out, tokens, heads, groups, *[stride // unit for stride in strides]
        programs.append(_covering(tokens, tile_tokens) * groups * blocks)
    arguments += programs[0], length, pairs // unit, width // unit, blocks

    if isinstance(source, Angles):
        turns, positions, offset, gain = source[:4]
        axes, steps = turns.shape[2], [0, 0, 0] if positions is None else _strides(positions)
        arguments += turns, positions, None, None, *steps, 2 * axes if turns.shape[0] > 1 else 0, offset
    else:
        cos, sin, gain, axes = source.cos.contiguous(), source.sin.contiguous(), 1.0, 0
        arguments += None, None, cos, sin, *[stride // unit for stride in _strides(cos)], 0, 0
    arguments += float(gain), gain * sine_sign, float(input_scale)
    arguments += axes, operation, layout, unit, tile_heads, tile_tokens, tile_pairs

    # Triton launches on the current stream of the current device.
    with _interpreter_lock if INTERPRETED else torch.cuda.device(first.out.get_device()):
        encode[(sum(programs[: len(operands)]),)](*arguments, num_warps=WARPS, enable_fp_fusion=True)


def _strides(values: Tensor) -> list[int]:
    """With zeros for the axes that broadcast."""
    if not values.data_ptr():
        raise ValueError("positions, cos or sin has no memory; its storage may have been freed")
    return [stride if size > 1 else 0 for size, stride in zip(values.shape, values.stride(), strict=True)]


def _covering(count: int, size: int) -> int:
    return -(-count // size)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()

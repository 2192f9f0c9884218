"""The C kernels, as the `Kernels` of `native`."""

from collections.abc import Sequence

# torch comes first, so that the kernels bind to its OpenMP runtime and share its threads.
import torch
from torch import Tensor

from posenc._ops.angles import Angles, Source, working_dtype
from posenc._ops.engines._kernels import openmp, run, simd

DETAIL = f"C kernels, {simd}, {'OpenMP' if openmp else 'one thread'}"

# csrc/job.h holds the same numbering.
_DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.float64: 3}
_LAYOUTS = {"interleaved": 0, "sin_cos": 1, "cos_sin": 2}

Operand = tuple[object, ...]


def serves(x: Tensor) -> bool:
    return x.is_cpu


def sinusoid(x: Tensor | None, out: Tensor, angles: Angles, layout: str, seq_axis: int, input_scale: float) -> None:
    _run(False, out.dtype, _LAYOUTS[layout], seq_axis, angles, 1.0, input_scale, _operand(x, out))


def rotate(
    xs: Sequence[Tensor], outs: Sequence[Tensor], source: Source, interleaved: bool, seq_axis: int, inverse: bool
) -> None:
    layout = _LAYOUTS["interleaved" if interleaved else "sin_cos"]
    _run(True, xs[0].dtype, layout, seq_axis, source, -1.0 if inverse else 1.0, 1.0, *map(_operand, xs, outs))


def scores(q: Tensor, k: Tensor, angles: Angles, interleaved: bool, inverse: bool) -> Tensor:
    """`q @ rotated(k).mT`, in one pass over `k`. `q` is contiguous, in the working dtype, and has the heads of `k`."""
    out = q.new_empty(*q.shape[:3], k.shape[2])
    shape, _, _, address, strides = _operand(k, k)
    operand = shape, out.data_ptr(), out.mT.stride(), address, strides
    layout, sine_sign = _LAYOUTS["interleaved" if interleaved else "sin_cos"], -1.0 if inverse else 1.0
    _run(True, k.dtype, layout, 2, angles, sine_sign, 1.0, operand, queries=(q.data_ptr(), q.shape[2]))
    return out


def _operand(x: Tensor | None, out: Tensor) -> Operand:
    if x is None:
        strides = out.stride()
        return out.shape, out.data_ptr(), strides, None, strides
    address = x.data_ptr()
    first = x.storage_offset()
    if first and address == first * x.itemsize:
        address = 0  # a view of storage that was freed, as FSDP does; the kernel refuses a null address
    return out.shape, out.data_ptr(), out.stride(), address, x.stride()


def _run(
    rotation: bool,
    dtype: torch.dtype,
    layout: int,
    seq_axis: int,
    source: Source,
    sine_sign: float,
    input_scale: float,
    *operands: Operand,
    queries: tuple[int, int] | None = None,
) -> None:
    # The local names keep any copy made here alive while the kernel reads it.
    angles: tuple[object, ...]
    if isinstance(source, Angles):
        turns, positions, offset, gain, _, _ = source
        if positions is None:
            angles = turns.data_ptr(), turns.shape, None, 1, False, offset
        else:
            fractional = positions.is_floating_point()
            positions = (positions.double() if fractional else positions).contiguous()
            angles = turns.data_ptr(), turns.shape, positions.data_ptr(), positions.shape[0], fractional, offset
    else:
        wide, gain = working_dtype(dtype), 1.0
        cos, sin = source.cos.to(wide).contiguous(), source.sin.to(wide).contiguous()
        angles = cos.data_ptr(), sin.data_ptr(), cos.shape
    threads = torch.get_num_threads()
    code, sine_gain = _DTYPES[dtype], gain * sine_sign
    run(rotation, code, layout, seq_axis, threads, gain, sine_gain, input_scale, angles, queries, *operands)

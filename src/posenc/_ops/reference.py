"""The sinusoid and the rotation as plain expressions: what the kernels must equal, and what tracers see."""

import torch
from torch import Tensor

from posenc._ops.angles import Angles, Source, Tables, radians, working_dtype
from posenc._ops.torch_compat import autocasting


def cos_sin(source: Source, length: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if isinstance(source, Tables):
        return source.cos.to(dtype), source.sin.to(dtype)
    angle = radians(source, length, dtype)
    cos, sin = angle.cos(), angle.sin()
    return (cos, sin) if source.gain == 1 else (cos * source.gain, sin * source.gain)


def align(values: Tensor, ndim: int, seq_axis: int) -> Tensor:
    """View (rows or 1, seq, channels) to broadcast against a tensor whose rows are its first axis other than seq."""
    if values.ndim == 2:  # all rows alike
        return values if seq_axis == ndim - 2 else values[(slice(None),) + (None,) * (ndim - 2 - seq_axis)]
    if ndim == 2:
        return values[0]
    if seq_axis == 0:
        return values.transpose(0, 1)[(slice(None), slice(None)) + (None,) * (ndim - 3)]
    return values[(slice(None),) + (None,) * (seq_axis - 1) + (slice(None),) + (None,) * (ndim - 2 - seq_axis)]


def split_pairs(x: Tensor, pairs: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Views of the first and second members of the pairs of channels."""
    if interleaved:
        return x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
    return x[..., :pairs], x[..., pairs : 2 * pairs]


def join_pairs(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    if not interleaved:
        return torch.cat((first, second), -1)
    # Not flatten, which autograd's batched gradients cannot do.
    return torch.stack((first, second), -1).reshape(*first.shape[:-1], 2 * first.shape[-1])


def sinusoid(angles: Angles, length: int, dim: int, layout: str, dtype: torch.dtype) -> Tensor:
    """(rows or 1, length, dim). An odd width drops the last channel, or ends on a zero where the pairs fall short."""
    cos, sin = cos_sin(angles, length, dtype)
    waves = join_pairs(cos, sin, False) if layout == "cos_sin" else join_pairs(sin, cos, layout == "interleaved")
    return waves if waves.shape[-1] == dim else torch.nn.functional.pad(waves, (0, dim - waves.shape[-1]))


def add(x: Tensor, encoding: Tensor, input_scale: float) -> Tensor:
    """`x * input_scale + encoding`, rounded once to the dtype of `x`."""
    if input_scale == 1:
        out = x + encoding
        return out if out.dtype == x.dtype else out.to(x.dtype)
    return torch.add(encoding, x.to(working_dtype(x.dtype)), alpha=input_scale).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, seq_axis: int) -> Tensor:
    pairs, wide = cos.shape[-1], x.to(cos.dtype)
    cos, sin = align(cos, x.ndim, seq_axis), align(sin, x.ndim, seq_axis)
    u, v = split_pairs(wide, pairs, interleaved)
    joined = cos.dtype if autocasting() else x.dtype  # rounding first saves Inductor a pass over memory
    out = join_pairs((u * cos - v * sin).to(joined), (u * sin + v * cos).to(joined), interleaved)
    if 2 * pairs < x.shape[-1]:
        out = torch.cat((out, x[..., 2 * pairs :].to(joined)), -1)
    return out.to(x.dtype)

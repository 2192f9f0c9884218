"""The two operations as functional expressions, for a call that something watches, traces or compiles."""

from collections.abc import Sequence

import torch
from torch import Tensor

from posenc._ops import compiled, reference, waves
from posenc._ops.angles import Angles, Source, working_dtype
from posenc._ops.engines import eager
from posenc._ops.torch_compat import exporting, tracing
from posenc._ops.waves import Channels


def rows(angles: Angles, length: int, channels: Channels, x: Tensor) -> Tensor:
    if _is_only_watched(x, angles):
        return waves.rows(angles, length, channels, x)
    if _is_compiled(angles):
        return compiled.rows(angles, length, channels, x.device)
    return reference.sinusoid(angles, length, channels.width, channels.layout, channels.dtype)


def rotate(xs: Sequence[Tensor], source: Source, interleaved: bool, seq_axis: int, inverse: bool) -> list[Tensor]:
    length, dtype = xs[0].shape[seq_axis], working_dtype(xs[0].dtype)
    if not inverse and _is_only_watched(xs[0], source) and xs[0].numel():
        return eager.rotated(
            xs, eager.factors(source, length, interleaved, xs[0], seq_axis), interleaved, is_watched=True
        )
    if isinstance(source, Angles) and _is_compiled(source):
        pairs = source.turns.shape[-1]
        found = compiled.rows(source, length, Channels("cos_sin", 2 * pairs, dtype), xs[0].device)
        cos, sin = found[..., :pairs], found[..., pairs:]
    else:
        cos, sin = reference.cos_sin(source, length, dtype)
    return [reference.rotate(x, cos, -sin if inverse else sin, interleaved, seq_axis) for x in xs]


def _is_only_watched(x: Tensor, source: Source) -> bool:
    """By a dispatch mode on real tensors, which may as well see what runs without it."""
    given = [tensor for tensor in (source[0], source[1]) if isinstance(tensor, Tensor)]
    return not tracing(x, *given) and not any(tensor.requires_grad for tensor in given)


def _is_compiled(angles: Angles) -> bool:
    is_fractional = angles.positions is not None and angles.positions.is_floating_point()
    return torch.compiler.is_dynamo_compiling() and not exporting() and not is_fractional

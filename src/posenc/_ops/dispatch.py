"""The two operations, run on the chosen backend and connected to autograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from posenc._ops import reference, traced, waves
from posenc._ops.angles import Angles, Source, Tables, working_dtype
from posenc._ops.backends import Engine, choose, is_named
from posenc._ops.engines import eager
from posenc._ops.torch_compat import tracer, without_autocast
from posenc._ops.waves import Channels


class Rotation(NamedTuple):
    interleaved: bool
    seq_axis: int
    inverse: bool
    skipped: int  # channels before the first that turns


def sinusoid(angles: Angles, shape: Sequence[int], length: int, layout: str, dtype: torch.dtype) -> Tensor:
    """The waves of `length` positions for each row of `angles`, as a new tensor of `shape`."""
    dim = shape[-1]
    if (engine := choose((angles.turns,), angles)) is None:
        return reference.sinusoid(angles, length, dim, layout, working_dtype(dtype)).to(dtype).reshape(shape)
    out = angles.turns.new_empty(shape, dtype=dtype)
    if out.numel():
        engine.sinusoid(None, out.view(-1, length, dim), angles, layout, 1, 1.0)
    return out


def add_sinusoid(x: Tensor, angles: Angles, layout: str, seq_axis: int, input_scale: float) -> Tensor:
    engine = choose((x,), angles)
    length, channels = x.shape[seq_axis], Channels(layout, x.shape[-1], working_dtype(x.dtype))
    if engine is None:
        rows = traced.rows(angles, length, channels, x)
        return reference.add(x, reference.align(rows, x.ndim, seq_axis), input_scale)
    # The kernel would round differently from the table with a scale, and is faster than a lookup of positions.
    is_bare = input_scale == 1 and angles.positions is None and not is_named()
    if x.dtype == channels.dtype and (engine is eager or is_bare):
        found = waves.kept_rows(angles, length, channels, x, waves.write if engine is eager else _write_with_kernel)
        if found is not None:
            return reference.add(x, reference.align(found, x.ndim, seq_axis), input_scale)
    if x.requires_grad and torch.is_grad_enabled():
        return _Add.apply(x, engine, angles, layout, seq_axis, input_scale)  # type: ignore[no-any-return, no-untyped-call]
    return _add(x, engine, angles, layout, seq_axis, input_scale)


def rotate(xs: Sequence[Tensor], source: Source, how: Rotation, inplace: bool) -> Sequence[Tensor]:
    engine = choose(xs, source)
    if not inplace:
        return _rotate(xs, engine, source, how)
    parts, how = _rotated_parts(xs, how), how._replace(skipped=0)
    if engine is None or any(x.stride(-1) != 1 or not x.numel() for x in xs):
        for part, out in zip(parts, _rotate(parts, engine, source, how), strict=True):
            part.copy_(out)
        return xs
    engine.rotate(parts, parts, source, how.interleaved, how.seq_axis, how.inverse)
    torch.autograd.graph.increment_version(xs)  # so that autograd notices if it had saved one of them
    return xs


def _write_with_kernel(out: Tensor, angles: Angles, channels: Channels) -> None:
    """So that the table holds the bits that the kernel would add."""
    engine = choose((out,), angles)
    assert engine is not None
    engine.sinusoid(None, out, angles, channels.layout, 1, 1.0)


def _with_output(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` and room for its result, both with adjacent channels, in the order that `x` has in memory."""
    out = torch.empty_like(x)
    if x.is_contiguous() or x.stride(-1) == out.stride(-1) == 1:
        return x, out
    return x.contiguous(), x.new_empty(x.shape)


def _add(x: Tensor, engine: Engine, angles: Angles, layout: str, seq_axis: int, input_scale: float) -> Tensor:
    x, out = _with_output(x)
    if out.numel():
        engine.sinusoid(x, out, angles, layout, seq_axis, input_scale)
    return out


def _rotate(xs: Sequence[Tensor], engine: Engine | None, source: Source, how: Rotation) -> Sequence[Tensor]:
    interleaved, seq_axis, inverse, skipped = how.interleaved, how.seq_axis, how.inverse, how.skipped
    if engine is None or not (xs[0].numel() and xs[-1].numel()):
        return _after_skipped(xs, traced.rotate(_rotated_parts(xs, how), source, interleaved, seq_axis, inverse), how)
    if (xs[0].requires_grad or xs[-1].requires_grad) and torch.is_grad_enabled():
        return _Rotate.apply(engine, source, how, *xs)  # type: ignore[no-any-return, no-untyped-call]
    if engine is eager and xs[0].numel() <= eager.FEW_ELEMENTS:
        cos, sin = eager.factors(source, xs[0].shape[seq_axis], interleaved, xs[0], seq_axis)
        factors = cos, -sin if inverse else sin
        return _after_skipped(xs, eager.rotated(_rotated_parts(xs, how), factors, interleaved), how)
    xs, outs = zip(*map(_with_output, xs), strict=True)
    engine.rotate(_rotated_parts(xs, how), _rotated_parts(outs, how), source, interleaved, seq_axis, inverse)
    if skipped:
        for x, out in zip(xs, outs, strict=True):
            out[..., :skipped] = x[..., :skipped]
    return outs


def _rotated_parts(xs: Sequence[Tensor], how: Rotation) -> Sequence[Tensor]:
    return [x[..., how.skipped :] for x in xs] if how.skipped else xs


def _after_skipped(xs: Sequence[Tensor], parts: Sequence[Tensor], how: Rotation) -> Sequence[Tensor]:
    if not how.skipped:
        return parts
    with without_autocast(xs[0]):
        return [torch.cat((x[..., : how.skipped], part), -1) for x, part in zip(xs, parts, strict=True)]


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> Tensor:
        ctx.input_scale = arguments[-1]
        return _add(x, *arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad if ctx.input_scale == 1 else grad * ctx.input_scale, None, None, None, None, None


class _Rotate(torch.autograd.Function):
    """The gradient of a rotation is the opposite rotation, so only the angles are kept."""

    @staticmethod
    def forward(ctx: Any, engine: Engine, source: Source, how: Rotation, *xs: Tensor) -> tuple[Tensor, ...]:
        outs = tuple(_rotate(xs, engine, source, how))
        if isinstance(source, Tables):
            # Saving makes autograd check that they are unchanged; it cannot save tensors made in inference mode.
            source = Tables(*(table.clone() if table.is_inference() else table.detach() for table in source))
            ctx.save_for_backward(*source)
        elif source.positions is not None:
            source = source._replace(positions=source.positions.clone())  # callers advance theirs in place
        ctx.call = engine, source, how._replace(inverse=not how.inverse)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(out for x, out in zip(xs, outs, strict=True) if not x.requires_grad))
        return outs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        engine, source, how = ctx.call
        if isinstance(source, Tables):
            source = Tables(*ctx.saved_tensors)
        present = [grad for grad in grads if grad is not None]
        turned = iter(_rotate(present, None if tracer(*present) else engine, source, how) if present else ())
        return None, None, None, *(None if grad is None else next(turned) for grad in grads)

"""Each operation chooses its engine once, and enters autograd only if a gradient is needed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from posenc._ops.angles import Angles, Source, Tables, working_dtype
from posenc._ops.backends import TRACED, choose
from posenc._ops.engines.base import Engine, Pairing
from posenc._ops.reference import Channels
from posenc._ops.torch_compat import tracer


def sinusoid(angles: Angles, shape: Sequence[int], length: int, layout: str, dtype: torch.dtype) -> Tensor:
    """The waves of `length` positions for each row of `angles`, as a new tensor of `shape`."""
    engine = TRACED if 0 in shape else choose(angles.turns, (angles.turns,), angles)
    return engine.sinusoid(angles, shape, length, Channels(layout, shape[-1], dtype))


def add_sinusoid(x: Tensor, angles: Angles, layout: str, seq_axis: int, input_scale: float) -> Tensor:
    engine = choose(x, (x,), angles)
    arguments = angles, Channels(layout, x.shape[-1], working_dtype(x.dtype)), seq_axis, input_scale
    if x.requires_grad and torch.is_grad_enabled() and not engine.is_differentiable:
        return _Add.apply(x, engine, *arguments)  # type: ignore[no-any-return, no-untyped-call]
    return engine.add(x, *arguments)


def rotate(xs: Sequence[Tensor], source: Source, pairing: Pairing, inplace: bool) -> Sequence[Tensor]:
    engine = choose(xs[0], xs, source)
    if inplace:
        parts = [x[..., pairing.skipped :] for x in xs] if pairing.skipped else xs
        engine.rotate_in_place(parts, source, Pairing(pairing.interleaved, pairing.seq_axis, pairing.inverse, 0))
        return xs
    return _rotate(xs, engine, source, pairing)


def scores(q: Tensor, k: Tensor, angles: Angles, pairing: Pairing) -> Tensor:
    """`q @ rotated(k).mT`."""
    needs_grad = (q.requires_grad or k.requires_grad) and torch.is_grad_enabled()
    engine = TRACED if needs_grad else choose(k, (q, k), angles)
    return engine.scores(q, k, angles, pairing)


def _rotate(xs: Sequence[Tensor], engine: Engine, source: Source, pairing: Pairing) -> Sequence[Tensor]:
    if (xs[0].requires_grad or xs[-1].requires_grad) and torch.is_grad_enabled() and not engine.is_differentiable:
        return _Rotate.apply(engine, source, pairing, *xs)  # type: ignore[no-any-return, no-untyped-call]
    return engine.rotate(xs, source, pairing)


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, engine: Engine, *arguments: Any) -> Tensor:
        ctx.input_scale = arguments[-1]
        return engine.add(x, *arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad if ctx.input_scale == 1 else grad * ctx.input_scale, None, None, None, None, None


class _Rotate(torch.autograd.Function):
    """The gradient of a rotation is the opposite rotation, so only the angles are kept."""

    @staticmethod
    def forward(ctx: Any, engine: Engine, source: Source, pairing: Pairing, *xs: Tensor) -> tuple[Tensor, ...]:
        outs = tuple(engine.rotate(xs, source, pairing))
        if isinstance(source, Tables):
            # Saving makes autograd check that they are unchanged; it cannot save tensors made in inference mode.
            source = Tables(*(table.clone() if table.is_inference() else table.detach() for table in source))
            ctx.save_for_backward(*source)
        elif source.positions is not None:
            source = source._replace(positions=source.positions.clone())  # callers advance theirs in place
        ctx.call = engine, source, pairing._replace(inverse=not pairing.inverse)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(out for x, out in zip(xs, outs, strict=True) if not x.requires_grad))
        return outs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        engine, source, pairing = ctx.call
        if isinstance(source, Tables):
            source = Tables(*ctx.saved_tensors)
        present = [grad for grad in grads if grad is not None]
        turned = iter(_rotate(present, TRACED if tracer(*present) else engine, source, pairing) if present else ())
        return None, None, None, *(None if grad is None else next(turned) for grad in grads)

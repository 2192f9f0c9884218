"""The engine around the C or the Triton kernels, which write into tensors that it allocates."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from posenc._ops import reference, table_cache
from posenc._ops.angles import Angles, Source
from posenc._ops.engines.base import Engine, Pairing
from posenc._ops.reference import Channels


class Kernels(Protocol):
    """`cpu` or `triton`. All tensors have adjacent channels, and an output may be its own input."""

    DETAIL: str

    def serves(self, x: Tensor) -> bool: ...

    def sinusoid(
        self, x: Tensor | None, out: Tensor, angles: Angles, layout: str, seq_axis: int, input_scale: float
    ) -> None: ...

    def rotate(
        self,
        xs: Sequence[Tensor],
        outs: Sequence[Tensor],
        source: Source,
        interleaved: bool,
        seq_axis: int,
        inverse: bool,
    ) -> None: ...


class Native(Engine):
    def __init__(self, kernels: Kernels, cache_name: str | None) -> None:
        self.kernels, self.cache_name = kernels, cache_name

    def sinusoid(self, angles: Angles, shape: Sequence[int], length: int, channels: Channels) -> Tensor:
        out = angles.turns.new_empty(shape, dtype=channels.dtype)
        self.kernels.sinusoid(None, out.view(-1, length, channels.width), angles, channels.layout, 1, 1.0)
        return out

    def add(self, x: Tensor, angles: Angles, channels: Channels, seq_axis: int, input_scale: float) -> Tensor:
        # With a scale the kernel rounds otherwise than a table would, and it is faster than a lookup of positions.
        if input_scale == 1 and angles.positions is None and x.dtype == channels.dtype:
            rows = table_cache.rows(self, angles, x.shape[seq_axis], channels, x)
            if rows is not None:
                return x + reference.align(rows, x.ndim, seq_axis)
        x, out = _with_output(x)
        self.kernels.sinusoid(x, out, angles, channels.layout, seq_axis, input_scale)
        return out

    def rotate(self, xs: Sequence[Tensor], source: Source, pairing: Pairing) -> Sequence[Tensor]:
        interleaved, seq_axis, inverse, skipped = pairing
        given, outs = [], []
        for x in xs:
            x, out = _with_output(x)
            given.append(x)
            outs.append(out)
        targets = outs
        if skipped:
            for x, out in zip(given, outs, strict=True):
                out[..., :skipped] = x[..., :skipped]
            given, targets = [x[..., skipped:] for x in given], [out[..., skipped:] for out in outs]
        self.kernels.rotate(given, targets, source, interleaved, seq_axis, inverse)
        return outs

    def scores(self, q: Tensor, k: Tensor, angles: Angles, pairing: Pairing) -> Tensor:
        kernel = getattr(self.kernels, "scores", None)  # only the C has one
        if kernel is None or pairing.skipped or k.stride(-1) != 1:
            return super().scores(q, k, angles, pairing)
        return kernel(q.contiguous(), k, angles, pairing.interleaved, pairing.inverse)  # type: ignore[no-any-return]

    def rotate_in_place(self, xs: Sequence[Tensor], source: Source, pairing: Pairing) -> None:
        if any(x.stride(-1) != 1 for x in xs):
            return super().rotate_in_place(xs, source, pairing)
        self.kernels.rotate(xs, xs, source, pairing.interleaved, pairing.seq_axis, pairing.inverse)
        torch.autograd.graph.increment_version(xs)  # so that autograd notices if it had saved one of them


def _with_output(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` and room for its result, both with adjacent channels, in the order that `x` has in memory."""
    out = torch.empty_like(x)
    if x.is_contiguous() or x.stride(-1) == out.stride(-1) == 1:
        return x, out
    return x.contiguous(), x.new_empty(x.shape)

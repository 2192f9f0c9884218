"""Attention with masks and a relative bias, a block of queries at a time so that memory is linear in length.

A bias depends on key index − query index alone. With a block's queries in reverse order, its bias matrix is therefore
a sliding window over the 2L − 1 values of that Toeplitz matrix, and SDPA on the CPU reads that view without copying it.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import scaled_dot_product_attention

from posenc._ops.angles import working_dtype
from posenc._ops.torch_compat import exporting, sdpa_is_fused, transformed

#: From distances (key position − query position) and a dtype to the bias, (heads, *distances.shape).
Bias = Callable[[Tensor, torch.dtype], Tensor]

VIEW_QUERIES = 256  # in a block whose bias is only a view
CPU_SCORES = 2**22  # in a block whose bias or mask is written out
ACCELERATOR_SCORES = 2**27
FEWEST_QUERIES = 16  # in any block; fewer would spend their time reading keys


class AttentionOptions(NamedTuple):
    causal: bool
    mask: Tensor | None  # (batch or 1, heads or 1, queries or 1, keys)
    documents: Tensor | None  # (batch or 1, keys)
    positions: Tensor | None  # (batch or 1, keys)
    bias: Bias | None
    weights: tuple[Tensor, ...]  # what the bias reads that may need a gradient
    scale: float | None
    dropout: float
    dense_bias: Tensor | None


class _Span(NamedTuple):
    """A block's queries, `first` up to `end`, among those of the whole call."""

    first: int
    end: int
    queries: int
    keys: int


def attend(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
    device = q.device.type
    if q.dtype != torch.float64 and not q.is_meta and torch.is_autocast_enabled(device):
        # Left on, autocast would round the bias and copy its view.
        dtype = torch.get_autocast_dtype(device)
        with torch.autocast(device, enabled=False):
            return attend(q.to(dtype), k.to(dtype), v.to(dtype), options)
    if q.dtype != k.dtype or q.dtype != v.dtype:
        raise TypeError(f"q, k and v must have one dtype, but got {q.dtype}, {k.dtype} and {v.dtype}")

    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    if batch == 0 or queries == 0 or keys == 0:
        return q[..., :1].expand(-1, -1, -1, v.shape[-1]) * 0
    if options.bias is None and options.mask is None and options.documents is None and options.dense_bias is None:
        if not options.causal or queries == 1:
            return _sdpa(q, k, v, None, options)
        if queries == keys:
            return _sdpa(q, k, v, None, options, is_causal=True)
    whole = _Span(0, queries, queries, keys)
    if transformed() or options.dense_bias is not None:  # a Python loop over blocks would tie the graph to one length
        return _block(q, k, v, None, whole, options)

    line = _line(q, keys, options)
    if queries <= FEWEST_QUERIES or (options.bias is None and not options.causal and options.documents is None):
        step = queries  # in the second case, the caller's mask goes to SDPA as it is
    elif _reads_view(q, k, v, line, options):
        step = VIEW_QUERIES if options.causal else queries
    else:
        scores = batch * (heads if options.bias else 1) * keys
        step = max(FEWEST_QUERIES, (CPU_SCORES if q.is_cpu else ACCELERATOR_SCORES) // scores)
    if step >= queries:
        return _block(q, k, v, line, whole, options)
    if torch.is_grad_enabled():
        options = _snapshot(options)
        if _has_unlisted_weights(options, working_dtype(q.dtype)):
            raise ValueError("the bias needs a gradient for a tensor that is not among its weights; list it there")
    sources = (line,) if line is not None else (options.positions, *options.weights)
    return _Blocks.apply(options, step, q, k, v, *sources)  # type: ignore[no-any-return, no-untyped-call]


class _Blocks(torch.autograd.Function):
    """Keeps only its inputs, and computes each block again for the backward pass.

    torch's checkpoint on each block would leave small results between the large temporaries. That fragments the heap
    until it is as big as the whole score matrix, so here every result is allocated before the loop.
    """

    @staticmethod
    def forward(
        ctx: Any, options: AttentionOptions, step: int, q: Tensor, k: Tensor, v: Tensor, *sources: Tensor | None
    ) -> Tensor:
        ctx.options, ctx.step, ctx.sources = options, step, sources
        ctx.random = None
        if options.dropout:
            from torch.utils.checkpoint import get_device_states  # here, because in torch 2.6 it loads sympy

            ctx.random = torch.get_rng_state(), *get_device_states(q)
        ctx.save_for_backward(q, k, v, options.mask)
        out = q.new_empty(*q.shape[:3], v.shape[3])
        # With dropout, both passes must make the same call, or SDPA may choose kernels that drop different scores.
        # This pass never differentiates that call, so it lets go of whatever the call would save.
        with torch.set_grad_enabled(bool(options.dropout)), saved_tensors_hooks(lambda _: None, lambda x: x):
            for places, _, part in _each_block(q, k, v, sources[0], step, options):
                out[places[0]] = part.detach()
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, _ = ctx.saved_tensors
        inputs, device = (q, k, v, *ctx.sources), grad.device.type
        wanted = [n for n, needed in enumerate(ctx.needs_input_grad[2:]) if needed]
        totals = {n: torch.zeros_like(inputs[n], dtype=working_dtype(inputs[n].dtype)) for n in wanted}
        replay = torch.random.fork_rng(ctx.random and ctx.random[1], bool(ctx.random), device_type=device)
        with replay, torch.enable_grad(), torch.autocast(device, enabled=False):
            if ctx.random:
                from torch.utils.checkpoint import set_device_states

                torch.set_rng_state(ctx.random[0])
                set_device_states(*ctx.random[1:], device_type=device)
            for places, parts, out in _each_block(q, k, v, inputs[3], ctx.step, ctx.options):
                leaves = [(*parts, *ctx.sources)[n] for n in wanted]
                found = torch.autograd.grad(out, leaves, grad[places[0]], materialize_grads=True)
                for n, part in zip(wanted, found, strict=True):
                    totals[n][places[n] if n < 3 else ...].add_(part)
        return None, None, *(totals.get(n) for n in range(len(inputs)))


def _each_block(
    q: Tensor, k: Tensor, v: Tensor, source: Tensor | None, step: int, options: AttentionOptions
) -> Iterator[tuple[list[tuple[slice, ...]], list[Tensor], Tensor]]:
    """Where each block lies in q, k and v, those parts, and its result. Longest first, so the rest reuse its memory."""
    queries, keys = q.shape[2], k.shape[2]
    line = source if options.positions is None else None
    line = line if line is None or torch.is_grad_enabled() else line.detach()  # or SDPA would avoid its fused kernel
    for first in reversed(range(0, queries, step)):
        span = _Span(first, min(first + step, queries), queries, keys)
        seen = slice(keys - queries + span.end if options.causal else keys)
        places: list[tuple[slice, ...]] = [(slice(None), slice(None), s) for s in (slice(first, span.end), seen, seen)]
        parts = [x[place] for x, place in zip((q, k, v), places, strict=True)]
        yield places, parts, _block(parts[0], parts[1], parts[2], line, span, options)


def _line(q: Tensor, keys: int, options: AttentionOptions) -> Tensor | None:
    """The bias at each distance from 1 − keys to queries − 1, where distances are those of the indices."""
    if options.bias is None or options.positions is not None:
        return None
    queries = q.shape[2]
    line = options.bias(torch.arange(1 - keys, queries, device=q.device), working_dtype(q.dtype)).contiguous()
    if options.causal and queries > 1:
        line = torch.nn.functional.pad(line[:, :keys], (0, queries - 1), value=-math.inf)
    return line


def _reads_view(q: Tensor, k: Tensor, v: Tensor, line: Tensor | None, options: AttentionOptions) -> bool:
    """Whether SDPA's fused CPU kernel will take the bias as a view. Its fallback writes out every score."""
    if line is None or options.mask is not None or options.documents is not None or not q.is_cpu:
        return False
    return sdpa_is_fused(q, k, v, line[None, :, :1, None], options.dropout)


def _has_unlisted_weights(options: AttentionOptions, dtype: torch.dtype) -> bool:
    if options.bias is None or options.positions is None or any(weight.requires_grad for weight in options.weights):
        return False
    return options.bias(options.positions.detach()[:, :1], dtype).requires_grad


def _snapshot(options: AttentionOptions) -> AttentionOptions:
    """Copy what has one entry for each key, since callers reuse those buffers before the backward pass.

    A mask for each query is too big to copy. Autograd checks instead that it is unchanged.
    """
    mask, documents, positions = (
        x.clone() if x is not None and (x.ndim == 2 or x.shape[2] == 1 or x.is_inference()) else x
        for x in (options.mask, options.documents, options.positions)
    )
    return options._replace(mask=mask, documents=documents, positions=positions)


def _block(q: Tensor, k: Tensor, v: Tensor, line: Tensor | None, span: _Span, options: AttentionOptions) -> Tensor:
    """Attend for the queries of a span, to as many of the first keys as are given."""
    first, count, queries, keys = span.first, q.shape[2], span.queries, k.shape[2]
    own = slice(span.keys - queries + first, span.keys - queries + span.end)  # the keys of the same tokens

    allowed = None
    if options.mask is not None:
        allowed = (
            options.mask[..., :keys] if options.mask.shape[2] == 1 else options.mask[:, :, first : first + count, :keys]
        )
    if options.documents is not None:
        allowed = _both(allowed, options.documents[:, None, own, None] == options.documents[:, None, None, :keys])
    if options.causal and (line is None or allowed is not None):
        index = torch.arange(keys, device=q.device)
        allowed = _both(allowed, (index[own, None] >= index)[None, None])
    if options.dense_bias is not None:
        allowed = _both(allowed, options.dense_bias != -math.inf)
    blind = None
    if (options.mask is not None or options.dense_bias is not None) and allowed is not None:
        # Kernels disagree on a query with no allowed key, so let it see them all and then zero its output.
        blind = ~allowed.any(-1, keepdim=True)
        allowed = allowed | blind

    backwards = line is not None and count > 1
    if line is not None and queries == 1:
        bias = line[None, :, None]
    elif line is not None:
        start = queries - first - count
        bias = line[None, :, start : start + count + keys - 1].unfold(-1, keys, 1)
    elif options.bias is not None:
        at = torch.arange(keys, device=q.device)[None] if options.positions is None else options.positions
        bias = options.bias(at[:, None, :keys] - at[:, own, None], working_dtype(q.dtype)).transpose(0, 1)
    else:
        bias = None
    if options.dense_bias is not None:
        dense = torch.where(blind, 0, options.dense_bias.to(working_dtype(q.dtype)))  # type: ignore[arg-type]
        bias = dense if bias is None else bias + dense
    if bias is not None and allowed is not None:
        bias = torch.where(allowed.flip(2) if backwards else allowed, bias, -math.inf)
    if bias is not None and not q.is_cpu:
        # Accelerators want it dense and in the dtype of q. Shifted, the scores that matter are those least rounded.
        bias = (bias - bias.detach().amax(-1, keepdim=True)).to(q.dtype).contiguous()

    out = _sdpa(q.flip(2) if backwards else q, k, v, allowed if bias is None else bias, options)
    out = out.flip(2) if backwards else out
    return out if blind is None else out.masked_fill(blind, 0)


def _both(allowed: Tensor | None, also: Tensor) -> Tensor:
    return also if allowed is None else allowed & also


def _sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: AttentionOptions, is_causal: bool = False
) -> Tensor:
    group = q.shape[1] // k.shape[1]
    if not q.is_cpu and (mask is not None or q.dtype == torch.float32):
        # These calls go to CUDA's memory-efficient kernel. It has no grouped heads, and its backward pass can fault
        # when only the bias needs a gradient.
        if group != 1:
            k, v, group = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), 1
        if mask is not None and mask.requires_grad and not q.requires_grad and not transformed():
            q = q.detach().requires_grad_()
    grouped = True if group != 1 else False  # noqa: SIM210 - a symbolic comparison is not a bool
    out = scaled_dot_product_attention(
        q, k, v, mask, options.dropout, is_causal, scale=options.scale, enable_gqa=grouped
    )
    # Export records views that rely on SDPA's strides, which the ONNX converter then changes.
    return out.clone(memory_format=torch.contiguous_format) if exporting() else out

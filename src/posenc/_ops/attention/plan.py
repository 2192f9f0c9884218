"""Dividing a call into blocks, each of which fits a fixed amount of memory and reads only the keys that it needs."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from posenc._ops.attention import coalesce, masks, skip
from posenc._ops.attention.call import Block, Call
from posenc._ops.attention.kernels import flash

FEWEST_QUERIES = 16  # in any block; fewer would spend their time reading keys
CPU_QUERIES = 256
CPU_SCORES = 2**22  # that are written out at once
TILE_SCORES = 2**20  # in a backward pass by matmuls, which goes over them often enough to want them in cache
ACCELERATOR_QUERIES = 1024
ACCELERATOR_BYTES = 2**28
ACCELERATOR_SHAPES = 8  # cuDNN plans again for each new one


def is_small(call: Call) -> bool:
    """Whether it is one block, small enough for autograd to keep its bias and scores."""
    batch, heads, queries, keys = call.shape
    if queries <= FEWEST_QUERIES:
        return True
    if call.q.is_cpu:
        return queries <= CPU_QUERIES and batch * heads * queries * keys <= CPU_SCORES
    rows, _, step = _size(call, bias_needs_grad=True)
    return rows >= batch and step >= queries


@torch.no_grad()
def blocks(call: Call, wanted: Sequence[bool]) -> list[Block]:
    """Last queries first, since those see the most keys, and the rest can reuse their memory.

    Args:
        wanted: which of the call's tensors need gradients. With dropout the plan ignores it, so that checkpointing
            draws alike.
    """
    whole, bias_needs_grad = call.whole(), any(wanted[3:])
    splits_by_head = call.q.is_cpu and any(term.splits_by_head for term in call.terms)
    rows, heads, step = _size_by_head(call) if splits_by_head else _size(call, bias_needs_grad)
    found = [
        whole._replace(rows=some_rows, heads=some_heads, queries=queries)
        for queries in reversed(_runs(whole.queries, step))
        for some_rows in _runs(whole.rows, rows)
        for some_heads in _runs(whole.heads, heads)
    ]
    found = [block._replace(keys=masks.key_span(call, block)) for block in found]
    if not call.q.is_cpu:
        return _with_few_shapes(found, call.shape[3])
    if splits_by_head:
        return found
    by_head = skip.by_head(call, found) if skip.is_worthwhile(call, found) else [[block] for block in found]
    if call.is_toeplitz and flash.serves(call) and not bias_needs_grad:
        found = coalesce.along_queries(by_head)
    else:
        found = [block for heads in by_head for block in heads]
    return coalesce.along_heads(found, call.group, has_backward=any(wanted) and not call.dropout)


def tiles(block: Block) -> Iterator[Block]:
    _, heads, queries, keys = block.shape
    step = min(keys, CPU_QUERIES * max(1, TILE_SCORES // (heads * queries * CPU_QUERIES)))
    rows = max(1, TILE_SCORES // (heads * queries * step))
    for some_rows, some_keys in itertools.product(_runs(block.rows, rows), _runs(block.keys, step)):
        yield block._replace(rows=some_rows, keys=some_keys)


def _size(call: Call, bias_needs_grad: bool) -> tuple[int, int, int]:
    """How many rows, heads and queries. A block has all the heads."""
    batch, heads, queries, keys = call.shape
    if call.q.is_cpu:
        most, budget, writes_scores = CPU_QUERIES, CPU_SCORES, not flash.serves(call)
        if call.is_toeplitz and not writes_scores:
            return batch, heads, most
    else:
        bytes_per_score = call.q.element_size() if call.is_toeplitz and not call.needs_lse else 12
        most, budget = ACCELERATOR_QUERIES, ACCELERATOR_BYTES // bytes_per_score
        is_fused = not (call.dropout or call.needs_lse or call.q.is_mps or call.q.dtype == torch.float64)
        writes_scores = bias_needs_grad or not is_fused

    varies_by_row, varies_by_head = (True, True) if writes_scores else _axes_of_bias(call)
    written_heads = heads if varies_by_head else 1 if call.q.is_cpu else call.group
    if call.has_default_positions and call.mask.window is not None:
        keys = min(keys, most + 2 * call.mask.window)

    fitting = max(FEWEST_QUERIES, budget // (written_heads * keys))
    step = min(most, 1 << (fitting.bit_length() - 1))
    rows = max(1, budget // (written_heads * keys * min(step, queries))) if varies_by_row else batch
    return rows, heads, step


def _axes_of_bias(call: Call) -> tuple[bool, bool]:
    """Whether the mask or a term differs from row to row, and from head to head."""
    sizes = [term.rows_and_heads(call) for term in call.terms]
    sizes += [(len(x), x.shape[1] if x.ndim == 4 else 1) for x in (*call.mask.tensors(), *call.positions.tensors())]
    return any(rows > 1 for rows, _ in sizes), any(heads > 1 for _, heads in sizes)


def _size_by_head(call: Call) -> tuple[int, int, int]:
    """The same, where a block drops heads before it drops queries."""
    (_, heads, queries, keys), mask = call.shape, call.mask
    is_banded = mask.causal or mask.window is not None or mask.k_documents is not None
    most = CPU_QUERIES * (1 if is_banded else coalesce.JOINED)
    step = min(queries, most, max(FEWEST_QUERIES, CPU_SCORES // (call.group * keys)))
    groups = max(1, CPU_SCORES // (call.group * step * keys))
    return max(1, groups * call.group // heads), min(heads, groups * call.group), step


def _with_few_shapes(found: list[Block], keys: int) -> list[Block]:
    widest = max(block.shape[3] for block in found)
    unit = 8 * math.ceil(widest / ACCELERATOR_SHAPES / 8)  # kernels copy a bias whose rows are no multiple of 8

    def widened(block: Block) -> Block:
        length = min(keys, unit * math.ceil(block.shape[3] / unit))
        start = min(block.keys.start, keys - length)
        return block._replace(keys=slice(start, start + length))

    return [widened(block) for block in found]


def _runs(span: slice, step: int) -> list[slice]:
    return [slice(start, min(start + step, span.stop)) for start in range(span.start, span.stop, step)]

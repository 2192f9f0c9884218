"""Dividing a call into blocks, each of which fits a fixed amount of memory and reads only the keys that it needs."""

import itertools
import math
from collections.abc import Collection, Iterator

import torch

from posenc._ops.attention import capped, fused, masks, merging, skipping
from posenc._ops.attention.call import Block, Call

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
    rows, step = _block_size(call, bias_needs_grad=True)
    return rows >= batch and step >= queries


@torch.no_grad()
def blocks(call: Call, wanted: Collection[str]) -> list[Block]:
    """Last queries first, since those see the most keys, and the rest can reuse their memory.

    Args:
        wanted: the tensors that need gradients. With dropout the plan ignores it, so that checkpointing draws alike.
    """
    if capped.runs_in_pieces(call) and all(name in capped.INPUTS for name in wanted):
        return [call.whole()]  # each piece has a plan of its own
    whole, bias_needs_grad = call.whole(), any(name not in fused.INPUTS for name in wanted)
    rows, step = _block_size(call, bias_needs_grad)
    heads = call.shape[1]
    if call.lookups and call.q.is_cpu:
        rows, heads, step = _size_with_lookups(call)
    found = [
        whole._replace(rows=some_rows, heads=some_heads, queries=queries)
        for queries in reversed(_runs(whole.queries, step))
        for some_rows in _runs(whole.rows, rows)
        for some_heads in _runs(whole.heads, heads)
    ]
    found = [block._replace(keys=masks.key_span(call, block)) for block in found]
    if not call.q.is_cpu:
        return _with_few_shapes(found, call.shape[3])
    if call.lookups:
        return found
    by_head = skipping.by_head(call, found) if skipping.is_worthwhile(call, found) else [[block] for block in found]
    if call.is_toeplitz and fused.serves(call) and not bias_needs_grad:
        found = merging.along_queries(by_head)
    else:
        found = [block for heads in by_head for block in heads]
    return merging.along_heads(found, call.group, has_backward=bool(wanted) and not call.dropout)


def tiles(block: Block) -> Iterator[Block]:
    _, heads, queries, keys = block.shape
    step = min(keys, CPU_QUERIES * max(1, TILE_SCORES // (heads * queries * CPU_QUERIES)))
    rows = max(1, TILE_SCORES // (heads * queries * step))
    for some_rows, some_keys in itertools.product(_runs(block.rows, rows), _runs(block.keys, step)):
        yield block._replace(rows=some_rows, keys=some_keys)


def _block_size(call: Call, bias_needs_grad: bool) -> tuple[int, int]:
    """How many rows and queries."""
    batch, heads, queries, keys = call.shape
    if call.q.is_cpu:
        most, budget, writes_scores = CPU_QUERIES, CPU_SCORES, not fused.serves(call)
        if call.is_toeplitz and not writes_scores:
            return batch, most
    else:
        most, budget = ACCELERATOR_QUERIES, ACCELERATOR_BYTES // (call.q.element_size() if call.is_toeplitz else 12)
        writes_scores = bias_needs_grad or bool(call.dropout) or call.q.is_mps or call.q.dtype == torch.float64

    writes_scores = writes_scores or call.cap is not None
    terms = [x for x in (call.mask, call.dense) if x is not None] + [lookup.vectors for lookup in call.lookups]
    per_token = [x for x in (call.q_positions, call.k_positions, call.q_documents, call.k_documents) if x is not None]
    is_shared = not writes_scores and all(len(x) == 1 for x in terms + per_token)
    has_head_biases = call.formula is not None or call.lookups or (call.table is not None and len(call.table) > 1)
    if not (writes_scores or has_head_biases or any(x.shape[1] > 1 for x in terms)):
        heads = 1 if call.q.is_cpu else call.group
    if call.is_counted and call.window is not None:
        keys = min(keys, most + 2 * call.window)

    fitting = max(FEWEST_QUERIES, budget // (heads * keys))
    step = min(most, 1 << (fitting.bit_length() - 1))
    return batch if is_shared else max(1, budget // (heads * keys * min(step, queries))), step


def _size_with_lookups(call: Call) -> tuple[int, int, int]:
    """How many rows, heads and queries. Each head has its own term, so a block gives up heads before queries."""
    _, heads, queries, keys = call.shape
    is_banded = call.causal or call.window is not None or call.k_documents is not None
    most = CPU_QUERIES * (1 if is_banded else merging.JOINED)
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

"""Dividing a call into blocks, each of which fits a fixed amount of memory and reads only the keys that it needs."""

import itertools
import math
from collections.abc import Collection, Iterator

import torch

from posenc._ops.attention import fused, masks, skipping
from posenc._ops.attention.call import Block, Call

FEWEST_QUERIES = 16  # in any block; fewer would spend their time reading keys
CPU_QUERIES = 256
CPU_SCORES = 2**22  # that are written out at once
TILE_SCORES = 2**20  # in a backward pass by matmuls, which goes over them often enough to want them in cache
ACCELERATOR_QUERIES = 1024
ACCELERATOR_BYTES = 2**28
ACCELERATOR_SHAPES = 8  # cuDNN plans again for each new one
BLOCK_OVERHEAD = 2**17  # what a further block costs on the CPU, as a number of scores
KERNEL_QUERIES = 64  # that the CPU's forward kernel gives to one thread; its backward kernel gives a whole head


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
    whole = call.whole()
    rows, step = _block_size(call, bias_needs_grad=any(name not in fused.INPUTS for name in wanted))
    found = [
        whole._replace(rows=some_rows, queries=queries)
        for queries in reversed(_runs(whole.queries, step))
        for some_rows in _runs(whole.rows, rows)
    ]
    found = [block._replace(keys=masks.key_span(call, block)) for block in found]
    if not call.q.is_cpu:
        return _with_few_shapes(found, call.shape[3])
    if not skipping.can_skip(call):
        return found
    bounds, has_backward = skipping.Bounds(call), bool(wanted) and not call.dropout
    return [run for block in found for run in _by_heads(block, bounds.key_spans(block), call.group, has_backward)]


def tiles(block: Block) -> Iterator[Block]:
    scores_of_key = _length(block.heads) * _length(block.queries)
    keys = min(_length(block.keys), max(CPU_QUERIES, TILE_SCORES // scores_of_key))
    rows = max(1, TILE_SCORES // (scores_of_key * keys))
    for some_rows, some_keys in itertools.product(_runs(block.rows, rows), _runs(block.keys, keys)):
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

    terms = [x for x in (call.mask, call.dense) if x is not None]
    per_token = [x for x in (call.q_positions, call.k_positions, call.q_documents, call.k_documents) if x is not None]
    is_shared = not writes_scores and all(len(x) == 1 for x in terms + per_token)
    has_head_biases = call.formula is not None or (call.table is not None and len(call.table) > 1)
    if not (writes_scores or has_head_biases or any(x.shape[1] > 1 for x in terms)):
        heads = 1 if call.q.is_cpu else call.group
    if call.is_counted and call.window is not None:
        keys = min(keys, most + 2 * call.window)

    fitting = max(FEWEST_QUERIES, budget // (heads * keys))
    step = min(most, 1 << (fitting.bit_length() - 1))
    return batch if is_shared else max(1, budget // (heads * keys * min(step, queries))), step


def _with_few_shapes(found: list[Block], keys: int) -> list[Block]:
    widest = max(_length(block.keys) for block in found)
    unit = 8 * math.ceil(widest / ACCELERATOR_SHAPES / 8)  # kernels copy a bias whose rows are no multiple of 8

    def widened(span: slice) -> slice:
        length = min(keys, unit * math.ceil(_length(span) / unit))
        start = min(span.start, keys - length)
        return slice(start, start + length)

    return [block._replace(keys=widened(block.keys)) for block in found]


def _by_heads(block: Block, spans: list[slice], group: int, has_backward: bool) -> list[Block]:
    """Each head with its own keys, except that neighbours stay together where that is quicker."""
    threads = torch.get_num_threads()

    def cost(run: Block) -> float:
        heads, queries = _length(run.rows) * _length(run.heads), _length(run.queries)
        tasks = heads // group if has_backward else heads * math.ceil(queries / KERNEL_QUERIES)
        idle = math.ceil(tasks / threads) * threads / tasks
        return BLOCK_OVERHEAD + heads * queries * _length(run.keys) * idle

    runs: list[Block] = []
    for index, keys in enumerate(spans):
        run = block._replace(heads=slice(index * group, (index + 1) * group), keys=keys)
        if runs:
            last = runs[-1]
            all_keys = slice(min(last.keys.start, keys.start), max(last.keys.stop, keys.stop))
            both = block._replace(heads=slice(last.heads.start, run.heads.stop), keys=all_keys)
            if cost(both) <= cost(last) + cost(run):
                runs[-1] = both
                continue
        runs.append(run)
    return runs


def _runs(span: slice, step: int) -> list[slice]:
    return [slice(start, min(start + step, span.stop)) for start in range(span.start, span.stop, step)]


def _length(span: slice) -> int:
    return span.stop - span.start  # type: ignore[no-any-return]

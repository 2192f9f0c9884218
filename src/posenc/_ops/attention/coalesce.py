"""Joining neighbouring blocks where the CPU's kernel would take less time over one than over several."""

import math
from collections.abc import Sequence

import torch

from posenc._ops.attention.call import Block

BLOCK_OVERHEAD = 2**17  # what a further block costs, as a number of scores
JOINED = 4  # blocks of queries
LONG_BLOCK = 768  # from so many queries on, the kernel takes 256 at a time in place of 64
SHORT_BLOCK_COST = 1.2  # of a score, measured against one in a long block


def along_queries(by_head: Sequence[Sequence[Block]]) -> list[Block]:
    """A long block is quicker for each score, but holds more scores that the mask hides or that could be skipped."""
    found: list[Block] = []
    for start in range(0, len(by_head), JOINED):
        for parts in zip(*by_head[start : start + JOINED], strict=True):
            joined = _union(parts)
            found += [joined] if _work(joined) <= sum(map(_work, parts)) else parts
    return found


def along_heads(blocks: Sequence[Block], group: int, has_backward: bool) -> list[Block]:
    """A head alone reads the fewest keys, but may leave threads idle. The backward kernel gives each a head of keys."""
    threads = torch.get_num_threads()

    def cost(block: Block) -> float:
        rows, heads, queries, _ = block.shape
        tasks = rows * heads * math.ceil(queries / (256 if queries >= LONG_BLOCK else 64))
        tasks = rows * heads // group if has_backward else tasks
        return BLOCK_OVERHEAD + _work(block) * math.ceil(tasks / threads) * threads / tasks

    found: list[Block] = []
    for block in sorted(blocks, key=lambda block: (-block.queries.stop, block.queries.start, block.rows.start)):
        if found and _is_next_head(found[-1], block):
            both = _union((found[-1], block))
            if cost(both) <= cost(found[-1]) + cost(block):
                found[-1] = both
                continue
        found.append(block)
    return found


def _is_next_head(last: Block, block: Block) -> bool:
    return last.rows == block.rows and last.queries == block.queries and last.heads.stop == block.heads.start


def _union(blocks: Sequence[Block]) -> Block:
    axes = zip(*blocks, strict=True)
    return Block(*(slice(min(span.start for span in spans), max(span.stop for span in spans)) for spans in axes))


def _work(block: Block) -> float:
    return math.prod(block.shape) * (1 if block.shape[2] >= LONG_BLOCK else SHORT_BLOCK_COST)

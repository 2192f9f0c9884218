"""A whole call as one compiled FlexAttention, which writes out neither its scores nor its bias.

Whatever differs between calls reaches the kernel as a tensor, so that no length, window or scale compiles it again.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from posenc._ops.attention.call import Call, Pointwise, Result
from posenc._ops.torch_compat import compiled_for_any_size

TILE = 128  # queries or keys; the kernel skips a tile that is all hidden, and masks none that is all seen
LOWEST, HIGHEST = torch.iinfo(torch.int64).min, torch.iinfo(torch.int64).max


class Rule(NamedTuple):
    """Query `i` may see key `j` if `lowest[i] <= keys[j] <= highest[i]`. Each is `(batch, tokens)`."""

    keys: Tensor
    lowest: Tensor
    highest: Tensor


class Arguments(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    scale: Tensor  # (1,)
    q_positions: Tensor
    k_positions: Tensor
    terms: tuple[Pointwise, ...]
    rules: tuple[Rule, ...]
    needs_lse: bool


def arguments_of(call: Call) -> Arguments | None:
    """None where a term or the mask has no form that the kernel can compute from a few numbers for each token."""
    allowed, places = call.mask.allowed, call.positions.tensors()
    if any(x.is_floating_point() for x in places) or (allowed is not None and allowed.shape[1:3] != (1, 1)):
        return None
    terms = []
    for term in call.terms:
        if (pointwise := term.pointwise(call)) is None:
            return None
        terms.append(pointwise)
    batch, _, queries, keys = call.shape
    q_positions, k_positions = (x.int() if call.has_default_positions else x for x in call.position_tensors())
    return Arguments(
        call.q.contiguous(),
        call.k.contiguous(),
        call.v.contiguous(),
        call.q.new_full((1,), call.factor, dtype=call.dtype),
        _filled(q_positions, batch, queries),
        _filled(k_positions, batch, keys),
        tuple(terms),
        _rules(call),
        call.needs_lse,
    )


def attend(arguments: Arguments) -> Result | None:
    """None while the compiler is turned off, since FlexAttention would then write out every score."""
    return _compiled()(arguments)


@functools.cache
def _compiled() -> Callable[[Arguments], Result | None]:
    import torch.nn.attention.flex_attention  # before the compiler meets it

    return compiled_for_any_size(lambda arguments: _attend(arguments) if torch.compiler.is_compiling() else None)


def _attend(arguments: Arguments) -> Result:
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention  # here, because it loads the compiler

    q, k, v, scale, q_positions, k_positions, terms, rules, needs_lse = arguments
    # The compiler then knows that these have the sizes of q and k, and passes no others to the kernel.
    batch, queries, keys = q.shape[0], q.shape[2], k.shape[2]
    for x in (q_positions, *[rule.lowest for rule in rules], *[rule.highest for rule in rules]):
        assert x.shape == (batch, queries)
    for x in (k_positions, *[rule.keys for rule in rules]):
        assert x.shape == (batch, keys)

    def score_mod(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        score, distance = score * scale[0], k_positions[row, key] - q_positions[row, query]
        for term in terms:
            score = score + term.at(head, distance)
        return score

    tiles = _block_mask(rules, queries, keys) if rules else None
    options: Any = {"scale": 1.0, "enable_gqa": True, "return_aux": AuxRequest(lse=needs_lse)}
    out, more = flex_attention(q, k, v, score_mod, tiles, **options)
    return Result(out, more.lse)


def _rules(call: Call) -> tuple[Rule, ...]:
    mask, (batch, _, queries, keys) = call.mask, call.shape
    q_positions, k_positions = call.position_tensors()
    lowest, highest = torch.full_like(q_positions, LOWEST), torch.full_like(q_positions, HIGHEST)
    found = []
    if mask.causal and not (mask.by_position or call.has_default_positions):
        q_indices, k_indices = call.indices()
        found.append((k_indices, lowest, q_indices))
    elif mask.causal:
        highest = q_positions
    if mask.window is not None:
        reach = min(mask.window, HIGHEST // 2) - 1  # so that no sum with a position wraps
        lowest, highest = q_positions - reach, highest.minimum(q_positions + reach)
    if mask.beyond is not None and mask.beyond < 0:
        highest = highest.minimum(q_positions + mask.beyond)
    elif mask.beyond is not None:
        lowest = lowest.maximum(q_positions + mask.beyond)
    if mask.window is not None or mask.beyond is not None or (mask.causal and not found):
        found.append((k_positions, lowest, highest))
    if mask.k_documents is not None and mask.q_documents is not None:
        found.append((mask.k_documents.long(), mask.q_documents.long(), mask.q_documents.long()))
    if mask.allowed is not None:
        ones = torch.ones_like(q_positions)
        found.append((mask.allowed[:, 0, 0].long(), ones, ones))
    return tuple(
        Rule(_filled(values, batch, keys), _filled(low, batch, queries), _filled(high, batch, queries))
        for values, low, high in found
    )


def _filled(x: Tensor, batch: int, tokens: int) -> Tensor:
    """A copy, since the compiler makes another graph where two inputs are one tensor or an axis has length 1."""
    return x.expand(batch, tokens).clone(memory_format=torch.contiguous_format)


def _block_mask(rules: tuple[Rule, ...], queries: int, keys: int) -> Any:
    """From the extremes in each tile. `create_block_mask` would test every pair of a query and a key."""
    from torch.nn.attention.flex_attention import BlockMask

    def mask_mod(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        passed = [(x[row, key] >= low[row, query]) & (x[row, key] <= high[row, query]) for x, low, high in rules]
        return functools.reduce(operator.and_, passed)

    q_tiles, k_tiles = _tiles(queries, rules[0].keys), _tiles(keys, rules[0].keys)
    is_seen = (q_tiles[:, -1, None] < queries) & (k_tiles[:, -1] < keys)  # a tile that overhangs is always masked
    is_hidden = torch.zeros_like(is_seen)
    for rule in rules:
        values = rule.keys[:, k_tiles.clamp(max=keys - 1)]
        first, last = values.amin(2)[:, None], values.amax(2)[:, None]
        lowest, highest = (x[:, q_tiles.clamp(max=queries - 1)] for x in (rule.lowest, rule.highest))
        is_seen = is_seen & (first >= lowest.amax(2, keepdim=True)) & (last <= highest.amin(2, keepdim=True))
        is_hidden = is_hidden | (last < lowest.amin(2, keepdim=True)) | (first > highest.amax(2, keepdim=True))
    is_masked = ~is_seen & ~is_hidden
    lists = [x for tiles in (is_masked, is_seen, is_masked.mT, is_seen.mT) for x in _listed(tiles)]
    return BlockMask((queries, keys), *lists, BLOCK_SIZE=(TILE, TILE), mask_mod=mask_mod)  # type: ignore[arg-type, misc]


def _tiles(tokens: int, like: Tensor) -> Tensor:
    """`(tiles, TILE)`: the index of each token."""
    return torch.arange((tokens + TILE - 1) // TILE * TILE, device=like.device).view(-1, TILE)


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """How many are true in each line, and their indices first. All heads share them."""
    tiles = tiles[:, None].int()
    return tiles.sum(3).int().contiguous(), tiles.argsort(dim=3, descending=True, stable=True).int().contiguous()

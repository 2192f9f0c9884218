"""Terms that depend on content. Each multiplies its vectors by a table, and then gives each pair its own product."""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from posenc._ops.attention.call import Block, Call, Record, Term, sliced
from posenc._ops.torch_compat import in_dispatch_mode, transformed

RUN = 128  # tokens; a run meets as many more rows of a table as it is long, so long runs waste products

#: A run of a lookup's own tokens, and its term in pieces, each for a run of the tokens on the other axis.
Strip = tuple[slice, list[tuple[slice, Tensor]]]


@dataclass
class CheckedLookup(Record):
    """A `functional.Lookup` that fits its call, with the scale in its table."""

    vectors: Tensor  # (batch, heads, tokens, width)
    table: Tensor | None  # (1 or heads, distances, width); None where `vectors` holds the products with it
    first_distance: int
    of_keys: bool
    q_coordinates: Tensor | None = None  # (rows, queries); given if and only if k_coordinates is
    k_coordinates: Tensor | None = None

    @property
    def last_distance(self) -> int:
        return self.first_distance - 1 + (self.vectors.shape[3] if self.table is None else self.table.shape[1])

    def is_by_index(self, call: Call) -> bool:
        """Whether neighbouring keys read neighbouring rows of a table."""
        return call.has_default_positions and self.k_coordinates is None and self.table is not None

    def part(self, call: Call, block: Block) -> "CheckedLookup":
        first, last = self.first_distance, self.last_distance
        if self.is_by_index(call):
            lowest, highest = call.distance_range(block)
            first, last = _clamp(lowest, first, last), _clamp(highest, first, last)
        return CheckedLookup(
            self.vectors[block.rows, block.heads, block.keys if self.of_keys else block.queries],
            sliced(self.table, block.heads, slice(first - self.first_distance, last - self.first_distance + 1)),
            first,
            self.of_keys,
            sliced(self.q_coordinates, block.rows, block.queries),
            sliced(self.k_coordinates, block.rows, block.keys),
        )


@dataclass
class Lookups(Term):
    """All those of a call are one term, so that their sum is written only once."""

    lookups: tuple[CheckedLookup, ...]

    splits_by_head = True

    def part(self, call: Call, block: Block) -> "Lookups":
        return Lookups(tuple(lookup.part(call, block) for lookup in self.lookups))

    def values(self, call: Call) -> Tensor:
        if not all(lookup.is_by_index(call) for lookup in self.lookups) or transformed() or in_dispatch_mode():
            return _gathered(call, self.lookups)
        if torch.is_grad_enabled():
            return _sum(_joined(call, lookup) for lookup in self.lookups)
        total = call.q.new_empty(call.shape, dtype=call.dtype)
        for index, lookup in enumerate(sorted(self.lookups, key=lambda lookup: lookup.of_keys)):
            target, write = total.mT if lookup.of_keys else total, Tensor.add_ if index else Tensor.copy_
            for run, pieces in _strips(call, lookup):
                for others, piece in pieces:
                    write(target[:, :, run, others], piece)
        return total

    def prepared(self, call: Call) -> "Lookups":
        """Where any key may need any row, multiply the keys by the table once, and not in each block."""
        lookups = [
            x.replace(vectors=_products(x, call.dtype), table=None) if x.of_keys and not x.is_by_index(call) else x
            for x in self.lookups
        ]
        return Lookups(tuple(lookups))


def _joined(call: Call, lookup: CheckedLookup) -> Tensor:
    """For autograd, whose backward pass would copy the whole term for each piece that was written into it."""
    strips = [_cat([piece for _, piece in pieces], 3) for _, pieces in _strips(call, lookup)]
    return _cat(strips, 2).mT if lookup.of_keys else _cat(strips, 2)


def _strips(call: Call, lookup: CheckedLookup) -> Iterator[Strip]:
    """Token `t` of the lookup's own takes row `s − t + origin` for token `s` on the other axis."""
    assert lookup.table is not None
    _, _, queries, keys = call.shape
    last = lookup.table.shape[1] - 1
    table, origin, own, others = lookup.table, -call.positions.shift - lookup.first_distance, queries, keys
    if lookup.of_keys:
        table, origin, own, others = table.flip(1), last - origin, keys, queries

    # Outside these, a token takes one end of the table for all the others.
    first = _clamp(origin - last, 0, own)
    end = _clamp(origin + others, first, own)
    edges = sorted({0, *range(first, end, RUN), end, own})
    for run in itertools.starmap(slice, itertools.pairwise(edges)):
        start = _clamp(run.start - origin, 0, others)
        stop = _clamp(run.stop - origin + last, start, others)
        lowest, highest = start - (run.stop - 1) + origin, stop - 1 - run.start + origin
        used = slice(_clamp(lowest, 0, last), _clamp(highest, 0, last) + 1)
        products = _times(lookup.vectors[:, :, run], table[:, used], call.dtype)
        near = _with_ends(products, used.start - lowest, highest + 1 - used.stop) if start < stop else None
        pieces = [
            (slice(0, start), products[..., :1].expand(-1, -1, -1, start)),
            (slice(start, stop), products if near is None else _skewed(near, stop - start)),
            (slice(stop, others), products[..., -1:].expand(-1, -1, -1, others - stop)),
        ]
        yield run, [(span, piece) for span, piece in pieces if span.start < span.stop]


def _with_ends(products: Tensor, before: int, after: int) -> Tensor:
    """Repeat the first and last columns."""
    parts = products[..., :1].expand(-1, -1, -1, before), products, products[..., -1:].expand(-1, -1, -1, after)
    return _cat([part for part in parts if part.shape[3]], 3)


def _skewed(products: Tensor, width: int) -> Tensor:
    """A view in which the last row starts at column 0, and each row before it one column further right."""
    rows, columns = products.shape[2:]
    if rows == 1:
        return products
    return torch.unflatten(products.flatten(2)[..., rows - 1 : -1], 2, (rows, columns - 1))[..., :width]


def _gathered(call: Call, lookups: Sequence[CheckedLookup]) -> Tensor:
    places = [_places(call, lookup) for lookup in lookups]
    k_places = [keys[:, None] for _, keys in places]
    if call.is_readable and len(places) > 1 and not any(lookup.of_keys for lookup in lookups):
        k_places = _folded(k_places)

    terms: list[Tensor] = []
    for lookup, (q_places, _), keys in zip(lookups, places, k_places, strict=True):
        distances = keys.flatten(1)[:, None] - q_places[:, :, None]
        rows = (distances - lookup.first_distance).clamp(0, lookup.last_distance - lookup.first_distance)
        rows = rows[:, None].expand(*call.shape[:2], -1, -1)
        products = _products(lookup, call.dtype)
        picked = products.gather(3, rows.mT).mT if lookup.of_keys else products.gather(3, rows)
        terms.append(torch.unflatten(picked, 3, keys.shape[1:]))
    length = max(x.shape[2] for x in k_places)
    return _sum(terms).expand(-1, -1, -1, call.shape[3] // length, length).flatten(3)


def _places(call: Call, lookup: CheckedLookup) -> tuple[Tensor, Tensor]:
    if lookup.q_coordinates is None or lookup.k_coordinates is None:
        return call.position_tensors()
    return lookup.q_coordinates, lookup.k_coordinates


def _folded(places: list[Tensor]) -> list[Tensor]:
    """Keys that fill lines of a grid, as `(rows, lines, length)`, less any axis on which a coordinate is constant."""
    keys = places[0].shape[2]
    length = int((places[0][0, 0] == places[0][0, 0, 0]).sum())
    if keys % length:
        return places
    lines = [x.reshape(len(x), -1, length) for x in places]
    if not (lines[0] == lines[0][:, :, :1]).all():
        return places
    return [lines[0][:, :, :1], *(x[:, :1] if (x == x[:, :1]).all() else x for x in lines[1:])]


def _products(lookup: CheckedLookup, dtype: torch.dtype) -> Tensor:
    return lookup.vectors if lookup.table is None else _times(lookup.vectors, lookup.table, dtype)


def _times(vectors: Tensor, table: Tensor, dtype: torch.dtype) -> Tensor:
    vectors = vectors.to(dtype)
    return vectors.contiguous() @ table[0].T if len(table) == 1 else vectors @ table.mT


def _clamp(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)


def _cat(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _sum(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, terms)

"""The arguments of one attention call. A block of a call is itself a smaller call."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

from posenc._ops.angles import working_dtype
from posenc._ops.attention.formula import Formula
from posenc._ops.attention.lookup import Lookup
from posenc._ops.torch_compat import tracing

WEIGHT = "weight "  # what the name of a formula's weight starts with, among the tensors of a call
FAR = ("behind_q", "ahead_q", "far_k")
_TENSORS = ("q", "k", "v", "q_positions", "k_positions", "q_documents", "k_documents", "mask", "dense", "table", *FAR)
_ALL = slice(None)


class Block(NamedTuple):
    rows: slice
    heads: slice
    queries: slice
    keys: slice

    @property
    def shape(self) -> tuple[int, int, int, int]:
        rows, heads, queries, keys = self
        return rows.stop - rows.start, heads.stop - heads.start, queries.stop - queries.start, keys.stop - keys.start


@dataclass
class Call:
    """Any axis of a mask, a bias, positions or documents may have length 1, and is then shared.

    Without positions a call is *counted*: key `j` stands at `j`, and query `i` at `i + shift`.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    shift: int
    scale: float | None = None
    dropout: float = 0.0
    causal: bool = False
    window: int | None = None
    by_position: bool = False  # whether `causal` compares positions, or indices
    q_positions: Tensor | None = None  # (rows, queries); given if and only if k_positions is
    k_positions: Tensor | None = None  # (rows, keys)
    q_documents: Tensor | None = None  # likewise
    k_documents: Tensor | None = None
    mask: Tensor | None = None  # (rows, heads, queries, keys)
    dense: Tensor | None = None  # a float bias, with the same axes
    formula: Formula | None = None
    weights: Mapping[str, Tensor] | None = None  # for the formula to read in place of its own
    table: Tensor | None = None  # in place of the formula, its values at consecutive distances: (heads, distances)
    first_distance: int = 0  # that of the table's first column
    lookups: tuple[Lookup, ...] = ()
    cap: int | None = None  # from this distance on, a score is the product of `far_k` and one of the next two
    behind_q: Tensor | None = None
    ahead_q: Tensor | None = None
    far_k: Tensor | None = None
    beyond: int | None = None  # only the keys at this signed distance, or further on the same side, are seen

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """That of the scores."""
        batch, heads, queries, _ = self.q.shape
        return batch, heads, queries, self.k.shape[2]

    @property
    def group(self) -> int:
        """How many heads of queries share a head of keys."""
        return self.q.shape[1] // self.k.shape[1]

    @property
    def dtype(self) -> torch.dtype:
        """That of the scores."""
        return working_dtype(self.q.dtype)

    @property
    def factor(self) -> float:
        """What multiplies `q·k`."""
        return 1 / math.sqrt(self.q.shape[3]) if self.scale is None else self.scale

    @property
    def is_counted(self) -> bool:
        return self.k_positions is None

    @property
    def is_toeplitz(self) -> bool:
        """Whether masks and biases depend on `j − i` alone."""
        is_bare = self.mask is None and self.k_documents is None and self.dense is None
        return is_bare and self.k_positions is None and not self.lookups and self.cap is None

    @property
    def has_relative_bias(self) -> bool:
        return self.formula is not None or self.table is not None

    @property
    def is_readable(self) -> bool:
        """Whether values can be looked at, with no wait for a device and no tracer to mislead."""
        return self.q.is_cpu and not tracing(self.q, self.k, self.v)

    def replace(self, **changes: Any) -> "Call":
        """`dataclasses.replace` and a named tuple's properties are both beyond the compiler of torch 2.6."""
        return Call(*[changes[name] if name in changes else getattr(self, name) for name in _FIELDS])

    def mapped(self, function: Callable[[Tensor], Tensor], names: tuple[str, ...] = ("q", "k", "v", *FAR)) -> "Call":
        """With `function` applied to each of these tensors that it has."""
        return self.replace(**{name: function(x) for name in names if (x := getattr(self, name)) is not None})

    def positions(self) -> tuple[Tensor, Tensor]:
        """Those of the queries and of the keys."""
        if self.q_positions is None or self.k_positions is None:
            return self.indices()
        return self.q_positions, self.k_positions

    def indices(self) -> tuple[Tensor, Tensor]:
        _, _, queries, keys = self.shape
        device = self.q.device
        return torch.arange(queries, device=device)[None] + self.shift, torch.arange(keys, device=device)[None]

    def whole(self) -> Block:
        return Block(*(slice(0, size) for size in self.shape))

    def places(self, block: Block) -> dict[str, tuple[slice, ...]]:
        """Where a block lies in each tensor, except the formula's weights."""
        rows, heads, queries, keys = block
        key_heads = slice(heads.start // self.group, heads.stop // self.group)
        first = self._first_column(block)
        count = queries.stop - queries.start + keys.stop - keys.start - 1
        places = {
            "q": (rows, heads, queries),
            "k": (rows, key_heads, keys),
            "v": (rows, key_heads, keys),
            "behind_q": (rows, heads, queries),
            "ahead_q": (rows, heads, queries),
            "far_k": (rows, key_heads, keys),
            "q_positions": (rows, queries),
            "k_positions": (rows, keys),
            "q_documents": (rows, queries),
            "k_documents": (rows, keys),
            "mask": block,
            "dense": block,
            "table": (heads, slice(first, first + count) if self.is_counted else _ALL),
        }
        tensors = {name: getattr(self, name) for name in places}
        for index, lookup in enumerate(self.lookups):
            used = lookup.rows_between(*self.distance_range(block)) if self.is_counted else _ALL
            for field, place in lookup.places(rows, heads, queries, keys, used).items():
                name = _name(index, field)
                places[name], tensors[name] = place, getattr(lookup, field)
        return {
            name: tuple(_ALL if size == 1 else part for size, part in zip(x.shape, place, strict=False))
            for name, place in places.items()
            if (x := tensors[name]) is not None
        }

    def distance_range(self, block: Block) -> tuple[int, int]:
        """The lowest and the highest in a block of a counted call."""
        _, _, queries, keys = block
        return keys.start - (queries.stop - 1) - self.shift, keys.stop - 1 - queries.start - self.shift

    def part(self, block: Block) -> "Call":
        tensors, places = self.tensors(), self.places(block)
        parts: dict[str, Any] = {name: tensors[name][place] for name, place in places.items()}
        shift = self.shift + block.queries.start - block.keys.start
        lookups = []
        for index, lookup in enumerate(self.lookups):
            used = _ALL if lookup.table is None else places[_name(index, "table")][1]
            lookups.append(lookup.with_tensors(_of_lookup(index, parts), lookup.first_distance + (used.start or 0)))
        first_distance = self.first_distance + self._first_column(block)
        return self.replace(shift=shift, first_distance=first_distance, lookups=tuple(lookups), **parts)

    def tensors(self) -> dict[str, Tensor]:
        found = {name: getattr(self, name) for name in _TENSORS if getattr(self, name) is not None}
        found.update({WEIGHT + name: weight for name, weight in (self.weights or {}).items()})
        for index, lookup in enumerate(self.lookups):
            found.update({_name(index, field): x for field, x in lookup.tensors().items()})
        return found

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Call":
        """With these in place of all its own."""
        named = {name: tensors.get(name) for name in _TENSORS}
        weights = {name.removeprefix(WEIGHT): x for name, x in tensors.items() if name.startswith(WEIGHT)}
        lookups = [x.with_tensors(_of_lookup(index, tensors), x.first_distance) for index, x in enumerate(self.lookups)]
        return self.replace(weights=weights, lookups=tuple(lookups), **named)

    def _first_column(self, block: Block) -> int:
        """A counted call's table starts at the distance from its last query to its first key."""
        return self.q.shape[2] - block.queries.stop + block.keys.start if self.is_counted else 0


def _name(index: int, field: str) -> str:
    return f"lookup {index} {field}"


def _of_lookup(index: int, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    prefix = _name(index, "")
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


_FIELDS = tuple(field.name for field in fields(Call))

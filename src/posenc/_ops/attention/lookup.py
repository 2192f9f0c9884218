"""A term that depends on a token's own vector and on a distance, as it is held in a `Call`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

_TENSORS = ("vectors", "table", "q_coordinates", "k_coordinates")


@dataclass
class Lookup:
    """`functional.Lookup` once it is checked, and scaled."""

    vectors: Tensor  # (batch, heads, tokens, width)
    table: Tensor | None  # (1 or heads, distances, width); None where `vectors` holds the products with it
    first_distance: int
    of_keys: bool
    q_coordinates: Tensor | None = None  # (rows, queries); given if and only if k_coordinates is
    k_coordinates: Tensor | None = None

    @property
    def last_distance(self) -> int:
        return self.first_distance - 1 + (self.vectors.shape[3] if self.table is None else self.table.shape[1])

    def rows_between(self, lowest: int, highest: int) -> slice:
        """The rows of the table that these distances between positions read."""
        if self.k_coordinates is not None:
            return slice(None)
        first, last = (min(max(distance, self.first_distance), self.last_distance) for distance in (lowest, highest))
        return slice(first - self.first_distance, last - self.first_distance + 1)

    def places(
        self, rows: slice, heads: slice, queries: slice, keys: slice, used: slice
    ) -> dict[str, tuple[slice, ...]]:
        return {
            "vectors": (rows, heads, keys if self.of_keys else queries),
            "table": (heads, used),
            "q_coordinates": (rows, queries),
            "k_coordinates": (rows, keys),
        }

    def tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in _TENSORS if getattr(self, name) is not None}

    def with_tensors(self, tensors: Mapping[str, Tensor], first_distance: int) -> "Lookup":
        found: list[Any] = [tensors.get(name) for name in _TENSORS]
        return Lookup(found[0], found[1], first_distance, self.of_keys, found[2], found[3])

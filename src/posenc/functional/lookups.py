"""Terms of the attention scores that depend on content as well as on distance."""

from dataclasses import dataclass

import torch
from torch import Tensor

from posenc import checks
from posenc._ops.attention import masks
from posenc._ops.attention.call import Call
from posenc._ops.attention.terms.lookups import CheckedLookup, Lookups
from posenc._ops.torch_compat import capturing
from posenc.functional._arguments import one_for_each


@dataclass(frozen=True)
class Lookup:
    """Adds `vectors[i] · table[j − i − first_distance]` to the score of query `i` and key `j`, in linear memory.

    A distance past either end of the table takes the row at that end.

    Args:
        vectors: `(batch, heads, tokens, width)`; often the queries themselves.
        table: `(distances, width)`, or `(heads, distances, width)`.
        first_distance: that of the table's first row. A distance is the key's position minus the query's.
        of_keys: the vectors are the keys', so the term reads `vectors[j]`. They may then have fewer heads.
        scaled: multiply the term by attention's `scale`, as `q·k` is.
        q_coordinates: integers, `(queries,)` or `(batch, queries)`, to measure along one axis of a grid.
        k_coordinates: the same for the keys.

    Examples:
        >>> import posenc
        >>> q = torch.randn(1, 2, 5, 8)
        >>> posenc.Encoding().attend(q, q, q, lookups=[Lookup(q, torch.randn(7, 8), -3)]).shape
        torch.Size([1, 2, 5, 8])
    """

    vectors: Tensor
    table: Tensor
    first_distance: int
    of_keys: bool = False
    scaled: bool = True
    q_coordinates: Tensor | None = None
    k_coordinates: Tensor | None = None


def checked_lookups(lookups: list[Lookup], call: Call) -> Lookups:
    return Lookups(tuple([_checked(lookup, call) for lookup in lookups]))


def _checked(lookup: Lookup, call: Call) -> CheckedLookup:
    batch, heads, queries, keys = call.shape
    vectors, table = checks.floats("vectors", lookup.vectors), checks.floats("table", lookup.table)
    if lookup.of_keys and vectors.ndim == 4 and vectors.shape[1] == call.k.shape[1] and call.group != 1:
        vectors = vectors[:, :, None].expand(-1, -1, call.group, -1, -1).flatten(1, 2)
    wanted = batch, heads, keys if lookup.of_keys else queries
    if vectors.ndim != 4 or vectors.shape[:3] != wanted:
        raise ValueError(f"a lookup's vectors have shape {tuple(vectors.shape)}, but must start with {wanted}")
    table = table[None] if table.ndim == 2 else table
    is_for_heads = table.ndim == 3 and (table.shape[0] == 1 or table.shape[0] == heads)
    if not is_for_heads or table.shape[1] == 0 or table.shape[2] != vectors.shape[3]:
        raise ValueError(
            f"a lookup's table has shape {tuple(lookup.table.shape)}, but vectors of shape {tuple(vectors.shape)} "
            f"need (distances, {vectors.shape[3]}) or ({heads}, distances, {vectors.shape[3]})"
        )
    table = table.to(call.dtype) * call.factor if lookup.scaled else table.to(call.dtype)
    first_distance = checks.integer("first_distance", lookup.first_distance)
    if lookup.q_coordinates is None and lookup.k_coordinates is None:
        for positions in call.positions.tensors():
            checks.integers("positions", positions)
        return CheckedLookup(vectors, table, first_distance, lookup.of_keys)
    q_coordinates = one_for_each("q_coordinates", checks.integers("q_coordinates", lookup.q_coordinates), call.q)
    k_coordinates = one_for_each("k_coordinates", checks.integers("k_coordinates", lookup.k_coordinates), call.k)
    return CheckedLookup(vectors, table, first_distance, lookup.of_keys, q_coordinates, k_coordinates)


def pair_positions(q: Tensor, k: Tensor, positions: Tensor | None, q_positions: Tensor | None) -> tuple[Tensor, Tensor]:
    """Where `attend` takes the queries and the keys to stand, each `(1 or batch, tokens)`."""
    queries, keys = q.shape[2], checks.floats("k", k).shape[2]
    positions = torch.arange(keys, device=k.device) if positions is None else checks.positions(positions)
    positions = one_for_each("positions (one for each key)", positions, k)
    if q_positions is not None:
        return one_for_each(
            "q_positions (one for each query)", checks.positions(q_positions, "q_positions"), q
        ), positions
    if queries > keys:
        raise ValueError(f"there are {queries} queries but only {keys} keys; pass q_positions to say where they stand")
    return positions[:, keys - queries :], positions


def distance_range(q_positions: Tensor, k_positions: Tensor) -> tuple[int, int] | None:
    """The lowest and highest distance, or None if positions are fractional or in a graph. It waits for the device."""
    if any(x.is_floating_point() or capturing(x) or x.numel() == 0 for x in (q_positions, k_positions)):
        return None
    return masks.distance_range(q_positions, k_positions)

"""Tables with a row for each offset on a grid, as in Swin and BEiT."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from posenc import checks
from posenc._ops import table_cache
from posenc._ops.angles import working_dtype
from posenc._ops.torch_compat import all_true, tracing
from posenc.functional._arguments import check_coordinates
from posenc.functional.grids import grid_shape, resize_grid
from posenc.positions import grid

BiasResampling = Literal["bicubic", "bilinear", "geometric"]
PREFIX_ROWS = 3  # for a prefix token as the query, as the key, and as both


def grid_bias_rows(shape: Sequence[int], prefix_tokens: int = 0) -> int:
    """How many rows a table has for a grid of this shape."""
    return math.prod([2 * size - 1 for size in grid_shape(shape)]) + (PREFIX_ROWS if prefix_tokens else 0)


def grid_coordinates(
    shape: Sequence[int],
    queries: int,
    keys: int,
    positions: Tensor | None,
    q_positions: Tensor | None,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """Those of the queries and of the keys, each `(1 or batch, tokens, axes)`. They may span at most `shape`.

    By default the keys are the whole grid in row-major order, and the queries are the last of the keys.
    """
    if positions is None and keys != math.prod(shape):
        raise ValueError(
            f"a grid of shape {tuple(shape)} has {math.prod(shape)} patches, but there are keys for {keys}; "
            "use .resized for another shape, or pass the coordinates of a subset"
        )
    if q_positions is None and queries > keys:
        raise ValueError(f"there are {queries} queries but only {keys} keys; pass their coordinates as q_positions")
    at_keys = grid(*shape, device=device)[None] if positions is None else _checked("positions", positions, keys, shape)
    at_keys = at_keys.to(device)
    at_queries = at_keys[:, keys - queries :]
    if q_positions is not None:
        at_queries = _checked("q_positions", q_positions, queries, shape).to(device)
    if 1 not in (len(at_queries), len(at_keys)) and len(at_queries) != len(at_keys):
        raise ValueError(
            f"q_positions has {len(at_queries)} rows but positions has {len(at_keys)}; give the same batch"
        )
    if (positions is not None or q_positions is not None) and queries > 0 and keys > 0:
        widest = torch.maximum(at_queries.amax(1) - at_keys.amin(1), at_keys.amax(1) - at_queries.amin(1))
        fits = torch.stack([widest[:, axis] < size for axis, size in enumerate(shape)])
        if not all_true(fits, "two coordinates are too far apart for the table"):
            found = tuple((widest.amax(0) + 1).tolist())
            raise ValueError(f"the coordinates span {found}, but the table is for {tuple(shape)}; use .resized")
    return at_queries, at_keys


def pop_query_coordinates(options: dict[str, Any]) -> Tensor | None:
    """Take `q_positions` out of the options of a grid scheme's `attend`, unless a mask would need their order."""
    coordinates: Tensor | None = options.pop("q_positions", None)
    has_documents = options.get("documents") is not None and options.get("q_documents") is None
    if coordinates is not None and (options.get("causal") or options.get("window") is not None or has_documents):
        raise ValueError(
            "q_positions are coordinates here, so they do not say where a query stands among the keys; "
            "pass a mask in place of causal or window, and q_documents with documents"
        )
    return coordinates


def grid_bias(
    table: Tensor,
    shape: Sequence[int],
    coordinates: tuple[Tensor, Tensor] | None = None,
    *,
    prefix_tokens: tuple[int, int] = (0, 0),
) -> Tensor:
    """The dense bias, `(1 or batch, heads, queries, keys)`.

    Args:
        table: `(rows, heads)`, in Swin's order: row-major over the query's coordinates minus the key's.
        coordinates: from `grid_coordinates`; by default the queries and the keys are the whole grid.
        prefix_tokens: how many queries and how many keys come before those that have coordinates.
    """
    patches = [math.prod(shape)] * 2 if coordinates is None else [each.shape[1] for each in coordinates]
    batch = 1 if coordinates is None else max(len(each) for each in coordinates)
    checks.elements("a dense bias", batch, table.shape[1], patches[0] + prefix_tokens[0], patches[1] + prefix_tokens[1])

    def make() -> Tensor:
        given = coordinates or (grid(*shape, device=table.device)[None],) * 2
        return _rows(shape, given[0], given[1], *prefix_tokens)

    rows = None
    if coordinates is None and not tracing(table):
        key, size = ("grid bias", tuple(shape), prefix_tokens), 8 * (math.prod(shape) + max(prefix_tokens)) ** 2
        rows = table_cache.get(key, table, size, make)
    rows = make() if rows is None else rows
    count, queries, keys = rows.shape
    heads = table.shape[1]
    found = table.T.expand(count, -1, -1).gather(2, rows.view(count, 1, queries * keys).expand(-1, heads, -1))
    return found.view(count, heads, queries, keys)


def resize_grid_bias(table: Tensor, shape: Sequence[int], new_shape: Sequence[int], method: BiasResampling) -> Tensor:
    """Resample a table to the offsets of another grid, in at least float32. The rows of prefix tokens are kept.

    Examples:
        >>> resize_grid_bias(torch.zeros(169, 3), (7, 7), (12, 12), "geometric").shape
        torch.Size([529, 3])
    """
    old, new = ([2 * size - 1 for size in grid_shape(sizes, len(shape))] for sizes in (shape, new_shape))
    checks.elements("a table", *new, table.shape[1])
    offsets, prefix = table[: math.prod(old)], table[math.prod(old) :]
    if checks.choice("method", method, BiasResampling) != "geometric":
        offsets = resize_grid(offsets, old, new, mode="bicubic" if method == "bicubic" else "bilinear")
    elif old != new:
        cells = offsets.to(working_dtype(table.dtype)).unflatten(0, old)
        for axis, size in enumerate(new):
            cells = _geometric(cells.movedim(axis, -1), size).movedim(-1, axis)
        offsets = cells.flatten(0, -2).to(table.dtype)
    return torch.cat((offsets, prefix))


def _geometric(values: Tensor, size: int) -> Tensor:
    """BEiT's rule: the old offsets spread out, each gap a fixed ratio wider than the last, so near ones barely move."""
    reach = values.shape[-1] // 2
    if reach == 0:
        return values.expand(*values.shape[:-1], size)
    low, high = 1.01, 1.5
    while high - low > 1e-6:
        ratio = (low + high) / 2
        low, high = (low, ratio) if (ratio**reach - 1) / (ratio - 1) > size // 2 else (ratio, high)
    outward = [(ratio**n - 1) / (ratio - 1) for n in range(1, reach + 1)]
    known = values.new_tensor([*(-x for x in reversed(outward)), 0, *outward])
    wanted = torch.arange(-(size // 2), size // 2 + 1, device=values.device).to(values.dtype)
    above = torch.bucketize(wanted, known).clamp(1, 2 * reach)
    share = (wanted - known[above - 1]) / (known[above] - known[above - 1])
    return torch.lerp(values[..., above - 1], values[..., above], share.clamp(0, 1))


def _checked(name: str, coordinates: Tensor, count: int, shape: Sequence[int]) -> Tensor:
    check_coordinates(coordinates, len(shape))
    if coordinates.ndim > 3 or coordinates.shape[-2] != count:
        wanted = f"({count}, {len(shape)}) or (batch, {count}, {len(shape)})"
        raise ValueError(f"{name} has shape {tuple(coordinates.shape)}, but the {count} patches need {wanted}")
    coordinates = checks.integers(name, coordinates)
    return coordinates if coordinates.ndim == 3 else coordinates[None]


def _rows(shape: Sequence[int], q_coordinates: Tensor, k_coordinates: Tensor, q_prefix: int, k_prefix: int) -> Tensor:
    sizes = [2 * size - 1 for size in shape]
    offsets = math.prod(sizes)
    rows = (_flat(q_coordinates, sizes) + offsets // 2)[:, :, None] - _flat(k_coordinates, sizes)[:, None]
    if q_prefix or k_prefix:
        as_query, as_key, as_both = offsets, offsets + 1, offsets + 2
        rows = torch.nn.functional.pad(rows, (k_prefix, 0, q_prefix, 0), value=as_key)
        rows[:, :q_prefix, :k_prefix], rows[:, :q_prefix, k_prefix:] = as_both, as_query
    return rows.contiguous()


def _flat(coordinates: Tensor, sizes: Sequence[int]) -> Tensor:
    flat = coordinates[..., 0]
    for axis in range(1, len(sizes)):
        flat = flat * sizes[axis] + coordinates[..., axis]
    return flat

"""The table cache. A cached table holds the bits that would be computed, so caching never changes a result.

Tables are shared by key among all modules, and never edited. The dict of them is replaced whole, so threads need no
lock and a fork cannot catch one held. A race may lose a table, which is then made again.
"""

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from posenc import checks
from posenc._ops.angles import Angles
from posenc._ops.engines.base import Engine
from posenc._ops.reference import Channels
from posenc._ops.torch_compat import cuda_stream, unobserved, with_static_address

MOST_TABLES = 64
FEWEST_ROWS = 256  # of a table of waves; it doubles from there


@dataclass(slots=True)
class _Entry:
    table: Tensor
    is_used: bool = True


_limit = 2**28
_entries: dict[tuple[Hashable, Hashable], _Entry] = {}  # by key and place
_captured: dict[int, Tensor] = {}  # a CUDA graph reads these at every replay, so they are never freed
#: The tables that compiled graphs read. They are never evicted, since the graphs would then be compiled again.
in_graphs = ModuleType("tables")


def set_table_limit(max_bytes: int) -> int:
    """Bound the memory, over all devices, of the cached tables. It returns the old bound, at first 256 MiB.

    No result depends on it. With 0 nothing is cached, and every call computes its angles.

    Examples:
        >>> before = set_table_limit(0)
        >>> table_bytes(), set_table_limit(before)
        (0, 0)
    """
    global _limit
    before, _limit = _limit, checks.integer("max_bytes", max_bytes, 0)
    if table_bytes() > _limit:
        clear_tables()
    return before


def clear_tables() -> None:
    """Free the cached tables, except those that a CUDA graph reads. A compiled graph that read one recompiles.

    Examples:
        >>> import posenc
        >>> _ = posenc.Sinusoidal(8)(torch.zeros(3, 8))
        >>> table_bytes() > 0
        True
        >>> clear_tables()
        >>> table_bytes()
        0
    """
    global _entries
    _entries = {}
    for name in _graph_tables():
        vars(in_graphs).pop(name, None)


def table_bytes() -> int:
    """The memory that the cached tables take now.

    Examples:
        >>> import posenc
        >>> clear_tables()
        >>> with posenc.use_backend("reference"):
        ...     _ = posenc.Sinusoidal(8)(torch.zeros(3, 8))
        >>> table_bytes() // 1024  # 256 rows of 8 numbers
        8
    """
    return sum(entry.table.nbytes for entry in _entries.values()) + _graph_bytes()


def rows(engine: Engine, angles: Angles, length: int, channels: Channels, x: Tensor) -> Tensor | None:
    """The engine's waves from a table of positions 0, 1, 2, …, or None. They are not to be written to.

    The shape is `(length, width)` at the default positions, and else `(rows or 1, length, width)`. Positions on an
    accelerator are never read back to see if they fit.
    """
    _, positions, offset, gain, formula, recurs = angles
    if engine.cache_name is None or formula is None or not recurs:
        return None
    if positions is None:
        first, end = offset, offset + length
    elif positions.is_cpu and positions.dtype == torch.int64 and positions.shape[2] == 1:
        lowest, highest = positions.aminmax()
        first, end = offset + int(lowest), offset + int(highest) + 1
    else:
        return None
    key = rows_key(engine.cache_name, formula, *channels, gain)
    table = find(key, x)
    if first >= 0 and (table is None or table.shape[0] < end):
        count = max(FEWEST_ROWS, 1 << (end - 1).bit_length())
        size, from_zero = count * channels.width * channels.dtype.itemsize, angles._replace(positions=None, offset=0)
        table = store(key, x, size, lambda: engine.sinusoid(from_zero, (count, channels.width), count, channels))
    if first < 0 or table is None:
        return None
    if positions is None:
        return table[first:end]
    return torch.embedding(table, (positions + offset if offset else positions).squeeze(2))


def rows_key(engine: str, formula: bytes, layout: str, width: int, dtype: torch.dtype, gain: float) -> Hashable:
    return engine, formula, layout, width, dtype, gain


def get(key: Hashable, x: Tensor, size: int, make: Callable[[], Tensor]) -> Tensor | None:
    """`find`, or else `store`."""
    found = find(key, x)
    return store(key, x, size, make) if found is None else found


def find(key: Hashable, x: Tensor) -> Tensor | None:
    """The table under this key that is ready for use beside `x`."""
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return _find_for_capture(key, x.device)
    entry = _entries.get((key, None if x.is_cpu else _place(x)))
    if entry is None:
        return None
    entry.is_used = True
    return entry.table


def _find_for_capture(key: Hashable, device: torch.device) -> Tensor | None:
    """A capture waits for the whole device before it starts, so it can read the table of any stream."""
    tables = [entry.table for (other, _), entry in _entries.items() if other == key and entry.table.device == device]
    if not tables:
        return None
    pin(largest := max(tables, key=Tensor.numel))
    return largest


def store_for_graphs(key: Hashable, size: int, make: Callable[[], Tensor]) -> str:
    """The attribute of `in_graphs` that holds this table, or "" if there is no room in half the bound."""
    name = "table_" + hashlib.sha256(repr(key).encode()).hexdigest()
    if not hasattr(in_graphs, name):
        if size + _graph_bytes() > _limit // 2 or size + table_bytes() > _limit:
            return ""
        with unobserved(), torch.inference_mode(False), torch.no_grad():
            setattr(in_graphs, name, with_static_address(make()))
    return name


def _graph_tables() -> dict[str, Tensor]:
    return {name: table for name, table in vars(in_graphs).copy().items() if isinstance(table, Tensor)}


def _graph_bytes() -> int:
    return sum(table.nbytes for table in _graph_tables().values())


def pin(tensor: Tensor) -> None:
    _captured[id(tensor)] = tensor


def store(key: Hashable, x: Tensor, size: int, make: Callable[[], Tensor]) -> Tensor | None:
    """Make a table of `size` bytes and store it, if there is room. It takes the place of any under the same key.

    Room is made by dropping the tables that were not used since room was last wanted. So tables that do not all fit
    do not push one another out in turn, which would be slower than caching none.
    """
    global _entries
    if size > _limit // 2 or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    full_key = key, None if x.is_cpu else _place(x)
    others = {other: entry for other, entry in _entries.items() if other != full_key}
    if not _has_room(others, size):
        others = {other: entry for other, entry in others.items() if entry.is_used}
        for entry in others.values():
            entry.is_used = False
        if not _has_room(others, size):
            return None
    with unobserved(), torch.inference_mode(False), torch.no_grad():
        table = make()  # by operations that autocast leaves alone
    _entries = others | {full_key: _Entry(table)}
    return table


def _has_room(entries: dict[tuple[Hashable, Hashable], _Entry], size: int) -> bool:
    return (
        len(entries) < MOST_TABLES
        and size + sum(entry.table.nbytes for entry in entries.values()) + _graph_bytes() <= _limit
    )


def _place(x: Tensor) -> Hashable:
    """Each CUDA stream has its own tables, so none is read before it is written or freed while it is read."""
    return (x.device, cuda_stream(x.device)) if x.is_cuda else x.device

"""Learned tables: reading rows, adding them, and resizing."""

import torch
from torch import Tensor
from torch.nn import functional as F

from posenc import checks
from posenc._ops import reference
from posenc._ops.angles import working_dtype
from posenc._ops.torch_compat import all_true
from posenc.functional._arguments import Offset, locate, sequence_axis


def check_table(weight: Tensor, start: int) -> int:
    """How many positions a table holds after its `start` reserved rows."""
    if checks.floats("weight", weight).ndim != 2 or weight.shape[0] <= checks.integer("start", start, 0):
        raise ValueError(f"weight must have shape (rows, dim) with over {start} rows, but got {tuple(weight.shape)}")
    return weight.shape[0] - start


def row_range(length: int, weight: Tensor, *, offset: int = 0, start: int = 0) -> Tensor:
    """A view of the rows for `length` positions from `offset` on."""
    max_length = check_table(weight, start)
    length = checks.integer("length", length, 0)
    offset = checks.integer("offset", offset)
    if (offset < 0 or offset + length > max_length) and length:
        raise _outside(offset if offset < 0 else offset + length - 1, max_length, length)
    return weight[start + offset : start + offset + length]


def rows(positions: Tensor, weight: Tensor, *, start: int = 0) -> Tensor:
    """The row of each position, `positions.shape + (dim,)`. See `Learned.encode`."""
    max_length = check_table(weight, start)
    positions = checks.integers("positions", positions).to(weight.device)
    inside = (positions >= 0) & (positions < max_length)
    if not all_true(inside, f"a position is outside the learned table of max_length={max_length}"):
        raise _outside(int(positions.min() if positions.min() < 0 else positions.max()), max_length)
    # ONNX drops the check above and wraps negative indices round, so these are sent past the end, where it fails.
    return F.embedding(torch.where(inside, positions, max_length) + start, weight)


def add_rows(
    x: Tensor,
    weight: Tensor,
    positions: Tensor | None = None,
    *,
    offset: Offset = 0,
    start: int = 0,
    input_scale: float = 1.0,
    seq_dim: int = -2,
) -> Tensor:
    """`x * input_scale + weight[start + positions + offset]`. See `Learned`."""
    seq_axis = sequence_axis(x, seq_dim)
    checks.input_width(x, checks.floats("weight", weight).shape[-1])
    positions, offset = locate(x, seq_axis, positions, offset)
    if positions is None:
        found = row_range(x.shape[seq_axis], weight, offset=offset, start=start)[None]
    else:
        found = rows(positions[..., 0] + offset, weight, start=start)
    return reference.add(x, reference.align(found, x.ndim, seq_axis), checks.number("input_scale", input_scale))


def add_vectors(x: Tensor, vectors: Tensor, *, input_scale: float = 1.0, seq_dim: int = -2) -> Tensor:
    """`x * input_scale + vectors`, rounded once to the dtype of `x`. `vectors` is `(1 or batch, seq, dim)`."""
    return reference.add(x, reference.align(vectors, x.ndim, sequence_axis(x, seq_dim)), input_scale)


def resize_table(weight: Tensor, max_length: int, *, start: int = 0, keep: int = 0) -> Tensor:
    """Stretch a table linearly to `max_length` positions. Its first, last and `start` reserved rows stay as they are.

    With `keep`, that many positions stay too, and each later row becomes a run of equal length, as in Long-CLIP. The
    last row's run goes on along the line from the row before it.

    Examples:
        >>> resize_table(torch.tensor([[0.0], [1.0]]), 3).flatten()
        tensor([0.0000, 0.5000, 1.0000])
    """
    last = check_table(weight, start) - 1
    checks.elements("a table", checks.integer("max_length", max_length, 1), weight.shape[1])
    keep = checks.integer("keep", keep, 0, min(last, max_length - 1))
    span, gaps = (last + 1 - keep, max_length - keep) if keep else (last, max(max_length - 1, 1))
    # Integer arithmetic, since F.interpolate's float32 coordinates drift on long tables.
    scaled = torch.arange(max_length - keep, device=weight.device) * span + keep * gaps
    below = (scaled // gaps).clamp(max=last - 1) if keep else scaled // gaps
    wide = weight.to(working_dtype(weight.dtype))
    share = (scaled - below * gaps).to(wide.dtype)[:, None] / gaps
    stretched = torch.lerp(wide[start + below], wide[start + (below + 1).clamp(max=last)], share)
    return torch.cat((wide[: start + keep], stretched)).to(weight.dtype)


def _outside(position: int, max_length: int, length: int | None = None) -> ValueError:
    among = "" if length is None else f" (in a sequence of {length} tokens)"
    fix = "positions cannot be negative" if position < 0 else f"use .resized({position + 1}) or a shorter input"
    return ValueError(f"position {position}{among} is outside the learned table of max_length={max_length}; {fix}")

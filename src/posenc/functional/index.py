"""The position itself as one more channel."""

import torch
from torch import Tensor

from posenc._ops import reference
from posenc._ops.angles import working_dtype
from posenc.functional._arguments import Offset, check_indices, locate, sequence_axis, token_positions


def append_index(
    x: Tensor, positions: Tensor | None = None, *, offset: Offset = 0, start: int = 1, seq_dim: int = -2
) -> Tensor:
    """`x` with `start + positions + offset` as a last channel. See `IndexColumn`."""
    seq_axis = sequence_axis(x, seq_dim)
    positions, offset = locate(x, seq_axis, positions, offset)
    positions = None if positions is None else positions[..., 0]
    index = token_positions(x, positions, offset=offset + start, seq_dim=seq_dim)[..., None]
    check_indices(index, x.dtype)
    wide = working_dtype(x.dtype)  # autocast refuses to concatenate the 16-bit dtype that is not its own
    column = reference.align(index.to(wide), x.ndim, seq_axis).expand(*x.shape[:-1], 1)
    return torch.cat((x.to(wide), column), -1).to(x.dtype)

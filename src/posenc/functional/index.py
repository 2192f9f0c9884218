"""The position itself as one more channel."""

import torch
from torch import Tensor

from posenc._ops import reference
from posenc._ops.angles import working_dtype
from posenc._ops.tracing import holds
from posenc.functional._arguments import Offset, counted, locate, sequence_axis


def append_index(
    x: Tensor, positions: Tensor | None = None, *, offset: Offset = 0, start: int = 1, seq_dim: int = -2
) -> Tensor:
    """`x` with `start + positions + offset` as a last channel. See `IndexColumn`."""
    seq_axis = sequence_axis(x, seq_dim)
    positions, offset = locate(x, seq_axis, positions, offset)
    index = counted(x, seq_axis, positions) + (offset + start)
    limit = int(2 / torch.finfo(x.dtype).eps)  # the dtype holds every integer up to here
    exact = (index >= -limit) & (index <= limit) & (index.to(x.dtype).to(index.dtype) == index)
    if not holds(exact, f"{x.dtype} cannot hold the index column exactly"):
        raise ValueError(
            f"{x.dtype} cannot hold the index {index[~exact][-1].item()} exactly (it holds integers up to {limit}); "
            "use a wider dtype or a bounded encoding such as Sinusoidal"
        )
    wide = working_dtype(x.dtype)  # autocast refuses to concatenate the 16-bit dtype that is not its own
    column = reference.align(index.to(wide), x.ndim, seq_axis).expand(*x.shape[:-1], 1)
    return torch.cat((x.to(wide), column), -1).to(x.dtype)

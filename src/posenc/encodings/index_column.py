"""The obvious first idea, kept as a baseline."""

import torch
from torch import Tensor

from posenc import checks, functional
from posenc.encodings.additive import Additive
from posenc.functional import Offset


class IndexColumn(Additive):
    """Appends the position itself, 1, 2, 3, …, as one more channel: `(..., seq, dim)` becomes `(..., seq, dim + 1)`.

    It shows why bounded encodings exist: in a long text this channel dwarfs the embedding. An index that the dtype
    cannot hold exactly (past 256 in bfloat16) is an error.

    Examples:
        >>> IndexColumn()(torch.zeros(2, 1))
        tensor([[0., 1.],
                [0., 2.]])
    """

    extra_channels = 1
    start: int

    def __init__(self, *, start: int = 1, seq_dim: int = -2) -> None:
        super().__init__(seq_dim=seq_dim)
        self.set_options(start=checks.integer("start", start, -(2**32), 2**32))

    def forward(self, x: Tensor, positions: Tensor | None = None, *, offset: Offset = 0) -> Tensor:
        return functional.append_index(x, positions, offset=offset, start=self.start, seq_dim=self.seq_dim)

    def encode(self, positions: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
        """The column at these positions, `positions.shape + (1,)`."""
        flat = checks.positions(positions).flatten()
        nothing = flat.new_empty(flat.shape[0], 0, dtype=checks.float_dtype(dtype))
        return functional.append_index(nothing, flat, start=self.start).view(*positions.shape, 1)

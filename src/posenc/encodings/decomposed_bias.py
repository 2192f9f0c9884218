"""The decomposed relative positions of SAM, ViTDet and MViTv2."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.types import Device

from posenc import checks, functional
from posenc.encodings.base import Encoding
from posenc.encodings.learned import INIT_STD, copy_of, new_table
from posenc.functional import Lookup, ScoreTerm, grids


class DecomposedBias(Encoding):
    """Adds `q_i · tables[a][Δ + shape[a] − 1]` for each axis `a`, after the scale (Li et al., 2022).

    `Δ` is the query's coordinate minus the key's. All heads share the tables. Positions are as in `GridBiasBase`.

    Examples:
        >>> q = torch.randn(1, 4, 6 * 9, 16)
        >>> DecomposedBias((6, 9), 16).attend(q, q, q).shape
        torch.Size([1, 4, 54, 16])
    """

    axes: int
    shape: tuple[int, ...]
    head_dim: int

    def __init__(
        self, shape: Sequence[int], head_dim: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.set_options(shape=grids.grid_shape(shape), axes=len(shape), head_dim=checks.width("head_dim", head_dim))
        self.tables = nn.ParameterList(new_table(2 * size - 1, head_dim, device, dtype) for size in self.shape)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for table in self.tables:
            nn.init.normal_(table, std=INIT_STD)

    @classmethod
    def from_weight(cls, *tables: Tensor) -> "DecomposedBias":
        """A module with trainable copies of one table for each axis, such as `rel_pos_h` and `rel_pos_w`."""
        if not tables:
            raise TypeError("from_weight takes a table for each axis, but got none")
        shapes = [torch.atleast_2d(checks.floats("each table", table)).shape for table in tables]
        new = cls([shape[0] // 2 + 1 for shape in shapes], shapes[0][-1], device="meta")
        what = f"{cls.__name__}({new.extra_repr()})"
        for axis, table in enumerate(tables):
            new.tables[axis] = copy_of(checks.shape(f"table {axis}", table, tuple(new.tables[axis].shape), what))
        return new

    def resized(self, shape: Sequence[int]) -> "DecomposedBias":
        """A new module for another grid, with each table resampled linearly as SAM does."""
        tables = [
            functional.resize_grid(table.detach(), [len(table)], [2 * size - 1], mode="bilinear")
            for table, size in zip(self.tables, grids.grid_shape(shape, self.axes), strict=True)
        ]
        return DecomposedBias.from_weight(*tables).requires_grad_(self.tables[0].requires_grad).train(self.training)

    def score_terms(
        self, q: Tensor, k: Tensor, positions: Tensor | None, q_positions: Tensor | None
    ) -> list[ScoreTerm]:
        checks.heads(q, type(self).__name__, head_dim=self.head_dim)
        queries, keys = q.shape[2], k.shape[-2]
        at_queries, at_keys = functional.grid_coordinates(self.shape, queries, keys, positions, q_positions, q.device)
        terms: list[ScoreTerm] = []
        for axis, size in enumerate(self.shape):
            table, q_at, k_at = self.tables[axis].flip(0), at_queries[..., axis], at_keys[..., axis]
            terms.append(Lookup(q, table, 1 - size, scaled=False, q_coordinates=q_at, k_coordinates=k_at))
        return terms

"""A learned bias for each offset between two patches."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.types import Device

from posenc import checks, functional
from posenc.encodings.base import Encoding
from posenc.encodings.learned import INIT_STD, copy_of, new_table
from posenc.functional import BiasResampling, ScoreTerm, grids


class GridBiasBase(Encoding):
    """Adds to each score a term for the offset from key to query on a grid. A subclass defines `table`.

    `positions` and `q_positions` are the integer coordinates of the patches, `(patches, axes)` or `(batch, patches,
    axes)`; None is the whole grid. `causal` and `window` follow the order of the tokens, and so cannot go with
    `q_positions`. The bias is dense.

    Args:
        shape: that of the grid, or in Swin of a window.
        prefix_tokens: class tokens before the patches. They have no coordinates, and share three more rows.
    """

    axes: int
    shape: tuple[int, ...]
    num_heads: int
    prefix_tokens: int

    def __init__(self, shape: Sequence[int], num_heads: int, *, prefix_tokens: int = 0) -> None:
        super().__init__()
        self.set_options(
            shape=grids.grid_shape(shape),
            axes=len(shape),
            num_heads=checks.width("num_heads", num_heads),
            prefix_tokens=checks.integer("prefix_tokens", prefix_tokens, 0),
        )
        self._rows = functional.grid_bias_rows(self.shape, self.prefix_tokens)

    def table(self) -> Tensor:
        """`(rows, num_heads)`, in the order of `functional.grid_bias`."""
        raise NotImplementedError(f"{type(self).__name__} must define table()")

    def bias(self, positions: Tensor | None = None) -> Tensor:
        """The bias among all the tokens, `(heads, tokens, tokens)`, or with a batch axis if `positions` has one."""
        if positions is not None:
            functional.check_coordinates(positions, self.axes)
        tokens = self.prefix_tokens + (math.prod(self.shape) if positions is None else positions.shape[-2])
        found = self.between(self.table(), tokens, tokens, positions, None)
        return found if positions is not None and positions.ndim == 3 else found[0]

    def score_terms(
        self, q: Tensor, k: Tensor, positions: Tensor | None, q_positions: Tensor | None
    ) -> list[ScoreTerm]:
        checks.heads(q, type(self).__name__, num_heads=self.num_heads)
        table = self.table().to(torch.promote_types(q.dtype, torch.float32))
        return [self.between(table, q.shape[2], k.shape[-2], positions, q_positions)]

    def between(
        self, table: Tensor, queries: int, keys: int, positions: Tensor | None, q_positions: Tensor | None
    ) -> Tensor:
        """The bias for so many queries and keys. Queries beyond those that have coordinates are prefix tokens."""
        checks.returned(f"{type(self).__name__}.table", table, (self._rows, self.num_heads))
        k_patches = keys - self.prefix_tokens
        if positions is None and q_positions is None and queries == keys and k_patches == math.prod(self.shape):
            return functional.grid_bias(table, self.shape, prefix_tokens=(self.prefix_tokens, self.prefix_tokens))
        if q_positions is not None and checks.tensor("q_positions", q_positions).ndim > 1:
            q_patches = min(queries, max(q_positions.shape[-2], queries - self.prefix_tokens))
        else:
            q_patches = min(queries, k_patches) if self.prefix_tokens and queries <= keys else queries
        coordinates = functional.grid_coordinates(
            self.shape, q_patches, k_patches, positions, q_positions, table.device
        )
        prefix = (queries - q_patches, self.prefix_tokens) if self.prefix_tokens else (0, 0)
        return functional.grid_bias(table, self.shape, coordinates, prefix_tokens=prefix)


class GridBias(GridBiasBase):
    """Swin's and BEiT's table (Liu et al., 2021). `weight` is their `relative_position_bias_table`.

    Examples:
        >>> GridBias((7, 7), 3).weight.shape, GridBias((14, 14), 12, prefix_tokens=1).bias().shape
        (torch.Size([169, 3]), torch.Size([12, 197, 197]))
    """

    def __init__(
        self,
        shape: Sequence[int],
        num_heads: int,
        *,
        prefix_tokens: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(shape, num_heads, prefix_tokens=prefix_tokens)
        self.weight = new_table(self._rows, self.num_heads, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:
            nn.init.normal_(self.weight, std=INIT_STD)

    @classmethod
    def from_weight(cls, table: Tensor, shape: Sequence[int], *, prefix_tokens: int | None = None) -> "GridBias":
        """A module with a trainable copy of a table. By default, three spare rows mean one class token."""
        rows, heads = torch.atleast_2d(checks.floats("table", table)).shape[-2:]
        prefix_tokens = int(rows == functional.grid_bias_rows(shape, 1)) if prefix_tokens is None else prefix_tokens
        new = cls(shape, heads, prefix_tokens=prefix_tokens, device="meta")
        new.weight = copy_of(checks.shape("table", table, tuple(new.weight.shape), repr(new)))
        return new

    def resized(self, shape: Sequence[int], method: BiasResampling = "bicubic") -> "GridBias":
        """A new module for another grid, with a table of its own.

        Args:
            method: `"bicubic"` as Swin's authors, `"bilinear"` as transformers' BEiT, or `"geometric"` as timm.
        """
        table = functional.resize_grid_bias(self.weight.detach(), self.shape, shape, method)
        new = GridBias.from_weight(table, shape, prefix_tokens=self.prefix_tokens)
        return new.requires_grad_(self.weight.requires_grad).train(self.training)

    def table(self) -> Tensor:
        return self.weight

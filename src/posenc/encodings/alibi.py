"""Attention with linear biases."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from posenc import _checks, functional
from posenc._ops.constant import Constant
from posenc.encodings.relative_bias import RelativeBias


class ALiBi(RelativeBias):
    """Adds `−slope[head] · |i − j|` to the score of query `i` and key `j` (Press et al., 2021).

    With `causal=True` in `attend` it is the paper's form, which BLOOM and MPT use. Without, it is symmetric and cannot
    tell left from right.

    Args:
        slopes: one for each head, in place of the standard ones.

    Examples:
        >>> ALiBi(8).bias(1, 4)[0]
        tensor([[-1.5000, -1.0000, -0.5000,  0.0000]])
    """

    def __init__(self, num_heads: int, *, slopes: Sequence[float] | None = None) -> None:
        num_heads = _checks.width("num_heads", num_heads)
        if slopes is not None:
            slopes = [_checks.number("each slope", s) for s in _checks.sequence("slopes", slopes)]
            if len(slopes) != num_heads:
                raise ValueError(f"slopes has {len(slopes)} numbers, but num_heads={num_heads}; give one for each head")
        values = slopes or functional.alibi_slopes(num_heads)
        self._wide, self._narrow = Constant(values, torch.float64), Constant(values, torch.float32)
        super().__init__(num_heads)
        self._options["slopes"] = slopes

    @property
    def slopes(self) -> Tensor:
        """Positive, float32, `(num_heads,)`, on the module's device: the `alibi_slopes` of flash-attn."""
        return self._narrow.beside(self._home).clone()

    def at(self, distances: Tensor, dtype: torch.dtype) -> Tensor:
        slopes = self._wide if dtype == torch.float64 else self._narrow
        return functional.alibi(distances, slopes.beside(distances)).to(dtype)

    def shard(self, rank: int, world_size: int) -> "ALiBi":
        """The module for one rank's heads, where heads are split across ranks in equal runs.

        Examples:
            >>> ALiBi(4).shard(1, 2).slopes
            tensor([0.0156, 0.0039])
        """
        slopes = self._wide.master[self._heads_of(rank, world_size)].tolist()
        return ALiBi(len(slopes), slopes=slopes).to(self._home.device)

    def _constants(self) -> Iterable[Constant]:
        return (self._narrow,)

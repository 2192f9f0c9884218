"""Attention with linear biases."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from posenc import checks, functional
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
        super().__init__(num_heads)
        if slopes is not None:
            slopes = [checks.number("each slope", s) for s in checks.sequence("slopes", slopes)]
            if len(slopes) != num_heads:
                raise ValueError(f"slopes has {len(slopes)} numbers, but num_heads={num_heads}; give one for each head")
        self.set_options(slopes=slopes)
        values = torch.tensor(slopes or functional.alibi_slopes(num_heads), dtype=torch.float64, device="cpu")
        self.register_constant("_slopes_float64", values)
        self.register_constant("_slopes_float32", values.float())

    @property
    def slopes(self) -> Tensor:
        """Positive, float32, `(num_heads,)`, on the module's device: the `alibi_slopes` of flash-attn."""
        return self.get_constant("_slopes_float32", self.default_device).clone()

    @property
    def formula_key(self) -> Hashable:
        if type(self).at is not ALiBi.at or "at" in self.__dict__:
            return None
        return "alibi", self.num_heads, *(self.get_options()["slopes"] or ())

    @property
    def formula_is_linear(self) -> bool:
        return type(self).at is ALiBi.at and "at" not in self.__dict__

    def at(self, distances: Tensor, dtype: torch.dtype) -> Tensor:
        name = "_slopes_float64" if dtype == torch.float64 else "_slopes_float32"
        return functional.alibi(distances, self.get_constant(name, distances.device)).to(dtype)

    def shard(self, rank: int, world_size: int) -> "ALiBi":
        """The module for one rank's heads, where heads are split across ranks in equal runs.

        Examples:
            >>> ALiBi(4).shard(1, 2).slopes
            tensor([0.0156, 0.0039])
        """
        slopes = self.get_constant("_slopes_float64", torch.device("cpu"))[self.heads_of(rank, world_size)].tolist()
        return ALiBi(len(slopes), slopes=slopes).to(self.default_device)

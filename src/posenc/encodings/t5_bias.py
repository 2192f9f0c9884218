"""T5's learned relative bias."""

from collections.abc import Hashable

import torch
from torch import Tensor, nn
from torch.types import Device

from posenc import functional
from posenc.encodings.learned import INIT_STD, new_table
from posenc.encodings.relative_bias import RelativeBias


class T5Bias(RelativeBias):
    """Adds `weight[bucket(j − i), head]` to the score of query `i` and key `j` (Raffel et al., 2020).

    Near distances have a bucket each, and further ones share buckets that widen up to `max_distance`. `weight` is
    `(num_buckets, num_heads)`, as T5's `relative_attention_bias.weight`. T5 itself attends with `scale=1.0`.

    Args:
        bidirectional: True for an encoder. False spends every bucket on earlier keys, for a decoder.

    Examples:
        >>> T5Bias(8).bias(1, 200).shape
        torch.Size([8, 1, 200])
    """

    num_buckets: int
    max_distance: int
    bidirectional: bool

    def __init__(
        self,
        num_heads: int,
        *,
        num_buckets: int = 32,
        max_distance: int = 128,
        bidirectional: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        buckets = functional.t5_buckets(num_buckets=num_buckets, max_distance=max_distance, bidirectional=bidirectional)
        super().__init__(num_heads)
        self.register_constant("_buckets", torch.tensor(buckets, device="cpu"))
        self.set_options(num_buckets=int(num_buckets), max_distance=int(max_distance), bidirectional=bidirectional)
        self.weight = new_table(self.num_buckets, self.num_heads, device, dtype)
        self.to(self.weight.device)  # so that the buckets are copied now, and not in the first call
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:
            nn.init.normal_(self.weight, std=INIT_STD)

    @property
    def formula_key(self) -> Hashable:
        if type(self).at is not T5Bias.at or "at" in self.__dict__:
            return None
        return "t5", self.num_heads, self.num_buckets, self.max_distance, self.bidirectional

    @property
    def formula_weight(self) -> Tensor:
        return self.weight

    @property
    def formula_reach(self) -> int | None:
        return self.max_distance if type(self).at is T5Bias.at and "at" not in self.__dict__ else None

    def at(self, distances: Tensor, dtype: torch.dtype) -> Tensor:
        return functional.t5_bias(distances, self.weight.to(dtype), self.get_constant("_buckets", distances.device))

    def shard(self, rank: int, world_size: int) -> "T5Bias":
        """A module with a copy of one rank's columns, where heads are split across ranks in equal runs."""
        columns = self.weight.detach()[:, self.heads_of(rank, world_size)]
        options = self.get_options()
        options["num_heads"] = columns.shape[1]
        new = T5Bias(**options, device="meta")
        new.weight = nn.Parameter(columns.clone(memory_format=torch.contiguous_format), self.weight.requires_grad)
        return new.to(columns.device)

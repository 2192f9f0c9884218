"""Shaw's relative position representations."""

import torch
from torch import Tensor, nn
from torch.types import Device

from posenc import checks
from posenc.encodings.base import Encoding
from posenc.encodings.learned import INIT_STD, copy_of, new_table
from posenc.functional import Lookup, ScoreTerm


class ShawBias(Encoding):
    """Adds `q_i · weight[clip(j − i, −left, right) + left]` to `q_i · k_j`, before the scale (Shaw et al., 2018).

    `weight` is `(left + right + 1, head_dim)`, and all heads share it. There is no term for the values.

    Args:
        left: how far back distances are told apart; 64 in wav2vec2-BERT.
        right: how far ahead; 8 in wav2vec2-BERT.
        direction: −1 if the rows count `i − j`, as in BERT's `relative_key`.
        keys: let `k_j` meet the table too, as in BERT's `relative_key_query`.

    Examples:
        >>> q = torch.randn(1, 4, 100, 16)
        >>> ShawBias(16, left=64, right=8).attend(q, q, q).shape
        torch.Size([1, 4, 100, 16])
    """

    head_dim: int
    left: int
    right: int
    direction: int
    keys: bool

    def __init__(
        self,
        head_dim: int,
        *,
        left: int = 16,
        right: int = 16,
        direction: int = 1,
        keys: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.set_options(
            head_dim=checks.width("head_dim", head_dim),
            left=checks.integer("left", left, 0),
            right=checks.integer("right", right, 0),
            direction=checks.sign("direction", direction),
            keys=checks.flag("keys", keys),
        )
        self.weight = new_table(self.left + self.right + 1, self.head_dim, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=INIT_STD)

    @classmethod
    def from_weight(
        cls, weight: Tensor, *, left: int, right: int, direction: int = 1, keys: bool = False
    ) -> "ShawBias":
        """A module with a trainable copy of a checkpoint's `distance_embedding.weight`."""
        head_dim = torch.atleast_1d(checks.floats("weight", weight)).shape[-1]
        new = cls(head_dim, left=left, right=right, direction=direction, keys=keys, device="meta")
        new.weight = copy_of(checks.shape("weight", weight, tuple(new.weight.shape), repr(new)))
        return new

    def score_terms(
        self, q: Tensor, k: Tensor, positions: Tensor | None, q_positions: Tensor | None
    ) -> list[ScoreTerm]:
        checks.heads(q, type(self).__name__, head_dim=self.head_dim)
        table = self.weight if self.direction == 1 else self.weight.flip(0)
        terms: list[ScoreTerm] = [Lookup(q, table, -self.left)]
        if self.keys:
            terms.append(Lookup(k, table, -self.left, of_keys=True))
        return terms

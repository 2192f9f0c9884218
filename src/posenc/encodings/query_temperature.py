"""Sharper attention at far positions."""

import torch
from torch import Tensor

from posenc import checks, functional
from posenc.encodings.base import Encoding
from posenc.functional import Offset


class QueryTemperature(Encoding):
    """Multiplies the query at position `p` by `1 + strength · ln(1 + ⌊(p + start) / length⌋)`, and leaves the keys.

    It keeps attention from flattening as the keys grow many. A negative position counts as 0.

    Args:
        strength: Llama 4's `attn_scale`, or Ministral 3's `llama_4_scaling_beta`.
        length: their `floor_scale`, or `original_max_position_embeddings`.
        start: 1 for Llama 4, and 0 for Ministral 3.
        seq_dim: the axis of the tokens; 1 for `(batch, seq, heads, head_dim)`.

    Examples:
        >>> QueryTemperature(0.1, 8192).factors(torch.tensor([8191, 8192, 24576]))
        tensor([1.0000, 1.0693, 1.1386])
    """

    strength: float
    length: int
    start: int
    seq_dim: int

    def __init__(self, strength: float = 0.1, length: int = 8192, *, start: int = 0, seq_dim: int = -2) -> None:
        super().__init__()
        self.set_options(
            strength=checks.number("strength", strength),
            length=checks.integer("length", length, 1),
            start=checks.integer("start", start),
            seq_dim=checks.integer("seq_dim", seq_dim),
        )

    def factors(self, positions: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
        """What multiplies the query at each position."""
        positions = checks.positions(positions)
        spans = (positions + self.start if self.start else positions).clamp(min=0) // self.length
        return 1 + self.strength * spans.detach().to(checks.float_dtype(dtype)).log1p()

    def forward(self, q: Tensor, positions: Tensor | None = None, *, offset: Offset = 0) -> Tensor:
        """Scale the queries alone, as `rotate` does."""
        positions = functional.token_positions(q, positions, offset=offset, seq_dim=self.seq_dim)
        factors = self.factors(positions, dtype=torch.promote_types(q.dtype, torch.float32))
        return functional.scale_tokens(q, factors, seq_dim=self.seq_dim)

    def rotate(
        self,
        q: Tensor,
        k: Tensor,
        positions: Tensor | None = None,
        *,
        offset: Offset = 0,
        length: int | None = None,
        inplace: bool = False,
    ) -> tuple[Tensor, Tensor]:
        count = q.shape[functional.sequence_axis(q, self.seq_dim, "q")]
        is_known = positions is None and type(offset) is type(count) is int and not torch.compiler.is_compiling()
        if is_known and offset + count + self.start <= self.length:
            return q, k  # every factor is 1
        scaled = self(q, positions, offset=offset)
        return q.copy_(scaled) if checks.flag("inplace", inplace) else scaled, k

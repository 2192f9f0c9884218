"""Transformer-XL's relative attention, which the Conformers and XLNet also use."""

import math
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.types import Device

from posenc import checks, functional
from posenc.encodings.base import Encoding
from posenc.encodings.learned import INIT_STD, copy_of, new_table
from posenc.functional import Frequencies, Lookup, Product, ScoreTerm

Layout = Literal["interleaved", "sin_cos"]
#: A table may list so many distances for each token. Positions that are sparser than that go without one.
ROWS_PER_TOKEN = 8


class TransformerXL(Encoding):
    """Scores `(q_i + u) · k_j + (q_i + v) · W R(i − j)`, before the scale (Dai et al., 2019).

    `R` is the sinusoid at the model's width. `projection` is `W`, an `nn.Linear` from `dim` to all the heads.
    `u` and `v` are `(num_heads, head_dim)`. Each layer of a checkpoint has its own.

    Args:
        layout: of `R`; `"interleaved"` in the Conformers, and `"sin_cos"` in XLNet.

    Examples:
        >>> q = torch.randn(1, 4, 100, 16)
        >>> TransformerXL(64, 4).attend(q[:, :, -1:], q, q, causal=True).shape
        torch.Size([1, 4, 1, 16])
    """

    dim: int
    num_heads: int
    head_dim: int
    layout: Layout
    _ladder: Frequencies

    def __init__(
        self,
        dim: int,
        num_heads: int,
        head_dim: int | None = None,
        *,
        layout: Layout = "interleaved",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if checks.width("dim", dim) % 2:
            raise ValueError(f"the sinusoid has its channels in pairs, so dim must be even, but got {dim}")
        self.set_options(dim=dim, num_heads=checks.width("num_heads", num_heads))
        self.set_options(
            head_dim=checks.head_dim(head_dim, dim, num_heads), layout=checks.choice("layout", layout, Layout)
        )
        self.register_constant("_ladder", Frequencies.from_base(dim))
        self.projection = nn.Linear(dim, num_heads * self.head_dim, bias=False, device=device, dtype=dtype)
        self.u, self.v = (new_table(num_heads, self.head_dim, device, dtype) for _ in range(2))
        self.to(self.u.device)  # so that the frequencies are copied now, and not in the first call
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.projection.weight, std=1 / math.sqrt(self.dim))
        nn.init.normal_(self.u, std=INIT_STD)
        nn.init.normal_(self.v, std=INIT_STD)

    @classmethod
    def from_weight(cls, weight: Tensor, u: Tensor, v: Tensor, *, layout: Layout | None = None) -> "TransformerXL":
        """A module with trainable copies of a layer's weights, such as `linear_pos.weight`, `pos_bias_u`, `pos_bias_v`.

        XLNet's `r`, of shape `(dim, num_heads, head_dim)`, is taken too, and makes the default layout `"sin_cos"`.
        """
        is_xlnet = checks.floats("weight", weight).ndim == 3
        weight = weight.flatten(1).T if is_xlnet else torch.atleast_2d(weight)
        heads, head_dim = torch.atleast_2d(checks.floats("u", u)).shape[-2:]
        new = cls(
            weight.shape[-1],
            heads,
            head_dim,
            layout=layout or ("sin_cos" if is_xlnet else "interleaved"),
            device="meta",
        )
        what = f"{cls.__name__}({new.extra_repr()})"
        new.projection.weight = copy_of(checks.shape("weight", weight, tuple(new.projection.weight.shape), what))
        new.u = copy_of(checks.shape("u", u, (heads, head_dim), what))
        new.v = copy_of(checks.shape("v", v, (heads, head_dim), what))
        return new.to(weight.device)

    def score_terms(
        self, q: Tensor, k: Tensor, positions: Tensor | None, q_positions: Tensor | None
    ) -> list[ScoreTerm]:
        checks.heads(q, type(self).__name__, num_heads=self.num_heads, head_dim=self.head_dim)
        dtype = torch.promote_types(q.dtype, torch.float32)
        weight = self.projection.weight.to(dtype).reshape(self.num_heads, self.head_dim, self.dim)
        content = Product(self.u[None, :, None], k)
        vectors = q + self.v.to(dtype)[:, None]

        at_queries, at_keys = functional.pair_positions(q, k, positions, q_positions)
        queries, keys = q.shape[2], k.shape[2]
        is_default = positions is None and q_positions is None
        span = (1 - keys, queries - 1) if is_default else functional.distance_range(at_queries, at_keys)
        if span is None or not (is_default or span[1] - span[0] < ROWS_PER_TOKEN * (queries + keys)):
            return [content, self._as_product(vectors @ weight, at_queries, at_keys)]

        waves = self._sinusoid(-torch.arange(span[0], max(span[1], span[0]) + 1, device=q.device), dtype)
        if not torch.compiler.is_compiling() and len(q) * queries < self.head_dim // 2:
            return [content, Lookup(vectors @ weight, waves, span[0])]  # few queries cost less to project than a table
        table = nn.functional.linear(waves, weight.flatten(0, 1)).view(-1, self.num_heads, self.head_dim)
        return [content, Lookup(vectors, table.transpose(0, 1), span[0])]

    def _sinusoid(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        cos, sin = functional.cos_sin(positions, self._ladder, dtype=dtype)
        return torch.stack((sin, cos), -1 if self.layout == "interleaved" else -2).flatten(-2)

    def _as_product(self, vectors: Tensor, at_queries: Tensor, at_keys: Tensor) -> Product:
        """`R(i − j)` is `R(−j)` rotated by `i`, so the term is a dot product of `dim` channels and needs no table."""
        layout: Any = "interleaved" if self.layout == "interleaved" else "half"
        (turned,) = functional.rotary((vectors,), self._ladder, at_queries, layout=layout)
        return Product(turned, self._sinusoid(-at_keys, vectors.dtype)[:, None])

"""DeBERTa's disentangled attention."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from posenc import checks, functional
from posenc.encodings.base import Encoding
from posenc.functional import Lookup, ScoreTerm

TERMS = ("c2p", "p2c")


class Disentangled(Encoding):
    """Scores `q_i · k_j + q_i · K[b] + k_j · Q[b]`, where `b` is the bucket of `i − j` (He et al., 2021).

    `K` and `Q` are `key_proj` and `query_proj` of `norm(embeddings.weight)`, which has `2 · buckets` rows. The default
    scale is `1 / √(3 · head_dim)`, or with 2 in place of 3 if one projection is None.

    Args:
        buckets: DeBERTa's `position_buckets`.
        max_distance: its `max_relative_positions`, or None if each bucket holds one distance. Where a config has −1,
            DeBERTa uses `max_position_embeddings`.
        dropout: on the embeddings, in training.
        terms: its `pos_att_type`: `"c2p"` for the term with `K`, and `"p2c"` for that with `Q`.
        norm_eps: that of a `LayerNorm` on the embeddings, or None for no norm.

    Examples:
        >>> q = torch.randn(1, 4, 100, 16)
        >>> Disentangled(64, 4).attend(q, q, q).shape
        torch.Size([1, 4, 100, 16])
    """

    dim: int
    num_heads: int
    head_dim: int
    dropout: float

    def __init__(
        self,
        dim: int,
        num_heads: int,
        head_dim: int | None = None,
        *,
        buckets: int = 256,
        max_distance: int | None = 512,
        dropout: float = 0.0,
        terms: Sequence[str] = TERMS,
        norm_eps: float | None = None,
    ) -> None:
        super().__init__()
        self.register_constant("_rows", torch.tensor(functional.deberta_buckets(buckets, max_distance), device="cpu"))
        self.set_options(dim=checks.width("dim", dim), num_heads=checks.width("num_heads", num_heads))
        self.set_options(head_dim=checks.head_dim(head_dim, dim, num_heads), buckets=buckets, max_distance=max_distance)
        self.set_options(dropout=checks.probability("dropout", dropout))
        terms = tuple(checks.choice("each of terms", term, TERMS) for term in checks.sequence("terms", terms))
        if not terms:
            raise ValueError("terms is empty, which leaves no positions; give 'c2p', 'p2c' or both")
        self.set_options(
            terms=terms, norm_eps=None if norm_eps is None else checks.number("norm_eps", norm_eps, least=0)
        )
        self.embeddings = nn.Embedding(2 * buckets, dim)
        self.norm: nn.Module = nn.Identity() if norm_eps is None else nn.LayerNorm(dim, norm_eps)
        self.key_proj: nn.Module | None = nn.Linear(dim, num_heads * self.head_dim) if "c2p" in terms else None
        self.query_proj: nn.Module | None = nn.Linear(dim, num_heads * self.head_dim) if "p2c" in terms else None

    def reset_parameters(self) -> None:
        for child in self.children():
            getattr(child, "reset_parameters", lambda: None)()

    @classmethod
    def from_modules(
        cls,
        embeddings: nn.Embedding,
        num_heads: int,
        *,
        key_proj: nn.Linear | None,
        query_proj: nn.Linear | None,
        norm: nn.Module | None = None,
        max_distance: int | None = 512,
        dropout: float = 0.0,
    ) -> "Disentangled":
        """A module that shares a model's own, since its layers share the embeddings, and in V3 reuse their projections.

        Args:
            embeddings: the encoder's `rel_embeddings`.
            key_proj: the layer's `key_proj` under `share_att_key`, else its `pos_key_proj`; None without `"c2p"`.
            query_proj: likewise, and None without `"p2c"`.
            norm: the encoder's `LayerNorm`, if it has one.
        """
        projections = {name: x for name, x in (("key_proj", key_proj), ("query_proj", query_proj)) if x is not None}
        is_linear = bool(projections) and all(hasattr(x, "out_features") for x in projections.values())
        if not is_linear or not isinstance(embeddings, nn.Module) or isinstance(norm, Tensor):
            raise TypeError("from_modules takes modules: an nn.Embedding, at least one nn.Linear, and any norm")
        rows, dim = embeddings.weight.shape
        head_dim = next(iter(projections.values())).out_features // checks.width("num_heads", num_heads)
        terms = [term for term, x in zip(TERMS, (key_proj, query_proj), strict=True) if x is not None]
        with torch.device("meta"):
            new = cls(
                dim, num_heads, head_dim, buckets=rows // 2, max_distance=max_distance, dropout=dropout, terms=terms,
                norm_eps=norm.eps if isinstance(norm, nn.LayerNorm) else None,
            )  # fmt: skip
        what = f"{cls.__name__}({new.extra_repr()})"
        checks.shape("embeddings.weight", embeddings.weight, tuple(new.embeddings.weight.shape), what)
        for name, projection in projections.items():
            checks.shape(f"{name}.weight", projection.weight, (num_heads * head_dim, dim), what)
        new.embeddings, new.norm, new.key_proj, new.query_proj = embeddings, norm or new.norm, key_proj, query_proj
        new.training = embeddings.training
        return new.to(embeddings.weight.device)

    @property
    def default_scale(self) -> float:  # type: ignore[override]
        """`1 / √(3 · head_dim)`, or with 2 in place of 3 if one projection is None."""
        products = 1 + (self.key_proj is not None) + (self.query_proj is not None)
        return 1 / math.sqrt(products * self.head_dim)

    def score_terms(
        self, q: Tensor, k: Tensor, positions: Tensor | None, q_positions: Tensor | None
    ) -> list[ScoreTerm]:
        checks.heads(q, type(self).__name__, num_heads=self.num_heads, head_dim=self.head_dim)
        vectors = nn.functional.dropout(self.norm(self.embeddings.weight), self.dropout, self.training)
        rows = self.get_constant("_rows", q.device)
        terms: list[ScoreTerm] = []
        for tokens, projection, of_keys in ((q, self.key_proj, False), (k, self.query_proj, True)):
            if projection is not None:
                table = projection(vectors).index_select(0, rows).view(-1, self.num_heads, self.head_dim)
                terms.append(Lookup(tokens, table.transpose(0, 1), -(len(rows) // 2), of_keys))
        return terms

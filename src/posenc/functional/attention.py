"""Attention that lines its queries up with a KV cache, and takes masks, documents and a relative bias."""

from collections.abc import Sequence

import torch
from torch import Tensor

from posenc import checks
from posenc._ops import attention
from posenc._ops.attention import AttentionOptions, Bias
from posenc.functional._arguments import per_token


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor | None = None,
    *,
    bias: Bias | None = None,
    weights: Sequence[Tensor] = (),
    causal: bool = False,
    mask: Tensor | None = None,
    documents: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    dense_bias: Tensor | None = None,
) -> Tensor:
    """`softmax(q·kᵀ · scale + bias) · v`. See `Encoding.attend`.

    Args:
        bias: a function like `RelativeBias.at`.
        weights: every tensor that `bias` reads and that needs a gradient.
        dense_bias: the `bias` of `Encoding.attend`.
    """
    is_bare = bias is None and mask is None and documents is None and dense_bias is None
    if is_bare and isinstance(q, Tensor) and q.is_nested and not causal:
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=dropout, scale=scale)
    _check_shapes(q, k, v)
    if (checks.flag("causal", causal) or documents is not None or bias is not None) and q.shape[2] > k.shape[2]:
        raise ValueError(
            f"the queries are the last of the keys, but there are {q.shape[2]} queries and {k.shape[2]} keys; "
            "cross-attention takes no causal, documents or bias"
        )
    if positions is not None:
        positions = per_token("positions (one for each key)", checks.positions(positions), k, 2, False)[..., 0]
    if documents is not None:
        documents = per_token("documents (one for each key)", checks.integers("documents", documents), k, 2, False)
        documents = documents[..., 0]
    if mask is not None:
        mask = _four_axes(mask, q, k)
    if dense_bias is not None:
        dense_bias = checks.floats("bias", dense_bias)[(None,) * (4 - dense_bias.ndim)]
    scale = None if scale is None else checks.number("scale", scale)
    dropout = checks.probability("dropout", dropout) if dropout != 0 else 0.0
    return attention.attend(
        q, k, v, AttentionOptions(causal, mask, documents, positions, bias, tuple(weights), scale, dropout, dense_bias)
    )


def _check_shapes(q: Tensor, k: Tensor, v: Tensor) -> None:
    a, b, c = checks.floats("q", q).shape, checks.floats("k", k).shape, checks.floats("v", v).shape
    if not len(a) == len(b) == len(c) == 4:
        problem = "each must be (batch, heads, seq, head_dim)"
    elif a[0] != b[0] or a[3] != b[3]:
        problem = "q and k must have the same batch and head_dim"
    elif b[0] != c[0] or b[1] != c[1] or b[2] != c[2]:
        problem = "k and v must have the same batch, heads and seq"
    elif b[1] == 0 or a[1] == 0 or a[1] % b[1]:
        problem = "the heads of q (axis 1) must be a multiple of those of k"
    else:
        return
    raise ValueError(f"q, k and v have shapes {tuple(a)}, {tuple(b)} and {tuple(c)}; {problem}")


def _four_axes(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    if checks.tensor("mask", mask).dtype != torch.bool:
        raise TypeError(
            f"mask must be boolean, True where attention is allowed, but has dtype {mask.dtype}; "
            "use mask.bool() for a tokenizer's mask, or mask == 0 for an additive one"
        )
    full, keys = mask, k.shape[2]
    if mask.ndim in (1, 2):
        full = mask[None, None, None] if mask.ndim == 1 else mask[:, None, None]
    if (
        full.ndim != 4
        or full.shape[3] != keys
        or any(full.shape[i] != 1 and full.shape[i] != q.shape[i] for i in range(3))
    ):
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}, but must be (batch, keys) = {(q.shape[0], keys)} or (batch, heads, "
            f"queries, keys) = {(*q.shape[:3], keys)}, with 1 for a shared axis; "
            "a (queries, keys) mask is mask[None, None]"
        )
    return full.to(q.device)

"""What `nn.MultiheadAttention` computes, with a scheme's `rotate` and `attend` in the middle."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from posenc import Compose, Encoding, RelativeBias, checks


def self_attention(
    layer: Any,
    encoding: Encoding,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Where there are fewer queries than keys, they are the last of them."""
    is_batched = checks.floats("query", query).ndim == 3
    q, k, v = (x.unflatten(-1, (layer.num_heads, -1)) for x in _projections(layer, query, key, value))
    if not is_batched:
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    else:
        q, k, v = (x.transpose(1, 2) if layer.batch_first else x.permute(1, 2, 0, 3) for x in (q, k, v))
    q, k = _rotated(encoding, q, k)

    if is_causal and key_padding_mask is None and not need_weights and q.shape[2] == k.shape[2]:
        attn_mask = None  # torch takes the hint on trust here too
    bias = _additive_mask(attn_mask, key_padding_mask, q, k.shape[2])
    causal = bool(is_causal) and attn_mask is None
    dropout = layer.dropout if layer.training else 0.0
    weights = None
    lends_mode = bool(dropout) and not encoding.training  # layers share the scheme, and each follows its own mode
    if lends_mode:
        encoding.train()
    try:
        if need_weights:
            weights = _weights(encoding, q, k, bias, causal, dropout)
            out = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            out = encoding.attend(q, k, v, causal=causal, dropout=dropout, bias=bias)
    finally:
        if lends_mode:
            encoding.eval()

    out = layer.out_proj(
        (out.transpose(1, 2) if layer.batch_first or not is_batched else out.permute(2, 0, 1, 3)).flatten(2)
    )
    return (out, weights) if is_batched else (out[0], None if weights is None else weights[0])


def _rotated(encoding: Encoding, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    earlier = k.shape[2] - q.shape[2]
    if earlier < 0:
        raise ValueError(
            f"self-attention got {q.shape[2]} queries but only {k.shape[2]} keys; "
            "if this module is cross-attention, give attach its path in cross_attention="
        )
    if earlier == 0:
        return encoding.rotate(q, k)
    q, k = encoding.rotate(nn.functional.pad(q, (0, 0, earlier, 0)), k)
    return q[:, :, earlier:], k


def _projections(layer: Any, query: Tensor, key: Tensor, value: Tensor) -> Any:
    if layer.in_proj_weight is None:
        weights = layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight
    elif query is key and key is value:
        return nn.functional.linear(query, layer.in_proj_weight, layer.in_proj_bias).chunk(3, -1)
    else:
        weights = layer.in_proj_weight.chunk(3)
    biases = [None] * 3 if layer.in_proj_bias is None else layer.in_proj_bias.chunk(3)
    return [nn.functional.linear(*operands) for operands in zip((query, key, value), weights, biases, strict=True)]


def _additive_mask(attn_mask: Tensor | None, key_padding_mask: Tensor | None, q: Tensor, keys: int) -> Tensor | None:
    """torch's two masks as one term for the scores. In its boolean masks, True means not allowed."""
    batch, heads, queries, _ = q.shape
    terms = []
    if attn_mask is not None:
        if attn_mask.shape != ((queries, keys) if attn_mask.ndim == 2 else (batch * heads, queries, keys)):
            raise ValueError(
                f"attn_mask has shape {tuple(attn_mask.shape)}, but must be {(queries, keys)} "
                f"or {(batch * heads, queries, keys)}"
            )
        terms.append(attn_mask if attn_mask.ndim == 2 else attn_mask.unflatten(0, (batch, heads)))
    if key_padding_mask is not None:
        if torch.atleast_2d(key_padding_mask).shape != (batch, keys):
            raise ValueError(f"key_padding_mask has shape {tuple(key_padding_mask.shape)}, but must be {(batch, keys)}")
        terms.append(key_padding_mask.reshape(batch, 1, 1, keys))
    if any(term.dtype != torch.bool and not term.is_floating_point() for term in terms):
        raise TypeError("attn_mask and key_padding_mask must be boolean or floats, as for torch; use mask.bool()")
    terms = [q.new_zeros(t.shape).masked_fill(t, -math.inf) if t.dtype == torch.bool else t for t in terms]
    return sum(terms[1:], terms[0]) if terms else None


def _weights(encoding: Encoding, q: Tensor, k: Tensor, bias: Tensor | None, causal: bool, dropout: float) -> Tensor:
    parts = encoding.parts if isinstance(encoding, Compose) else [encoding]
    queries, keys = q.shape[2], k.shape[2]
    if not all(map(_has_only_a_relative_bias, parts)):
        one_hot = torch.eye(keys, dtype=q.dtype, device=q.device).expand(*q.shape[:2], -1, -1)
        return encoding.attend(q, k, one_hot, causal=causal, dropout=dropout, bias=bias)
    scores = (q * q.shape[-1] ** -0.5 @ k.mT).to(torch.promote_types(q.dtype, torch.float32))
    for part in parts:
        if isinstance(part, RelativeBias):
            scores = scores + part.bias(queries, keys, dtype=scores.dtype, device=q.device)
    if bias is not None:
        scores = scores + bias
    if causal:
        scores = scores + torch.full((queries, keys), -math.inf, device=q.device).triu(1 + keys - queries)
    is_blind = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
    return torch.dropout(weights.to(q.dtype), dropout, True)


def _has_only_a_relative_bias(part: Encoding) -> bool:
    """Or does nothing at all in `attend`."""
    kind = type(part)
    return kind.attend is Encoding.attend and kind.score_terms in (Encoding.score_terms, RelativeBias.score_terms)

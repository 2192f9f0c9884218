"""Attention in plain operations, to stand in for the fused kernels and FlexAttention, which hide their softmax."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from posenc._ops.torch_compat import FLEX_RESULTS


def fused_weights(arguments: dict[str, Any]) -> Tensor:
    """The attention weights, from the arguments of any of SDPA's kernels."""
    scores = _scores(arguments["query"], arguments["key"], arguments.get("scale"))
    mask = arguments.get("attn_mask", arguments.get("attn_bias"))
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if arguments.get("is_causal"):
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], device=scores.device).triu(1) > 0, -math.inf)
    return scores.softmax(-1)


class DenseFlexAttention(TorchFunctionMode):
    """No dispatch mode can run FlexAttention's operator."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "flex_attention" and len(args) > 5:
            return _flex_attention(*args[:6])[:FLEX_RESULTS]
        return func(*args, **(kwargs or {}))


def _flex_attention(q: Tensor, k: Tensor, v: Tensor, score_mod: Any, block_mask: Any, scale: float) -> Any:
    scores = _scores(q, k, scale).to(torch.promote_types(q.dtype, torch.float32))
    indices = torch.meshgrid(*(torch.arange(size, device=q.device) for size in scores.shape), indexing="ij")
    scores = score_mod(scores, *indices).masked_fill(~block_mask[-1](*indices), -math.inf)
    out = scores.softmax(-1).nan_to_num(0).to(v.dtype) @ _for_each_head(v, q)
    return out, scores.detach().logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)


def _scores(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    return q @ _for_each_head(k, q).mT * (q.shape[-1] ** -0.5 if scale is None else scale)


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    return x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) if q.ndim > 2 else x

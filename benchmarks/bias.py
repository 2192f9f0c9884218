"""Causal attention with a relative bias: 8 heads of width 64, float32."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import posenc
from benchmarks.timing import Races, Work, print_races

HEADS = 8


def inputs(queries: int, keys: int) -> list[Tensor]:
    return [torch.randn(1, HEADS, length, 64) for length in (queries, keys, keys)]


def scheme(name: str) -> posenc.Encoding:
    return posenc.build(name, dim=HEADS * 64, num_heads=HEADS, causal=True)


def dense(name: str, q: Tensor, k: Tensor, v: Tensor, *, cached: bool) -> Work:
    """The bias from x-transformers, then a causal mask and SDPA. It can keep ALiBi's from one call to the next."""
    from x_transformers.x_transformers import AlibiPositionalBias, RelativePositionBias

    module = AlibiPositionalBias(HEADS) if name == "alibi" else RelativePositionBias(1.0, causal=True, heads=HEADS)
    queries, keys = q.shape[2], k.shape[2]

    def work() -> Tensor:
        if name == "alibi" and not cached:
            module.bias = None
        bias = module(queries, keys)[None]
        if queries > 1:
            bias = bias.masked_fill(torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1), -math.inf)
        return scaled_dot_product_attention(q, k, v, bias)

    return work


def flex(name: str, q: Tensor, k: Tensor, v: Tensor) -> Work:
    length, slopes = q.shape[2], posenc.ALiBi(HEADS).slopes
    blocks = create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length, device="cpu")
    by_hand = lambda score, b, h, i, j: score + slopes[h] * (j - i)  # noqa: E731
    score_mod = by_hand if name == "alibi" else scheme(name).score_mod(length, length)
    return partial(torch.compile(flex_attention, dynamic=False), q, k, v, score_mod, blocks)


def ready(name: str, q: Tensor, k: Tensor, v: Tensor) -> Work:
    """SDPA alone, on a bias that is made and masked beforehand."""
    queries, keys = q.shape[2], k.shape[2]
    is_later = torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)
    bias = scheme(name).bias(queries, keys).masked_fill(is_later, -math.inf)  # type: ignore[operator]
    return partial(scaled_dot_product_attention, q, k, v, bias[None])


def forwards() -> Races:
    for name in ("alibi", "t5"):
        for queries, keys in ((4096, 4096), (64, 64), (1, 64), (1, 4096)):
            q, k, v = inputs(queries, keys)
            contenders = {
                "posenc": partial(scheme(name).attend, q, k, v, causal=True),
                "plain SDPA": partial(scaled_dot_product_attention, q, k, v, is_causal=queries > 1),
                "SDPA, bias ready": ready(name, q, k, v),
                "x-transformers": dense(name, q, k, v, cached=False),
            }
            if name == "alibi":
                contenders["the same, cached"] = dense(name, q, k, v, cached=True)
            if queries == 4096:
                contenders["compiled FlexAttention"] = flex(name, q, k, v)
            yield f"{name}, {keys:,} {'tokens' if queries > 1 else 'keys, one decode step'}", contenders


@torch.no_grad()
def main() -> None:
    print_races("Forward", forwards())

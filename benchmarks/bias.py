"""Causal attention with a relative bias: 8 heads of width 64, float32."""

import math
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import posenc
from benchmarks.timing import Races, Work, duration, footprint, print_races, print_table, race
from posenc.lab.comparison import Settings, compare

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


def trained_activations(length: int) -> list[Tensor]:
    """q, k and v of the last layer of a model that `compare` trains, on held-out text in pieces of 4,096 bytes."""
    seen: list[Tensor] = []

    class Recording(posenc.ALiBi):
        def attend(self, q: Tensor, k: Tensor, v: Tensor, *arguments: Any, **options: Any) -> Tensor:
            if q.shape[2] == 4096:
                seen.append(torch.stack((q, k, v)))
            return super().attend(q, k, v, *arguments, **options)

    settings = Settings(steps=400, length=512, batch_size=2, dim=512, num_heads=HEADS, learning_rate=1e-3, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        compare(output=folder, schemes={"alibi": lambda: Recording(HEADS)}, settings=settings)
    pieces = torch.cat(seen[settings.num_layers - 1 :: settings.num_layers], 1)
    return list(torch.cat(pieces.unbind(1), 2)[:, None, :, :length].contiguous())


def both_passes(attend: Callable[..., Tensor], qkv: list[Tensor], backward: bool) -> None:
    with torch.set_grad_enabled(backward):
        out = attend(*(x.detach().requires_grad_(backward) for x in qkv))
    if backward:
        out.backward(qkv[0])


def print_long_calls() -> None:
    trained, rows = trained_activations(16384), []
    for length, backward in ((4096, False), (4096, True), (16384, False), (16384, True)):
        random, real = inputs(length, length), [x[:, :, :length].contiguous() for x in trained]
        gentle = posenc.ALiBi(HEADS, slopes=[25 / length] * HEADS)  # the bounds are computed, and skip nothing
        calls = {
            "plain SDPA": (partial(scaled_dot_product_attention, is_causal=True), random),
            "ALiBi": (partial(scheme("alibi").attend, causal=True), random),
            "ALiBi, trained": (partial(scheme("alibi").attend, causal=True), real),
            "ALiBi, worst case": (partial(gentle.attend, causal=True), random),
            "T5": (partial(scheme("t5").attend, causal=True), random),
            "window of 512": (partial(scheme("none").attend, causal=True, window=512), random),
        }
        times = race({name: partial(both_passes, *call, backward) for name, call in calls.items()}, fewest=3)
        plain = times.pop("plain SDPA")
        label = f"{length:,} tokens, forward{' and backward' * backward}"
        rows.append([label, duration(plain), *(f"{seconds / plain:.2f}" for seconds in times.values())])
    print_table(["Time ÷ plain SDPA's", "plain SDPA", *times], rows)


def long_call(name: str, length: int, backward: bool, is_compiled: bool) -> Work:
    attend = partial(scheme(name).attend, causal=True)
    attend = torch.compile(attend, fullgraph=True) if is_compiled else attend  # type: ignore[assignment]
    for shorter in (1300, 1400):  # these load the code, and compile the graph, that the real call needs
        both_passes(attend, inputs(shorter, shorter), backward)
    return partial(both_passes, attend, inputs(length, length), backward)


def print_memory() -> None:
    columns = {
        "4,096, compiled": (4096, False, True),
        "16,384, compiled": (16384, False, True),
        "16,384": (16384, False, False),
        "8,192 with backward": (8192, True, False),
        "16,384 with backward": (16384, True, False),
        "the same, compiled": (16384, True, True),
    }
    rows = [
        [name, *(f"{footprint(long_call, name, *column)[1]:.0f} MB" for column in columns.values())]
        for name in ("none", "alibi", "t5")
    ]
    print_table(["Memory beyond the inputs", *columns], rows)


def main() -> None:
    with torch.no_grad():
        print_races("Forward", forwards())
    print_long_calls()
    print_memory()

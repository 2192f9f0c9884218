"""The time and memory of long causal attention: 8 heads of width 64, float32."""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import posenc
from benchmarks.bias import HEADS, inputs, scheme
from benchmarks.timing import Work, duration, footprint, print_table, race
from posenc.lab.comparison import Settings, compare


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
    pe = posenc.ReRoPE(posenc.Rotary(64), window=1024) if name == "rerope" else scheme(name)
    attend = partial(pe.attend, causal=True)
    attend = torch.compile(attend, fullgraph=True) if is_compiled else attend  # type: ignore[assignment]
    for shorter in (1300, 1400):  # these load the code, and compile the graph, that the real call needs
        both_passes(attend, inputs(shorter, shorter), backward)
    return partial(both_passes, attend, inputs(length, length), backward)


def print_memory() -> None:
    columns = {
        "8,192 tokens": (8192, False, False),
        "16,384": (16384, False, False),
        "16,384, compiled": (16384, False, True),
        "16,384 with backward": (16384, True, False),
    }
    rows = [
        [name, *(f"{footprint(long_call, name, *column)[1]:.0f} MB" for column in columns.values())]
        for name in ("none", "alibi", "t5", "rerope")
    ]
    print_table(["Memory beyond the inputs", *columns], rows)


def main() -> None:
    print_long_calls()
    print_memory()

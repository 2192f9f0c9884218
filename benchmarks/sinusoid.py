"""The sinusoid at width 512 in float32, beside the tutorial module and the positional-encodings package."""

from functools import partial

import torch
from positional_encodings.torch_encodings import PositionalEncoding1D, PositionalEncoding2D, Summer

import posenc
from benchmarks.peers import Tutorial
from benchmarks.timing import Races, Work, duration, footprint, print_races, print_table

DIM = 512
SHAPES = (1, 512), (1, 4096), (8, 512), (32, 128)


def tables() -> Races:
    for rows in (5000, 100_000):
        like = torch.empty(1, rows, DIM)
        yield (
            f"{rows:,} rows",
            {
                "posenc": lambda rows=rows: posenc.Sinusoidal(DIM).table(rows),
                "tutorial": partial(Tutorial, DIM, rows),
                "positional-encodings": lambda like=like: PositionalEncoding1D(DIM)(like),
                "allocate and fill": partial(torch.ones, rows, DIM),
            },
        )


def forwards() -> Races:
    pe, tutorial, x = posenc.Sinusoidal(DIM), Tutorial(DIM), torch.randn(1, 1, DIM)
    yield (
        "one token at an offset",
        {"posenc": partial(pe, x, offset=1000), "tutorial": partial(tutorial, x, offset=1000), "copy": x.clone},
    )
    for shape in SHAPES:
        x = torch.randn(*shape, DIM)
        yield (
            str(shape),
            {
                "posenc": partial(pe, x),
                "tutorial": partial(tutorial, x),
                "positional-encodings": partial(Summer(PositionalEncoding1D(DIM)), x),
                "copy": x.clone,
            },
        )
    x = torch.randn(8, 512, DIM).bfloat16()
    yield (
        "(8, 512), bfloat16",
        {"posenc": partial(pe, x), "tutorial": partial(Tutorial(DIM).bfloat16(), x), "copy": x.clone},
    )


def compiled_forwards() -> Races:
    cases = [(shape, "fixed") for shape in SHAPES]
    cases += [(shape, length) for length in ("up to 4,096", "unbounded") for shape in ((1, 512), (8, 512))]
    for shape, length in cases:
        torch.compiler.reset()
        x = torch.randn(*shape, DIM)
        if length == "up to 4,096":
            torch._dynamo.mark_dynamic(x, 1, min=2, max=4096)
        elif length == "unbounded":
            torch._dynamo.maybe_mark_dynamic(x, 1)
        modules = {"posenc": posenc.Sinusoidal(DIM), "tutorial": Tutorial(DIM)}
        compiled = {name: partial(torch.compile(module, fullgraph=True), x) for name, module in modules.items()}
        yield f"{shape}, length {length}", {**compiled, "copy": x.clone}


def maps() -> Races:
    for shape in ((1, 32, 48, 256), (8, 32, 48, 256)):
        x, peer = torch.randn(shape), PositionalEncoding2D(shape[-1])

        def uncached(x: torch.Tensor = x, peer: PositionalEncoding2D = peer) -> torch.Tensor:
            peer.cached_penc = None
            return x + peer(x)

        yield (
            str(shape),
            {
                "posenc": partial(posenc.SinusoidalGrid.preset("positional_encodings", shape[-1]), x),
                "positional-encodings, new shape": uncached,
                "the same, cached": partial(Summer(PositionalEncoding2D(shape[-1])), x),
                "copy": x.clone,
            },
        )


def long_forward(backend: str, length: int) -> Work:
    posenc.set_backend(backend)
    pe, x = posenc.Sinusoidal(DIM), torch.ones(1, length, DIM)
    pe(x[:, :64])
    return partial(pe, x)


def main() -> None:
    for backend in ("auto", "reference"):
        with posenc.use_backend(backend):
            print_races(f"Forward (batch, seq), {backend}", forwards())
            print_races(f"2D forward, {backend}", maps())
            print_races(f"Module and table, {backend}", tables())
    print_races("Forward, both compiled", compiled_forwards())
    rows = []
    for backend in ("auto", "reference"):
        for length in (250_000, 1_000_000):
            seconds, megabytes = footprint(long_forward, backend, length)
            rows.append(
                [f"{length:,} tokens, {backend}", duration(seconds), f"{round(megabytes - length * DIM * 4e-6)} MB"]
            )
    print_table(["Long forward", "time", "memory beyond input and output"], rows)

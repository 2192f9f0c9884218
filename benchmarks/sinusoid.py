"""The sinusoid at width 512 in float32, beside the tutorial module and the positional-encodings package."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from positional_encodings.torch_encodings import PositionalEncoding1D, PositionalEncoding2D, Summer

import posenc
from benchmarks.timing import Work, duration, footprint, print_races, print_table

DIM = 512
Races = Iterator[tuple[str, dict[str, Work]]]


class Tutorial(torch.nn.Module):
    """The usual design: a float32 table in a buffer, sliced and added."""

    def __init__(self, dim: int, rows: int = 5000) -> None:
        super().__init__()
        index = torch.arange(rows, dtype=torch.float32)[:, None]
        rates = torch.exp(torch.arange(0, dim, 2) * (-math.log(10000) / dim))
        table = torch.zeros(rows, dim)
        table[:, 0::2], table[:, 1::2] = torch.sin(index * rates), torch.cos(index * rates)
        self.register_buffer("pe", table[None])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.pe[:, : x.size(1)]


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
    for shape in ((1, 1), (1, 512), (1, 4096), (8, 512), (32, 128)):
        x = torch.randn(*shape, DIM)
        yield (
            str(shape),
            {
                "posenc": partial(posenc.Sinusoidal(DIM), x),
                "tutorial": partial(Tutorial(DIM), x),
                "positional-encodings": partial(Summer(PositionalEncoding1D(DIM)), x),
                "copy": x.clone,
            },
        )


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
    for backend in ("cpu", "reference"):
        with posenc.use_backend(backend):
            print_races(f"Module and table, {backend}", tables())
            print_races(f"Forward (batch, seq), {backend}", forwards())
    print_races("2D forward", maps())
    rows = []
    for backend in ("cpu", "reference"):
        for length in (250_000, 1_000_000):
            seconds, megabytes = footprint(long_forward, backend, length)
            rows.append(
                [f"{length:,} tokens, {backend}", duration(seconds), f"{round(megabytes - length * DIM * 4e-6)} MB"]
            )
    print_table(["Long forward", "time", "memory beyond input and output"], rows)

"""The charts of why an encoding should be bounded."""

from collections.abc import Mapping
from itertools import cycle

import torch

import posenc
from posenc import checks
from posenc.plot.charts import COLORS, Chart, Line, LineChart
from posenc.plot.tables import Source, as_table

OUTPUTS = 64  # of the linear layer


@torch.no_grad()
def bounds(encodings: Source | Mapping[str, Source] | None, length: int, dim: int) -> list[Chart]:
    encodings = {"sinusoid": posenc.Sinusoidal(dim)} if encodings is None else encodings
    named = encodings if isinstance(encodings, Mapping) else {type(encodings).__name__: encodings}
    length = checks.integer("length", length, 1, 2**32)
    counts = (length ** torch.linspace(0, 1, 80, dtype=torch.float64)).round().long().unique()
    inputs, gradients = [], []
    colors = cycle((COLORS[1], COLORS[0], *COLORS[2:]))  # the index column is the red one
    for (name, source), color in zip({"index column": posenc.IndexColumn(), **named}.items(), colors, strict=False):
        encoding = source if isinstance(source, posenc.Encoding) else posenc.Learned.from_weight(as_table(source))
        reached = counts[counts <= getattr(encoding, "max_length", length)]
        width = getattr(encoding, "dim", dim)
        random = torch.Generator().manual_seed(0)
        token, target = torch.randn(2, width, generator=random, dtype=torch.float64)
        device = next(encoding.parameters(), token).device
        x = encoding.embed(token.expand(len(reached), -1).to(device), reached - 1).cpu()
        weight = (torch.rand(x.shape[1], OUTPUTS, generator=random, dtype=torch.float64) * 2 - 1) / x.shape[1] ** 0.5
        errors = x @ weight - target[torch.arange(OUTPUTS) % width]
        inputs.append(Line(name, reached, x.norm(dim=1), color))
        # For one token, the gradient of the mean squared error is the outer product of its errors and its input.
        gradients.append(Line(name, reached, errors.norm(dim=1) * x.norm(dim=1) * 2 / OUTPUTS, color))
    return [
        LineChart("What the model is given", "position, from 1", "norm of the input", inputs, True, True),
        LineChart("What its first layer gets back", "position, from 1", "norm of the gradient", gradients, True, True),
    ]

"""Why an encoding should be bounded."""

from collections.abc import Mapping, Sequence

import torch

import posenc
from posenc import _checks
from posenc.plot._canvas import COLORS, Axes, Figure, figure_of, panels
from posenc.plot.tables import Source, as_table


def bounds(
    encodings: Source | Mapping[str, Source] | None = None,
    length: int = 100_000,
    *,
    dim: int = 64,
    ax: Axes | Sequence[Axes] | None = None,
) -> Figure:
    """The size of a model's input, and of its first layer's gradient, against position.

    One standard-normal embedding goes through `embed` and a freshly initialised linear layer, with a squared error
    against a fixed target. `encodings`, the sinusoid by default, are shown beside the index column.

    Examples:
        >>> len(bounds().axes)
        2
    """
    sizes, *others = panels(ax, 2)
    encodings = {"sinusoid": posenc.Sinusoidal(dim)} if encodings is None else encodings
    named = encodings if isinstance(encodings, Mapping) else {type(encodings).__name__: encodings}
    length = _checks.integer("length", length, 1, 2**32)
    counts = (length ** torch.linspace(0, 1, 80, dtype=torch.float64)).round().long().unique()
    for n, (name, source) in enumerate({"index column": posenc.IndexColumn(), **named}.items()):
        encoding = source if isinstance(source, posenc.Encoding) else posenc.Learned.from_weight(as_table(source))
        reached = counts[counts <= getattr(encoding, "max_length", length)]
        random, width = torch.Generator().manual_seed(0), getattr(encoding, "dim", dim)
        token, target = torch.randn(2, width, generator=random, dtype=torch.float64)
        device = next(encoding.parameters(), token).device
        with torch.no_grad():
            x = encoding.embed(token.expand(len(reached), -1).to(device), reached - 1).cpu()
        weight = (torch.rand(x.shape[1], 64, generator=random, dtype=torch.float64) * 2 - 1) / x.shape[1] ** 0.5
        errors = x @ weight - target[torch.arange(64) % width]
        # For one token the gradient of the mean squared error is the outer product of 2 · error / 64 and the input.
        curves = x.norm(dim=1), errors.norm(dim=1) * x.norm(dim=1) * 2 / 64
        for axes, curve in zip((sizes, *others), curves, strict=False):
            axes.loglog(reached, curve, color=COLORS[(n + 1) % 2 if n < 2 else n % len(COLORS)], label=name)
    sizes.set(xlabel="position, from 1", ylabel="norm of the input", title="What the model is given")
    sizes.legend()
    for gradients in others:
        gradients.set(xlabel="position, from 1", ylabel="norm of the gradient", title="What its first layer gets back")
    return figure_of(sizes)

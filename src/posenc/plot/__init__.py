"""Pictures of encodings. Each function draws on `ax` if one is given, and returns the matplotlib figure.

A plot of two panels takes two axes, or one for its first panel alone.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import posenc
from posenc.plot import grids, growth, relative, subjects, tables
from posenc.plot.figures import Axes, Figure, display, draw, save

__all__ = [
    "biases",
    "bounds",
    "heatmap",
    "patch_similarity",
    "save",
    "scores",
    "show",
    "similarity",
    "wavelengths",
    "waves",
]


def show(thing: Any, *, ax: Axes = None) -> "Figure":
    """Draw any encoding, a `(length, dim)` table, or an audit or one of its findings, with the plots that suit it.

    Without `ax` it opens a window where there is a screen. In a notebook, make it the last line of a cell.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> show(posenc.ALiBi(4), ax=Figure().subplots()).axes[0].get_title()
        'ALiBi'
    """
    charts = subjects.charts(thing)
    return display(charts) if ax is None else draw(charts, ax)


def heatmap(source: tables.Source, length: int | None = None, *, ax: Axes = None) -> "Figure":
    """Position by channel. Long or wide tables are sampled at even steps, which the axis label then says.

    Examples:
        >>> heatmap(posenc.Sinusoidal(64)).axes[0].get_xlabel()
        'channel'
    """
    return draw(tables.heatmap(source, length), ax)


def waves(
    source: tables.Source, length: int | None = None, *, channels: Sequence[int] | None = None, ax: Axes = None
) -> "Figure":
    """Chosen channels against position, and the first two against each other.

    A sine takes each value twice a turn; with its cosine it marks one point on a circle. By default the channels are
    the sine and cosine that turn about twice over `length`, and a slower sine that tells those turns apart.
    """
    return draw(tables.waves(source, length, channels), ax)


def similarity(source: tables.Source, length: int | None = None, *, ax: Axes = None) -> "Figure":
    """The cosine similarity of every two positions, and its mean and range against their distance."""
    return draw(tables.similarity(source, length), ax)


def bounds(
    encodings: tables.Source | Mapping[str, tables.Source] | None = None,
    length: int = 100_000,
    *,
    dim: int = 64,
    ax: Axes = None,
) -> "Figure":
    """The size of a model's input, and of its first layer's gradient, against position.

    One standard-normal embedding goes through `embed` and a freshly initialised linear layer, with a squared error
    against a fixed target. `encodings`, the sinusoid by default, are shown beside the index column.
    """
    return draw(growth.bounds(encodings, length, dim), ax)


def wavelengths(
    ropes: relative.Rotaries, *, trained_length: int | None = None, length: int | None = None, ax: Axes = None
) -> "Figure":
    """The wavelength of each pair, against the trained length. A pair above that line never made a full turn.

    Args:
        trained_length: by default the `original_length` of a rule that has one.
        length: the sequence length for rules that depend on it; by default `factor · original_length`.
    """
    return draw(relative.wavelengths(ropes, trained_length, length), ax)


def scores(ropes: relative.Rotaries, length: int = 2048, *, ax: Axes = None) -> "Figure":
    """The score of a query with an identical key, against their distance, as a share of the score without rotation."""
    return draw(relative.scores(ropes, length), ax)


def biases(encoding: posenc.RelativeBias, length: int = 200, *, ax: Axes = None) -> "Figure":
    """Each head's bias against the distance from query to key, out to `length` on both sides."""
    return draw(relative.biases(encoding, length), ax)


def patch_similarity(
    encoding: posenc.Encoding,
    shape: Sequence[int] | None = None,
    *,
    patch: Sequence[int] | None = None,
    ax: Axes = None,
) -> "Figure":
    """The cosine similarity of one patch's vector to that of every other, as in the ViT paper.

    Args:
        shape: `(height, width)`; by default that of a `LearnedGrid`, or 14 by 14. With more axes, the others are at 0.
        patch: `(row, column)`; by default the centre.
    """
    return draw(grids.patch_similarity(encoding, shape, patch), ax)

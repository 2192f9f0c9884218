"""Pictures of position vectors: from an encoding, or from a `(length, dim)` table."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import posenc
from posenc import _checks
from posenc.plot._canvas import COLORS, Axes, Figure, figure_of, panels, show_signed, spread

#: An encoding with position vectors (for `Rotary`, its cosines and sines), or a tensor, array or `nn.Embedding`.
Source = posenc.Encoding | Tensor | Any


def heatmap(source: Source, length: int | None = None, *, ax: Axes | None = None) -> Figure:
    """Position by channel. Long or wide tables are sampled at even steps, which the axis label then says.

    Examples:
        >>> heatmap(posenc.Sinusoidal(64)).axes[0].get_xlabel()
        'channel'
    """
    (axes,) = panels(ax)
    positions, note = spread(_length(source, length), 512)
    rows = _vectors(source, positions)
    channels, channel_note = spread(rows.shape[1], 1024)
    show_signed(axes, rows[:, channels], positions, channels, "value")
    axes.set(xlabel="channel" + channel_note, ylabel="position" + note, title="The vector of each position")
    return figure_of(axes)


def waves(
    source: Source,
    length: int | None = None,
    *,
    channels: Sequence[int] | None = None,
    ax: Axes | Sequence[Axes] | None = None,
) -> Figure:
    """Chosen channels against position, and the first two against each other.

    A sine takes each value twice a turn; with its cosine it marks one point on a circle. By default the channels are
    the sine and cosine that turn about twice over `length`, and a slower sine that tells those turns apart.
    """
    length = _length(source, length)
    positions, note = spread(length, 2048)
    rows = _vectors(source, positions)
    chosen = _telling_channels(source, length, rows.shape[1]) if channels is None else channels
    chosen = [_checks.integer("each channel", channel, 0, rows.shape[1] - 1) for channel in chosen]
    if not chosen:
        raise ValueError("channels is empty; name at least one")
    along, *others = panels(ax, min(len(chosen), 2))
    for n, channel in enumerate(chosen):
        along.plot(positions, rows[:, channel], color=COLORS[n % len(COLORS)], label=f"channel {channel}")
    along.set(xlabel="position" + note, ylabel="value", title="One channel takes the same value again and again")
    along.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=4, frameon=False)

    first, second = rows[:, chosen[0]], rows[:, chosen[min(1, len(chosen) - 1)]]
    twins = _twins(first, second)
    along.plot(positions[twins], first[twins], "o--", color="black")
    for against in others:
        dots = against.scatter(first, second, c=positions, s=14, cmap="viridis")
        against.plot(first[twins], second[twins], "o--", color="black")
        for twin in twins:
            against.annotate(f"  position {positions[twin]}", (first[twin], second[twin]), va="bottom")
        against.set(xlabel=f"channel {chosen[0]}", ylabel=f"channel {chosen[1]}", title="A second tells them apart")
        against.set_aspect("equal", "datalim")
        figure_of(against).colorbar(dots, ax=against, label="position")
    return figure_of(along)


def similarity(source: Source, length: int | None = None, *, ax: Axes | Sequence[Axes] | None = None) -> Figure:
    """The cosine similarity of every two positions, and its mean and range against their distance."""
    square, *others = panels(ax, 2)
    positions, note = spread(_length(source, length), 512)
    rows = torch.nn.functional.normalize(_vectors(source, positions), dim=1)
    cosines = rows @ rows.T
    show_signed(square, cosines, positions, positions, "cosine similarity")
    square.set(xlabel="position" + note, ylabel="position", title="How alike two positions are")
    for line in others:
        diagonals = [cosines.diagonal(n) for n in range(len(positions))]
        low, mean, high = ([float(f(d)) for d in diagonals] for f in (torch.min, torch.mean, torch.max))
        line.fill_between(positions, low, high, color=COLORS[0], alpha=0.25, linewidth=0, label="range")
        line.plot(positions, mean, color=COLORS[0], label="mean")
        line.set(xlabel="distance" + note, ylabel="cosine similarity", title="The same, against distance")
        line.legend()
    return figure_of(square)


def _length(source: Source, length: int | None) -> int:
    if length is not None:
        return _checks.integer("length", length, 1, 2**32)
    return getattr(source, "max_length", 100) if isinstance(source, posenc.Encoding) else len(as_table(source))


def as_table(source: Source) -> Tensor:
    source = source.weight if isinstance(source, torch.nn.Embedding) else source
    if not hasattr(source, "shape") and not isinstance(source, (list, tuple)):
        raise TypeError(f"give an encoding, such as posenc.Sinusoidal(64), or a table; got {_checks.describe(source)}")
    table = torch.as_tensor(source).detach()
    table = table.squeeze(0) if table.ndim == 3 else table
    if table.ndim != 2 or not table.numel():
        raise ValueError(f"a table must have shape (length, dim) and not be empty, but got {tuple(table.shape)}")
    return table


@torch.no_grad()
def _vectors(source: Source, positions: Tensor) -> Tensor:
    if not isinstance(source, posenc.Encoding):
        if positions[-1] >= len(table := as_table(source)):
            raise ValueError(
                f"position {positions[-1]} is outside the table of {len(table)} rows; use a shorter length"
            )
        return table[positions].cpu().float()
    if isinstance(source, posenc.Rotary):
        return torch.stack(source.cos_sin(positions)[::-1], -1).flatten(1).float()
    if source.axes or not callable(encode := getattr(source, "encode", None)):
        raise ValueError(
            f"{type(source).__name__} has no vector for each position along a line; "
            "plot biases for a relative bias, or patch similarity for a grid"
        )
    vectors: Tensor = encode(positions)
    return vectors.cpu().float()


def _telling_channels(source: Source, length: int, dim: int) -> list[int]:
    if not isinstance(source, (posenc.Sinusoidal, posenc.Rotary)) or dim < 2:
        return list(range(min(dim, 3)))
    turns = (source.frequencies()[: dim // 2] * length / (2 * torch.pi)).clamp(min=1e-30)
    fast, slow = (int((turns / target).log().abs().argmin()) for target in (2, 0.25))
    if isinstance(source, posenc.Rotary) or source.layout == "interleaved":
        return list(dict.fromkeys([2 * fast, 2 * fast + 1, 2 * slow]))
    return list(dict.fromkeys([fast, fast + len(source.frequencies()), slow]))


def _twins(first: Tensor, second: Tensor) -> list[int]:
    """Two early rows that agree in the first channel and differ in the second."""
    early = torch.arange(max(1, len(first) // 2))
    apart, alike = ((values[early, None] - values[early]).abs() for values in (second, first))
    return list(
        divmod(int((apart.clamp(max=float(apart.max()) / 2) - 20 * alike + first[early] / 4).argmax()), len(early))
    )

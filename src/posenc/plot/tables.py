"""The charts of position vectors: from an encoding, or from a `(length, dim)` table."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

import posenc
from posenc import checks
from posenc.plot.charts import COLORS, Chart, Heatmap, Line, LineChart, part_of, sample

#: An encoding with position vectors (for a rotary one, its cosines and sines), or a tensor, array or `nn.Embedding`.
Source = posenc.Encoding | Tensor | Any


def heatmap(source: Source, length: int | None = None) -> list[Chart]:
    source = part_of(source, (posenc.Additive, posenc.RotaryBase))
    positions, step, note = sample(_length(source, length), 512)
    rows = _rows(source, positions)
    channels, channel_step, channel_note = sample(rows.shape[1], 1024)
    labels = "The vector of each position", "channel" + channel_note, "position" + note
    return [Heatmap(*labels, rows[:, channels], steps=(step, channel_step))]


def waves(source: Source, length: int | None, channels: Sequence[int] | None) -> list[Chart]:
    source = part_of(source, (posenc.Additive, posenc.RotaryBase))
    length = _length(source, length)
    positions, _, note = sample(length, 2048)
    rows = _rows(source, positions)
    chosen = _default_channels(source, length, rows.shape[1]) if channels is None else channels
    chosen = [checks.integer("each channel", channel, 0, rows.shape[1] - 1) for channel in chosen]
    if not chosen:
        raise ValueError("channels is empty; name at least one")
    first, second = rows[:, chosen[0]], rows[:, chosen[:2][-1]]
    twins = _twins(first, second)
    lines = [Line(f"channel {n}", positions, rows[:, n], color) for n, color in zip(chosen, cycle(COLORS))]
    lines.append(Line("", positions[twins], first[twins], "black", dashed=True, marks=True))
    along = LineChart("One channel takes the same value again and again", "position" + note, "value", lines)
    if len(chosen) == 1:
        return [along]
    notes = [f"position {positions[twin]}" for twin in twins]
    link = Line("", first[twins], second[twins], "black", dashed=True, marks=True, notes=notes)
    labels = "A second tells them apart", f"channel {chosen[0]}", f"channel {chosen[1]}"
    return [along, LineChart(*labels, [Line("", first, second, positions), link])]


def similarity(source: Source, length: int | None) -> list[Chart]:
    source = part_of(source, (posenc.Additive, posenc.RotaryBase))
    positions, step, note = sample(_length(source, length), 512)
    rows = torch.nn.functional.normalize(_rows(source, positions), dim=1)
    cosines = rows @ rows.T
    diagonals = [cosines.diagonal(n) for n in range(len(positions))]
    low, mean, high = ([float(f(d)) for d in diagonals] for f in (torch.min, torch.mean, torch.max))
    line = Line("mean", positions, mean, COLORS[0], band=(low, high))
    return [
        Heatmap(
            "How alike two positions are", "position" + note, "position", cosines, "cosine similarity", (step, step)
        ),
        LineChart("The same, against distance", "distance" + note, "cosine similarity", [line]),
    ]


def _length(source: Source, length: int | None) -> int:
    if length is not None:
        return checks.integer("length", length, 1, 2**32)
    return getattr(source, "max_length", 100) if isinstance(source, posenc.Encoding) else len(as_table(source))


def as_table(source: Source) -> Tensor:
    source = source.weight if isinstance(source, torch.nn.Embedding) else source
    if not hasattr(source, "shape") and not isinstance(source, (list, tuple)):
        raise TypeError(f"give an encoding, such as posenc.Sinusoidal(64), or a table; got {checks.describe(source)}")
    table = torch.as_tensor(source).detach()
    table = table.squeeze(0 if len(table) == 1 else 1) if table.ndim == 3 else table
    if table.ndim != 2 or not table.numel():
        raise ValueError(f"a table must have shape (length, dim) and not be empty, but got {tuple(table.shape)}")
    return table


@torch.no_grad()
def vectors_at(encoding: Any, positions: Tensor) -> Tensor:
    positions = positions.to(next(encoding.parameters(), positions).device)
    if isinstance(encoding, posenc.RotaryBase):
        cos, sin = encoding.cos_sin(positions, dtype=torch.float32)
        return torch.stack((sin, cos), -1).flatten(1).cpu()
    if not hasattr(encoding, "encode"):
        raise ValueError(f"{type(encoding).__name__} has no vector for each position; for a relative bias, plot biases")
    wanted = {"dtype": torch.float32} if isinstance(encoding, posenc.Additive) else {}
    return encoding.encode(positions, **wanted).cpu().float()  # type: ignore[no-any-return]


def _rows(source: Source, positions: Tensor) -> Tensor:
    if isinstance(source, posenc.Encoding):
        if source.axes:
            raise ValueError(f"{type(source).__name__} has no vector for each position on a line; plot its patches")
        return vectors_at(source, positions)
    table = as_table(source)
    if positions[-1] >= len(table):
        raise ValueError(f"position {positions[-1]} is outside the table of {len(table)} rows; use a shorter length")
    return table[positions].cpu().float()


def _default_channels(source: Source, length: int, dim: int) -> list[int]:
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
    apart = (second[early, None] - second[early]).abs()
    mismatch = (first[early, None] - first[early]).abs()
    merit = apart.clamp(max=float(apart.max()) / 2) - 20 * mismatch + first[early] / 4
    return list(divmod(int(merit.argmax()), len(early)))

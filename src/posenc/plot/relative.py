"""The charts of the schemes that act inside attention."""

import math
from collections.abc import Iterator, Mapping
from itertools import cycle

import torch

import posenc
from posenc import checks
from posenc.plot.charts import COLORS, SEQUENTIAL, Chart, Line, LineChart, blend, part_of, sample

#: One rotary scheme, or several by the names to show in the legend.
Rotaries = posenc.RotaryBase | Mapping[str, posenc.RotaryBase]


@torch.no_grad()
def wavelengths(ropes: Rotaries, trained_length: int | None, length: int | None = None) -> list[Chart]:
    lines = []
    for name, rope, color in _labelled(ropes):
        rule = getattr(rope, "scaling", None)
        original = getattr(rule, "original_length", None)
        trained_length = trained_length or original
        reach = length or math.ceil((original or 0) * (getattr(rule, "factor", None) or 2))
        frequencies = rope.frequencies(reach)
        if type(rope).cos_sin is not posenc.RotaryBase.cos_sin:  # its angles are its own, so measure one step
            turns = torch.complex(*rope.cos_sin(torch.arange(2, device=rope.default_device), dtype=torch.float32))
            frequencies = (turns[1] / turns[0]).angle().cpu()
        periods = math.tau / frequencies.abs()  # infinite, and so not drawn, for a pair that does not rotate
        lines.append(Line(name, range(len(periods)), periods, color, marks=True))
    if trained_length is not None:
        label = f"trained length, {checks.integer('trained_length', trained_length, 1):,}"
        lines.append(Line(label, (0, max(line.x[-1] for line in lines)), [trained_length] * 2, "gray", dashed=True))
    return [LineChart("Tokens for one full turn of each pair", "pair", "wavelength in tokens", lines, log_y=True)]


@torch.no_grad()
def scores(ropes: Rotaries, length: int) -> list[Chart]:
    distances, _, note = sample(checks.integer("length", length, 1, 2**32), 2048)
    lines = []
    for name, rope, color in _labelled(ropes):
        # Averaged over directions of the vector, each pair gives its cosine and each channel left alone gives 1.
        cos, _ = rope.cos_sin(distances, length=length, dtype=torch.float32)
        rotated = 2 * rope.attention_factor * cos.sum(1)
        lines.append(Line(name, distances, (rotated + rope.head_dim - rope.rotary_dim) / rope.head_dim, color))
    return [LineChart("A query against its own copy", "distance" + note, "share of the unrotated score", lines)]


@torch.no_grad()
def biases(encoding: posenc.Encoding, length: int = 200) -> list[Chart]:
    encoding = part_of(encoding, posenc.RelativeBias)
    if not isinstance(encoding, posenc.RelativeBias):
        raise TypeError(f"{type(encoding).__name__} adds no bias to attention; use one such as ALiBi or T5Bias")
    ahead, _, note = sample(checks.integer("length", length, 1, 2**32), 1024)
    distances = torch.cat((-ahead[1:].flip(0), ahead))
    values = encoding.at(distances.to(next(encoding.parameters(), distances).device), torch.float32).cpu()
    checks.returned(f"{type(encoding).__name__}.at", values, (encoding.num_heads, len(distances)))
    heads = sample(len(values), 16)[0].tolist()
    colors = ["#" + bytes(color).hex() for color in blend(SEQUENTIAL, torch.linspace(0, 1, len(heads)).tolist())]
    lines = [Line(f"head {head}", distances, values[head], color) for head, color in zip(heads, colors, strict=True)]
    return [LineChart(type(encoding).__name__, "key position − query position" + note, "added to the score", lines)]


def _labelled(ropes: Rotaries) -> Iterator[tuple[str, posenc.RotaryBase, str]]:
    given = ropes if isinstance(ropes, Mapping) else {"": ropes}
    named = {name: part_of(rope, posenc.RotaryBase) for name, rope in given.items()}
    if not named or not all(isinstance(rope, posenc.RotaryBase) and not rope.axes for rope in named.values()):
        raise TypeError(f"this plot takes a rotary scheme on one axis, or a dict of them by name, but got {ropes!r}")
    for (name, rope), color in zip(named.items(), cycle(COLORS)):
        rule = getattr(rope, "scaling", None)
        yield name or (type(rule).__name__ if rule else "unscaled"), rope, color

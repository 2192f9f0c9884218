"""Pictures of what `inspect` and `evaluate` return."""

import math
from dataclasses import replace

import torch

from posenc import Additive, GridBias, QueryTemperature, RelativeBias, RotaryBase, Sinusoidal
from posenc.plot import grids, relative, tables
from posenc.plot.charts import COLORS, Chart, Heatmap, Line, LineChart
from posenc.plot.figures import Axes, Figure, draw
from posenc.pretrained.evaluation import SLIDING, UNCHANGED, Evaluation
from posenc.pretrained.inspection import Finding, Inspection
from posenc.pretrained.kinds.rotary.lengthening import SCALINGS

#: A method has the same colour in every picture; those of tables share the first ones.
_COLORS = dict(zip(SCALINGS, COLORS, strict=False))
_COLORS |= {"interpolate": COLORS[1], "append": COLORS[3], SLIDING: "black", UNCHANGED: COLORS[-1]}
_MOST_PANELS = 8


def encodings(found: Inspection) -> "Figure":
    """A panel for each of a model's encodings, or for eight of them where each layer has its own.

    Examples:
        >>> from posenc import plot, pretrained
        >>> plot.save(encodings(pretrained.inspect("openai/whisper-tiny")), "whisper.png")  # doctest: +SKIP
    """
    if any(weight.is_meta for part in found.parts for weight in part.encoding.parameters()):
        raise ValueError(f"{found.model} has no safetensors weights, so there is no table to draw")
    drawn = [(part, chart) for part in found.parts if (chart := _chart(part))]
    if not drawn:
        raise ValueError(f"{found.model} has no encoding that can be drawn")
    title = _printable(found.model)
    if len(drawn) > _MOST_PANELS:
        title += f" ({_MOST_PANELS} of its {len(drawn)} encodings)"
        drawn = [drawn[i * (len(drawn) - 1) // (_MOST_PANELS - 1)] for i in range(_MOST_PANELS)]
    figure = draw([replace(chart, title=f"{part.name}: {part.scheme}".removeprefix(": ")) for part, chart in drawn])
    figure.suptitle(title, parse_math=False)
    return figure


def losses(found: Evaluation, *, ax: Axes = None) -> "Figure":
    """Loss against position, a line for each method.

    Examples:
        >>> from posenc import plot, pretrained
        >>> found = pretrained.evaluate("distilbert/distilgpt2", "And so on. " * 99, length=256)  # doctest: +SKIP
        >>> plot.save(losses(found), "loss.png")  # doctest: +SKIP
    """
    middles = [(first + end) / 2 for first, end in found.steps]
    lines = []
    for score in sorted(found.scores, key=lambda score: score.method == SLIDING):  # it is drawn over its twin
        curve = [math.nan if loss is None else loss for loss in score.curve]
        lines.append(Line(score.method, middles, curve, _COLORS.get(score.method, COLORS[5]), score.method == SLIDING))
    figure = draw([LineChart(_printable(found.model), "position", "loss (nats per token)", lines)], ax)
    if found.original_length < found.length:
        (ax or figure.axes[0]).axvspan(0, found.original_length, color="0.93", zorder=0)
    return figure


def _chart(part: Finding) -> Chart | None:
    encoding = part.encoding
    if isinstance(encoding, RotaryBase):
        return _wavelengths(encoding) if encoding.axes else relative.wavelengths(encoding, part.trained_length)[0]
    if isinstance(encoding, RelativeBias):
        return relative.biases(encoding)[0]
    if isinstance(encoding, GridBias):
        rows, columns = (2 * side - 1 for side in encoding.shape)
        offsets = encoding.weight.detach()[: rows * columns].float().mean(1).view(rows, columns)
        return Heatmap("", "offset in columns", "offset in rows", offsets, "mean of the heads", mark=_middle(offsets))
    if isinstance(encoding, QueryTemperature):
        positions = torch.arange(129) * encoding.length // 8
        return LineChart(
            "", "position", "factor on the query", [Line("", positions, encoding.factors(positions), COLORS[0])]
        )
    if isinstance(encoding, Additive) and encoding.axes:
        return grids.patch_similarity(encoding, None)[0]
    if isinstance(encoding, Additive):
        return tables.heatmap(encoding, part.length if isinstance(encoding, Sinusoidal) else None)[0]
    return None


def _wavelengths(rotary: RotaryBase) -> Chart:
    """A line for each axis, with a gap at the pairs that another axis turns."""
    periods = math.tau / rotary.frequencies().abs()
    lines = [Line(f"axis {i}", range(len(row)), row, COLORS[i], marks=True) for i, row in enumerate(periods)]
    return LineChart("", "pair", "wavelength in positions", lines, log_y=True)


def _middle(values: torch.Tensor) -> tuple[int, ...]:
    return tuple(side // 2 for side in values.shape)


def _printable(name: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in name)

"""Pictures of what `inspect` and `evaluate` return."""

import math
from dataclasses import replace

from posenc import LearnedGrid, RelativeBias, Rotary, Sinusoidal
from posenc.plot import grids, relative, tables
from posenc.plot.charts import COLORS, Chart, Line, LineChart
from posenc.plot.figures import Axes, Figure, draw
from posenc.pretrained.evaluation import SLIDING, UNCHANGED, Evaluation
from posenc.pretrained.inspection import Inspection
from posenc.pretrained.kinds.rotary.lengthening import SCALINGS

#: A method has the same colour in every picture; those of tables share the first ones.
_COLORS = dict(zip(SCALINGS, COLORS, strict=False))
_COLORS |= {"interpolate": COLORS[1], "append": COLORS[3], SLIDING: "black", UNCHANGED: COLORS[-1]}


def encodings(found: Inspection) -> "Figure":
    """A panel for each of a model's encodings.

    Examples:
        >>> from posenc import plot, pretrained
        >>> plot.save(encodings(pretrained.inspect("openai/whisper-tiny")), "whisper.png")  # doctest: +SKIP
    """
    charts: list[Chart] = []
    for part in found.parts:
        encoding = part.encoding
        if any(weight.is_meta for weight in encoding.parameters()):
            raise ValueError(f"{found.model} has no safetensors weights, so there is no table to draw")
        if isinstance(encoding, Rotary):
            (chart,) = relative.wavelengths(encoding, part.trained_length)
        elif isinstance(encoding, RelativeBias):
            (chart,) = relative.biases(encoding)
        elif isinstance(encoding, LearnedGrid):
            (chart,) = grids.patch_similarity(encoding, None)
        else:
            (chart,) = tables.heatmap(encoding, part.length if isinstance(encoding, Sinusoidal) else None)
        charts.append(replace(chart, title=f"{part.name}: {part.scheme}" if part.name else part.scheme))
    figure = draw(charts)
    figure.suptitle(_printable(found.model), parse_math=False)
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


def _printable(name: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in name)

"""Pictures of what `inspect` and `evaluate` return."""

import math
from dataclasses import replace
from typing import Any

import torch

from posenc import Additive, GridBiasBase, ProfileBias, QueryTemperature, RelativeBias, RotaryBase, Sinusoidal
from posenc._text import escaped
from posenc.plot import grids, relative, tables
from posenc.plot.charts import COLORS, Chart, Heatmap, Line, LineChart
from posenc.plot.figures import Axes, Figure, draw
from posenc.pretrained.describe.inspection import Finding, Inspection
from posenc.pretrained.describe.readers.rotary.lengthening import SCALINGS
from posenc.pretrained.evaluation.evaluating import SLIDING, UNCHANGED, Evaluation
from posenc.pretrained.evaluation.needles import Rate
from posenc.pretrained.source.capping import REROPE, SELF_EXTEND, WINDOW

#: A method has the same colour in every picture; those of tables share the first ones.
_COLORS = dict(zip(SCALINGS, COLORS, strict=False))
_COLORS |= {"interpolate": COLORS[1], "append": COLORS[3], SLIDING: "black", UNCHANGED: COLORS[-1]}
_COLORS |= {REROPE: "#882255", SELF_EXTEND: COLORS[5], WINDOW: "#666633"}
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
    title = escaped(found.model)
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
    figure = draw([_loss_chart(found)], ax)
    _shade_original(found, ax or figure.axes[0])
    return figure


def evaluation(found: Evaluation) -> "Figure":
    """The losses, and where there was a probe, the needles found against their distance, with 95% intervals.

    Examples:
        >>> from posenc import plot, pretrained
        >>> found = pretrained.evaluate("EleutherAI/pythia-70m", Path("book.txt"), length=4096)  # doctest: +SKIP
        >>> plot.save(evaluation(found), "methods.png")  # doctest: +SKIP
    """
    if found.probe is None:
        return losses(found)
    lines = []
    for index, score in enumerate(found.scores):
        if score.retrieval is not None:
            share = 0.35 + 0.3 * index / len(found.scores)  # side by side, so that the intervals do not overlap
            places = [first + share * (end - first) for first, end in found.buckets]
            lines += _rates(score.method, places, score.retrieval.by_distance)
    controls = [score.retrieval.control for score in found.scores if score.retrieval is not None]
    levels = {
        "inside its length": (found.probe.inside.overall.rate or 0, "#117733"),
        "chance": (found.probe.chance, "#999999"),
        "control": (sum(rate.found for rate in controls) / sum(rate.asked for rate in controls), "#332288"),
    }
    lines += [Line(name, (0, found.length), [100 * level] * 2, color, True) for name, (level, color) in levels.items()]
    figure = draw([_loss_chart(found), LineChart("needles", "distance in tokens", "found (%)", lines)])
    for ax in figure.axes:
        _shade_original(found, ax)
    return figure


def _loss_chart(found: Evaluation) -> LineChart:
    middles = [(first + end) / 2 for first, end in found.steps]
    lines = [
        _line(score.method, middles, [math.nan if loss is None else loss for loss in score.curve])
        for score in sorted(found.scores, key=lambda score: score.method == SLIDING)  # it is drawn over its twin
    ]
    return LineChart(escaped(found.model), "position", "loss (nats per token)", lines)


def _rates(method: str, places: list[float], rates: list[Rate]) -> list[Line]:
    """A line through the rates, and a bar for each interval. The chart of losses has their legend."""
    asked = [(x, rate) for x, rate in zip(places, rates, strict=True) if rate.rate is not None]
    line = _line(method, [x for x, _ in asked], [100 * (rate.rate or 0) for _, rate in asked])
    bars = [Line("", (x, x), (100 * rate.low, 100 * rate.high), line.color) for x, rate in asked]
    return [replace(line, label="", marks=True), *bars]


def _line(method: str, x: list[float], y: list[float]) -> Line:
    return Line(method, x, y, _COLORS.get(method, COLORS[5]), method == SLIDING)


def _shade_original(found: Evaluation, ax: Any) -> None:
    if found.original_length < found.length:
        ax.axvspan(0, found.original_length, color="0.93", zorder=0)


def _chart(part: Finding) -> Chart | None:
    encoding = part.encoding
    if isinstance(encoding, RotaryBase):
        return _wavelengths(encoding) if encoding.axes else relative.wavelengths(encoding, part.trained_length)[0]
    if isinstance(encoding, RelativeBias):
        return relative.biases(encoding)[0]
    if isinstance(encoding, GridBiasBase):
        offsets = grids.mean_bias(encoding)
        return Heatmap("", "offset in columns", "offset in rows", offsets, "mean of the heads", mark=_middle(offsets))
    if isinstance(encoding, ProfileBias):
        return Heatmap("", "distance", "profile", encoding.weight.detach().float(), "bias")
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

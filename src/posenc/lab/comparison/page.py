"""report.html: one file, with no script and nothing to fetch."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

import posenc
from posenc.lab.comparison.records import MULTIPLES, Comparison, Run, Score
from posenc.plot import html
from posenc.plot.charts import Heatmap, Line, LineChart

BINS_PER_LENGTH = 8
_OTHER_BYTES = "these results hold its losses by position only for other bytes; run the comparison into a new folder"
#: The fields of a scheme's `Line` that hold numbers.
Points = dict[str, Any]


def render(comparison: Comparison) -> str:
    length, steps = comparison.settings.length, comparison.settings.steps
    count = len(comparison.scores)
    colors = {score.scheme: _color(index, count) for index, score in enumerate(comparison.scores)}
    runs = {name: [run for run in comparison.runs if run.scheme == name] for name in colors}
    trained = [score for score in comparison.scores if score.bytes_per_second is not None]

    def chart(
        x_label: str, y_label: str, ticks: dict[float, str], scores: Sequence[Score], points: Callable[[Score], Points]
    ) -> dict[str, Any]:
        """The figure, if it has any line; and the schemes that have none, by the reason."""
        lines, missing = [], dict[str | None, list[str]]()
        for score in scores:
            if score.means[0] is None:  # the curve of a run that diverged would flatten all the others
                missing.setdefault(score.unable, []).append(score.scheme)
            elif len((found := points(score))["x"]):
                lines.append(Line(score.scheme, color=colors[score.scheme], dashed=score not in trained, **found))
            else:
                missing.setdefault(_OTHER_BYTES, []).append(score.scheme)
        numbers = [list(colors).index(line.label) + 1 for line in lines]
        figure = html.render(LineChart("", x_label, y_label, lines, x_ticks=ticks), numbers) if lines else None
        return {"figure": figure, "missing": missing}

    def by_position(score: Score) -> Points:
        return _by_position(runs[score.scheme], length)

    def curve(score: Score) -> Points:
        return _curve(runs[score.scheme], steps)

    length_ticks: dict[float, str] = dict(enumerate(comparison.headers()[1:-1]))
    position_ticks: dict[float, str] = {n * length: f"{n * length:,}" for n in range(MULTIPLES[-1] + 1)}
    step_ticks = {n: f"{n:,.0f}" for n in html.round_ticks(0, max(steps, 7))}
    return html.TEMPLATES.get_template("lab/comparison/report.html").render(
        comparison=comparison,
        settings=dataclasses.asdict(comparison.settings),
        colors=colors,
        by_length=chart("sequence length", "held-out loss", length_ticks, comparison.scores, _by_length),
        by_position=chart("position", "held-out loss", position_ticks, comparison.scores, by_position),
        curves=chart("step", "training loss", step_ticks, trained, curve),
        tables=_tables(comparison),
    )


def _color(index: int, count: int) -> str:
    """Hues at even steps, with every other one lighter, and all lighter on a dark page."""
    hue = (260 + 360 * index / count) % 360
    on_light, on_dark = (f"oklch({least + index % 2 * 0.14:.2f} 0.15 {hue:.1f})" for least in (0.48, 0.68))
    return f"light-dark({on_light}, {on_dark})"


def _by_length(score: Score) -> Points:
    means = np.array([mean for mean in score.means if mean is not None])
    spreads = np.array([spread or 0 for spread in score.spreads[: len(means)]])
    return {"x": range(len(means)), "y": means, "marks": True, "band": (means - spreads, means + spreads)}


def _by_position(runs: list[Run], length: int) -> Points:
    """No bin crosses a multiple of the training length, which is where losses jump."""
    losses = _mean([run.openings if None in run.losses else run.by_position for run in runs])
    blocks = np.arange(len(losses)).reshape(-1, length)
    bins = [positions for block in blocks for positions in np.array_split(block, BINS_PER_LENGTH)]
    return {"x": [at.mean() for at in bins], "y": [losses[at].mean() for at in bins]}


def _curve(runs: list[Run], steps: int) -> Points:
    curve = _mean([run.curve for run in runs])
    after_warm_up = curve[curve[:, 0] > steps / 20]
    return {"x": after_warm_up[:, 0], "y": after_warm_up[:, 1]}


def _tables(comparison: Comparison) -> list[str]:
    """Each learned table, and then the sinusoid."""
    tables = [(run.scheme, torch.tensor(run.table, device="cpu")) for run in comparison.runs if run.table]
    if tables:
        rows, columns = tables[0][1].shape
        sinusoid = posenc.Sinusoidal(comparison.settings.dim).table(rows, dtype=torch.float32, device="cpu")
        tables.append(("the sinusoid", sinusoid[:, :columns]))
    return [html.render(Heatmap(f"The table of {name}", "channel", "position", table)) for name, table in tables]


def _mean(seeds: Sequence[Sequence[object]]) -> Any:
    """Over seeds, as far as all of them got."""
    return np.array([values[: min(map(len, seeds))] for values in seeds], dtype=np.float64).mean(0)

"""report.html: one file, with no script and nothing to fetch."""

import dataclasses
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
import torch

import posenc
from posenc.lab.comparison.records import MULTIPLES, Comparison, Run
from posenc.lab.comparison.schemes import YARN
from posenc.plot import html
from posenc.plot.charts import COLORS, Heatmap, Line, LineChart

BINS_PER_LENGTH = 8
_COLORS = [COLORS[index] for index in (7, 5, 0, 6, 1, 2, 3, 4)]  # so that "none" is grey


def render(comparison: Comparison) -> str:
    length, steps = comparison.settings.length, comparison.settings.steps
    colors = dict(zip((scheme.name for scheme in comparison.schemes), cycle(_COLORS)))
    by_length, by_position, curves = [], [], []
    for score in comparison.scores:
        runs = [run for run in comparison.runs if run.scheme == score.scheme]
        line = Line(score.scheme, (), (), colors[score.scheme.removesuffix(YARN)], score.scheme.endswith(YARN))
        means = np.array([mean for mean in score.means if mean is not None])
        spreads = np.array([spread or 0 for spread in score.spreads[: len(means)]])
        band = means - spreads, means + spreads
        by_length.append(dataclasses.replace(line, x=range(len(means)), y=means, marks=True, band=band))
        by_position.append(_binned_losses(line, runs, length))
        curve = _mean([run.curve for run in runs]).reshape(-1, 2)
        curve = curve[curve[:, 0] > steps / 20]
        curves.append(dataclasses.replace(line, x=curve[:, 0], y=curve[:, 1]))

    def chart(x_label: str, y_label: str, lines: list[Line], ticks: dict[float, str]) -> str:
        return html.render(LineChart("", x_label, y_label, [line for line in lines if len(line.x)], x_ticks=ticks))

    multiples = [index * length for index in range(MULTIPLES[-1] + 1)]
    return html.TEMPLATES.get_template("lab/comparison/report.html").render(
        comparison=comparison,
        settings=dataclasses.asdict(comparison.settings),
        colors=colors,
        by_length=chart("sequence length", "held-out loss", by_length, dict(enumerate(comparison.headers()[1:-1]))),
        by_position=chart("position", "held-out loss", by_position, {n: f"{n:,}" for n in multiples}),
        curves=chart("step", "training loss", curves, {n: f"{n:,.0f}" for n in html.round_ticks(0, max(steps, 7))}),
        tables=_tables(comparison),
    )


def _binned_losses(line: Line, runs: list[Run], length: int) -> Line:
    """No bin crosses a multiple of the training length, which is where losses jump."""
    losses = _mean([run.by_position for run in runs])
    blocks = np.arange(len(losses)).reshape(-1, length)
    bins = [positions for block in blocks for positions in np.array_split(block, BINS_PER_LENGTH)]
    return dataclasses.replace(line, x=[at.mean() for at in bins], y=[losses[at].mean() for at in bins])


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

"""report.html: one file, with no script and nothing to fetch."""

import dataclasses
from collections.abc import Sequence
from importlib.resources import files

import jinja2
import numpy as np

import posenc
from posenc.lab.comparison import charts
from posenc.lab.comparison.charts import Chart, Point
from posenc.lab.comparison.contestants import YARN
from posenc.lab.comparison.records import MULTIPLES, Comparison

BINS_PER_LENGTH = 8


def render(comparison: Comparison) -> str:
    template = files("posenc.lab.comparison").joinpath("report.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    styles = {scheme.name: f"color{index % 8}" for index, scheme in enumerate(comparison.schemes)}
    return environment.from_string(template).render(
        comparison=comparison,
        settings=dataclasses.asdict(comparison.settings),
        area={"left": charts.LEFT, "right": charts.RIGHT, "top": charts.TOP, "bottom": charts.BOTTOM},
        styles=styles | {name + YARN: f"{style} dashed" for name, style in styles.items()},
        by_length=_by_length(comparison),
        by_position=_by_position(comparison),
        curves=_curves(comparison),
        tables=_tables(comparison),
    )


def _by_length(comparison: Comparison) -> Chart:
    lines: dict[str, list[Point]] = {
        score.scheme: [(x, mean, score.spreads[x] or 0) for x, mean in enumerate(score.means) if mean is not None]
        for score in comparison.scores
    }
    return charts.line_chart(lines, dict(enumerate(comparison.headers()[1:-1])))


def _by_position(comparison: Comparison) -> Chart:
    length, lines = comparison.settings.length, {}
    for score in comparison.scores:
        losses = _mean([run.by_position for run in comparison.runs if run.scheme == score.scheme])
        # No bin crosses a multiple of the training length, which is where losses jump.
        bins = np.array_split(np.arange(len(losses)).reshape(-1, length), BINS_PER_LENGTH, axis=1)
        lines[score.scheme] = sorted((float(at.mean()), float(losses[at].mean()), 0.0) for part in bins for at in part)
    return charts.line_chart(lines, {index * length: f"{index * length:,}" for index in range(MULTIPLES[-1] + 1)})


def _curves(comparison: Comparison) -> Chart:
    steps, lines = comparison.settings.steps, {}
    for score in comparison.scores:
        curve = _mean([run.curve for run in comparison.runs if run.scheme == score.scheme])
        lines[score.scheme] = [(float(step), float(loss), 0.0) for step, loss in curve if step > steps / 20]
    return charts.line_chart(lines, {step: f"{step:,.0f}" for step in charts.round_ticks(0, max(steps, 7))})


def _tables(comparison: Comparison) -> list[tuple[str, tuple[int, ...], str, float]]:
    """The name, shape, picture and colour limit of each learned table, and then of the sinusoid."""
    tables = [(run.scheme, np.array(run.table)) for run in comparison.runs if run.table]
    if tables:
        rows, columns = tables[0][1].shape
        sinusoid = posenc.Sinusoidal(comparison.settings.dim).table(rows, device="cpu")[:, :columns]
        tables.append(("the sinusoid", np.array(sinusoid.tolist())))
    return [(name, table.shape, *charts.heatmap(table)) for name, table in tables]


def _mean(seeds: Sequence[Sequence[object]]) -> np.ndarray:
    """Over seeds, as far as all of them got."""
    return np.array([values[: min(map(len, seeds))] for values in seeds], dtype=np.float64).mean(0)  # type: ignore[no-any-return]

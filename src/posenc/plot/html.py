"""Charts as HTML, with no script, nothing to fetch and no need of matplotlib."""

import base64
import math
import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

from posenc.plot.charts import SEQUENTIAL, Chart, Heatmap, blend

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("posenc", ""), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
)
#: From the left and the top, in percent of the plotting area, so that a chart narrows but its text does not.
Point = tuple[float, float]
_BADGE_SIZE = 8  # in the same units, on a phone


def render(chart: Chart, numbers: Sequence[int] | None = None) -> Markup:
    """A `<figure>`. The page must also include `plot/chart.css`.

    Each line bears one of `numbers`, by default from 1 on, so that it can be named without its colour.
    """
    macros: Any = TEMPLATES.get_template("plot/chart.html").module
    if isinstance(chart, Heatmap):
        return Markup(macros.heatmap(chart, _png(chart), SEQUENTIAL))
    xs = [x for line in chart.lines for x in line.x]
    ys = [y for line in chart.lines for edge in line.band or [line.y] for y in edge]
    across, x_ticks = _axis(xs, chart.x_ticks, chart.log_x, 0, 100)
    down, y_ticks = _axis(ys, None, chart.log_y, 100, 0)

    def points(x: Any, y: Any) -> list[Point]:
        return [point for point in zip(across(x), down(y), strict=True) if math.isfinite(point[1])]

    badges = _badges([points(line.x, line.y) for line in chart.lines])
    return Markup(macros.lines(chart, points, numbers or range(1, len(chart.lines) + 1), badges, x_ticks, y_ticks))


def round_ticks(low: float, high: float) -> list[float]:
    """A handful of multiples of 1, 2 or 5 times a power of ten, from `low` or below to `high` or above."""
    high = max(high, low + 0.01 * max(1, abs(low)))
    power = 10.0 ** math.floor(math.log10((high - low) / 7))
    step = next(digit * power for digit in (1, 2, 5, 10) if digit * power >= (high - low) / 7)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _axis(
    values: Sequence[Any], ticks: dict[float, str] | None, log: bool, start: int, end: int
) -> tuple[Callable[[Any], list[float]], list[tuple[float, str]]]:
    """What places values on an axis, and where its ticks are."""
    scale: Any = np.log10 if log else np.asarray
    if ticks is None:
        finite = [value for value in scale(np.array(values, float)) if math.isfinite(value)] or [0]
        rounded = [10**tick if log else tick for tick in round_ticks(min(finite), max(finite))]
        ticks = {tick: f"{tick:.3g}" if log else f"{tick:g}" for tick in rounded}
    low, high = scale([min(ticks), max(ticks)])

    def place(values: Any) -> Any:
        shares = (scale(np.asarray(values, float)) - low) / (high - low)
        return (start + shares * (end - start)).round(2).tolist()

    return place, list(zip(place(list(ticks)), ticks.values(), strict=True))


def _badges(lines: list[list[Point]]) -> dict[int, Point]:
    """A place on each line for its number: clear of the other numbers, and then of the other lines."""
    paths = {index: np.array(points).T for index, points in enumerate(lines) if points}
    places: dict[int, Point] = {}
    for index in sorted(paths, key=lambda index: np.ptp(paths[index][0])):  # a short line has the least choice
        x = np.linspace(paths[index][0].max(), paths[index][0].min(), 25)
        y = np.interp(x, *paths[index])
        to_badges = [np.hypot(x - a, y - b) for a, b in places.values()]
        others = [path for other, path in paths.items() if other != index]
        to_lines = [abs(y - np.interp(x, xs, ys, left=np.inf, right=np.inf)) for xs, ys in others]
        room, clearance = (np.min([np.full_like(x, _BADGE_SIZE), *each], 0) for each in (to_badges, to_lines))
        best = np.lexsort((-clearance, -room))[0]
        places[index] = round(x[best], 2), round(y[best], 2)
    return places


def _png(chart: Heatmap) -> str:
    """From dark to light, which can be read without colour and on a page of either theme."""
    pixels = blend(SEQUENTIAL, chart.values.nan_to_num(0).numpy() / (2 * chart.limit()) + 0.5)
    height, width, _ = pixels.shape
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # each starts with a 0, for no filter
    header = struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)  # 8 bits each of red, green and blue
    chunks = _chunk(b"IHDR", header) + _chunk(b"IDAT", zlib.compress(rows.tobytes())) + _chunk(b"IEND", b"")
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + chunks).decode()


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

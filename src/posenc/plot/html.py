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

from posenc.plot.charts import DIVERGING, Chart, Heatmap, blend

# The plotting area, in the units of a chart's viewBox.
LEFT, RIGHT, TOP, BOTTOM = 52, 740, 12, 280
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("posenc", ""), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
)


def render(chart: Chart) -> Markup:
    """A `<figure>`. The page must also include `plot/chart.css`."""
    macros: Any = TEMPLATES.get_template("plot/chart.html").module
    if isinstance(chart, Heatmap):
        return Markup(macros.heatmap(chart, _png(chart)))
    xs = [x for line in chart.lines for x in line.x]
    ys = [y for line in chart.lines for edge in line.band or [line.y] for y in edge]
    across, x_ticks = _axis(xs, chart.x_ticks, chart.log_x, LEFT, RIGHT)
    down, y_ticks = _axis(ys, None, chart.log_y, BOTTOM, TOP)

    def points(x: Any, y: Any) -> list[tuple[float, float]]:
        return [point for point in zip(across(x), down(y), strict=True) if math.isfinite(point[1])]

    return Markup(macros.lines(chart, points, x_ticks, y_ticks, LEFT, RIGHT, TOP, BOTTOM))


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
        return (start + shares * (end - start)).round(1).tolist()

    return place, list(zip(place(list(ticks)), ticks.values(), strict=True))


def _png(chart: Heatmap) -> str:
    pixels = blend(DIVERGING, chart.values.nan_to_num(0).numpy() / (2 * chart.limit()) + 0.5)
    height, width, _ = pixels.shape
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # each starts with a 0, for no filter
    header = struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)  # 8 bits each of red, green and blue
    chunks = _chunk(b"IHDR", header) + _chunk(b"IDAT", zlib.compress(rows.tobytes())) + _chunk(b"IEND", b"")
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + chunks).decode()


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

"""The geometry of the report's charts. The page draws them itself, so that a comparison needs no plotting library."""

import base64
import math
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

# The plotting area, in the units of a chart's viewBox.
LEFT, RIGHT, TOP, BOTTOM = 52, 740, 12, 280
BLUE, WHITE, RED = (33, 102, 172), (247, 247, 247), (178, 24, 43)

Point = tuple[float, float, float]  # x, y, and the spread of y


@dataclass(frozen=True)
class Chart:
    """Everything is placed in the viewBox; `lines` has the points of each scheme."""

    lines: dict[str, list[Point]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def line_chart(lines: dict[str, list[Point]], x_ticks: dict[float, str]) -> Chart:
    """The first and last of `x_ticks` are the ends of the axis."""
    heights = [y + sign * spread for points in lines.values() for _, y, spread in points for sign in (-1, 1)] or [0]
    y_ticks = round_ticks(min(heights), max(heights))
    x_scale = (RIGHT - LEFT) / (max(x_ticks) - min(x_ticks))
    y_scale = (BOTTOM - TOP) / (y_ticks[-1] - y_ticks[0])

    def place(x: float, y: float, spread: float = 0) -> Point:
        across, down = LEFT + (x - min(x_ticks)) * x_scale, BOTTOM - (y - y_ticks[0]) * y_scale
        return round(across, 1), round(down, 1), round(spread * y_scale, 1)

    return Chart(
        {name: [place(*point) for point in points] for name, points in lines.items() if points},
        [(place(x, 0)[0], label) for x, label in x_ticks.items()],
        [(place(0, y)[1], f"{y:g}") for y in y_ticks],
    )


def round_ticks(low: float, high: float) -> list[float]:
    """A handful of multiples of 1, 2 or 5 times a power of ten, from `low` or below to `high` or above."""
    high = max(high, low + 0.01 * max(1, abs(low)))
    power = 10.0 ** math.floor(math.log10((high - low) / 7))
    step = next(digit * power for digit in (1, 2, 5, 10) if digit * power >= (high - low) / 7)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def heatmap(table: ArrayLike) -> tuple[str, float]:
    """A PNG as a data URL, with a pixel for each entry; and the size that is shown as full red, or full blue."""
    values = np.asarray(table, dtype=np.float64)
    limit = float(np.quantile(np.abs(values), 0.99)) or 1.0  # a few outliers would wash out the rest
    channels = [np.interp(values, (-limit, 0, limit), stops) for stops in zip(BLUE, WHITE, RED, strict=True)]
    rows = np.stack(channels, -1).round().astype(np.uint8)
    header = struct.pack(">IIBBBBB", rows.shape[1], rows.shape[0], 8, 2, 0, 0, 0)  # 8 bits each of red, green, blue
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))  # each row names its filter: none
    png = b"\x89PNG\r\n\x1a\n" + _chunks([(b"IHDR", header), (b"IDAT", pixels), (b"IEND", b"")])
    return "data:image/png;base64," + base64.b64encode(png).decode(), limit


def _chunks(chunks: Sequence[tuple[bytes, bytes]]) -> bytes:
    return b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data)) for kind, data in chunks
    )

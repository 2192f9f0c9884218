"""The numbers behind a picture. `figures` draws them with matplotlib, and `html` draws them in a page."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

import posenc

#: The palette of Okabe and Ito, which readers with any common colour blindness can tell apart.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
#: Stops of ColorBrewer's RdBu, blue for negative and red for positive; and of viridis, for lines that have an order.
DIVERGING = ("#053061", "#2A71B2", "#6BACD1", "#C2DDEC", "#F7F7F7", "#FBCCB4", "#E48066", "#BA2832", "#67001F")
SEQUENTIAL = ("#440154", "#3E4A89", "#26828E", "#35B779", "#B4DE2C")


@dataclass(frozen=True)
class Line:
    label: str  # "" stays out of the legend
    x: Any
    y: Any  # NaN or infinity leaves a gap
    color: str | Tensor  # or a position for each point, which makes it a scatter plot coloured by position
    dashed: bool = False
    marks: bool = False
    band: tuple[Any, Any] | None = None  # the lowest and highest y at each point
    notes: Sequence[str] = ()  # a text beside each point


@dataclass(frozen=True)
class LineChart:
    title: str
    x_label: str
    y_label: str
    lines: Sequence[Line]
    log_x: bool = False
    log_y: bool = False
    x_ticks: dict[float, str] | None = None  # the first and last are the ends of the axis


@dataclass(frozen=True)
class Heatmap:
    title: str
    x_label: str
    y_label: str
    values: Tensor
    quantity: str = "value"
    steps: tuple[int, int] = (1, 1)  # between the rows, and the columns, that were sampled
    mark: tuple[int, ...] | None = None  # a (row, column) to point at

    def limit(self) -> float:
        """The size that gets the strongest colour. A trained table's few huge entries would bleach the rest."""
        sizes = self.values.nan_to_num(0, 0, 0).abs()
        largest, usual = float(sizes.max()), float(sizes.quantile(0.99))
        return usual if largest > 2 * usual > 0 else largest or 1


Chart = LineChart | Heatmap


def sample(count: int, most: int) -> tuple[Tensor, int, str]:
    """At most `most` of `0 … count − 1` at even steps; the step; and a note for the axis label if it is not 1."""
    step = math.ceil(count / most)
    return torch.arange(0, count, step, device="cpu"), step, "" if step == 1 else f" (one in every {step:,})"


def blend(stops: Sequence[str], shares: Any) -> Any:
    """The red, green and blue bytes at each share, from 0 to 1, of the way along a colour scale."""
    channels = zip(*(bytes.fromhex(stop[1:]) for stop in stops), strict=True)
    blended = [np.interp(shares, np.linspace(0, 1, len(stops)), channel) for channel in channels]
    return np.stack(blended, -1).round().astype(np.uint8)


def part_of(source: Any, kinds: type | tuple[type, ...]) -> Any:
    """Of a `Compose`, the one part that a chart can show. Anything else is returned as it is."""
    parts = [part for part in source.parts if isinstance(part, kinds)] if isinstance(source, posenc.Compose) else []
    if len(parts) > 1:
        raise ValueError(f"this plot could show any of {parts}; pass one of them")
    return parts[0] if parts else source

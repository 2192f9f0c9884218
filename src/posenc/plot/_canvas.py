"""What every plot starts and ends with. Figures are made without pyplot, so they need no display and leak nothing."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from posenc import _extras, _files

_extras.require("matplotlib")

from matplotlib import colormaps  # noqa: E402
from matplotlib.axes import Axes as Axes  # noqa: E402
from matplotlib.figure import Figure as Figure  # noqa: E402
from matplotlib.ticker import MaxNLocator  # noqa: E402

FORMATS = (".png", ".svg", ".pdf")
#: Blue through white to red, which readers with any common colour blindness can tell apart.
DIVERGING = "RdBu_r"
#: The palette of Okabe and Ito, for the same reason.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")


def panels(ax: Axes | Sequence[Axes] | None, count: int = 1) -> list[Axes]:
    """The caller's axes, which may be fewer than `count`, or a new figure with `count` side by side."""
    if ax is None:
        figure = Figure(figsize=(7.5 if count == 1 else 5.5 * count, 4.2), layout="constrained")
        return list(figure.subplots(1, count, squeeze=False)[0])
    found = [ax] if isinstance(ax, Axes) else list(ax)
    if not 1 <= len(found) <= count:
        raise ValueError(f"ax must be at most {count} matplotlib axes for this plot, but got {len(found)}")
    return found


def figure_of(ax: Axes) -> Figure:
    return cast(Figure, ax.get_figure(root=True))


def spread(count: int, most: int) -> tuple[Tensor, str]:
    """At most `most` of `0 … count − 1`, at even steps, and a note for the axis label if some are left out."""
    step = -(-count // most)
    return torch.arange(0, count, step, device="cpu"), "" if step == 1 else f" (one in every {step:,})"


def shades(count: int) -> list[Any]:
    """Colours for lines that have an order."""
    return [colormaps["viridis"](0.9 * n / max(1, count - 1)) for n in range(count)]


def show_signed(ax: Axes, values: Tensor, rows: Tensor, columns: Tensor, label: str) -> None:
    """A matrix, sampled at `rows` and `columns`, in colours centred on zero.

    Trained tables have a few huge entries that would bleach the rest. Those go off the scale, as its arrows then show.
    """
    sizes = values.nan_to_num(0, 0, 0).abs()
    largest, usual = float(sizes.max()), float(sizes.quantile(0.99))
    clipped = largest > 2 * usual > 0
    limit = usual if clipped else largest or 1
    width, height = (float(at[1]) if len(at) > 1 else 1 for at in (columns, rows))
    extent = (-0.5, len(columns) * width - 0.5, len(rows) * height - 0.5, -0.5)
    image = ax.imshow(
        values.numpy(), DIVERGING, vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest", extent=extent
    )
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    figure_of(ax).colorbar(image, ax=ax, label=label, extend="both" if clipped else "neither")


def check_output(path: Path, *, overwrite: bool = False) -> None:
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"cannot tell a picture format from the name {path}; end it in {', '.join(FORMATS)}")
    _files.check_writable(path, overwrite=overwrite)


def save(figure: Figure, path: str | Path, *, overwrite: bool = False) -> None:
    """Write a figure as .png, .svg or .pdf. The file is complete or absent, and replaces another only if asked."""
    check_output(path := Path(path), overwrite=overwrite)
    with _files.atomic(path, overwrite=overwrite) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=130)

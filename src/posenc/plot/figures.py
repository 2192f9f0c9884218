"""Charts as matplotlib figures. Except in `display` they are made without pyplot, so they leak nothing."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from posenc import _extras, _files
from posenc.plot.charts import DIVERGING, Chart, Heatmap, LineChart

if TYPE_CHECKING:
    from matplotlib.figure import Figure as Figure
else:
    Figure = "matplotlib.figure.Figure"

#: None for a new figure, one of matplotlib's axes, or a sequence of them.
Axes = Any
FORMATS = (".png", ".svg", ".pdf")


def draw(charts: Sequence[Chart], ax: Axes = None) -> "Figure":
    """On a new figure, or on the caller's axes, which may be fewer than the charts."""
    _extras.require("matplotlib")
    from matplotlib.figure import Figure

    ax = _panels(Figure(), len(charts)) if ax is None else ax
    panels = [ax] if hasattr(ax, "figure") else list(ax)
    if not 1 <= len(panels) <= len(charts):
        raise ValueError(f"ax must be at most {len(charts)} matplotlib axes for this plot, but got {len(panels)}")
    for chart, axes in zip(charts, panels, strict=False):
        axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
        axes.set_title(chart.title, parse_math=False)
        _draw_heatmap(chart, axes) if isinstance(chart, Heatmap) else _draw_lines(chart, axes)
    return panels[0].get_figure(root=True)  # type: ignore[no-any-return]


def display(charts: Sequence[Chart]) -> "Figure":
    """Through pyplot, which opens a window where there is a screen, and makes a notebook show the result."""
    _extras.require("matplotlib")
    from matplotlib import pyplot

    figure = draw(charts, _panels(pyplot.figure(), len(charts)))
    if figure.canvas.required_interactive_framework:
        pyplot.show()
    else:
        pyplot.close(figure)
    return figure


def _panels(figure: "Figure", count: int) -> list[Any]:
    """Two to a row."""
    rows, columns = (count + 1) // 2, min(count, 2)
    figure.set(size_inches=(max(7.5, 5.5 * columns), 4.2 * rows), layout_engine="constrained")
    return [figure.add_subplot(rows, columns, number) for number in range(1, count + 1)]


def _draw_lines(chart: LineChart, axes: Any) -> None:
    axes.set(xscale="log" if chart.log_x else "linear", yscale="log" if chart.log_y else "linear")
    for line in chart.lines:
        if not isinstance(line.color, str):
            axes.figure.colorbar(axes.scatter(line.x, line.y, c=line.color, s=14), ax=axes, label="position")
            axes.set_aspect("equal", "datalim")
            continue
        style = ("o" if line.marks else "") + ("--" if line.dashed else "-")
        axes.plot(line.x, line.y, style, color=line.color, label=line.label, markersize=4, linewidth=1.25)
        if line.band is not None:
            axes.fill_between(line.x, *line.band, color=line.color, alpha=0.25, linewidth=0, label="range")
        for note, x, y in zip(line.notes, line.x, line.y, strict=False):
            axes.annotate(f"  {note}", (x, y), va="bottom")
    if chart.x_ticks:
        axes.set_xticks(list(chart.x_ticks), chart.x_ticks.values())
    if any(line.label for line in chart.lines):
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=4, frameon=False, fontsize="small")


def _draw_heatmap(chart: Heatmap, axes: Any) -> None:
    from matplotlib.colors import LinearSegmentedColormap

    limit = chart.limit()
    height, width = (count * step for count, step in zip(chart.values.shape, chart.steps, strict=True))
    colors = LinearSegmentedColormap.from_list("diverging", DIVERGING)
    image = axes.imshow(chart.values.numpy(), colors, extent=(-0.5, width - 0.5, height - 0.5, -0.5))
    image.set(clim=(-limit, limit), interpolation="nearest")
    axes.set_aspect("equal" if chart.mark else "auto")
    axes.locator_params(integer=True, min_n_ticks=1)
    clipped = chart.values.abs().max() > limit
    axes.figure.colorbar(image, ax=axes, label=chart.quantity, extend="both" if clipped else "neither")
    if chart.mark:
        axes.plot(chart.mark[1], chart.mark[0], "+", color="white")


def check_output(path: Path, *, overwrite: bool = False) -> None:
    """Fail now if `save` would fail later."""
    _extras.require("matplotlib")
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"cannot tell a picture format from the name {path}; end it in {', '.join(FORMATS)}")
    _files.check_writable(path, overwrite=overwrite)


def save(figure: "Figure", path: str | Path, *, overwrite: bool = False) -> None:
    """Write a figure as .png, .svg or .pdf. The file is complete or absent, and replaces another only if asked."""
    path = Path(path)
    check_output(path, overwrite=overwrite)
    picture = io.BytesIO()  # matplotlib hides a failed write of a PDF behind another error
    figure.savefig(picture, format=path.suffix[1:].lower(), dpi=130)
    with _files.atomic(path, overwrite=overwrite) as partial:
        partial.write_bytes(picture.getvalue())

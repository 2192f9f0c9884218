import base64
import io
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.image import imread

from posenc.plot import figures, gallery, html
from posenc.plot.charts import SEQUENTIAL, Heatmap, Line, LineChart


def polylines(page):
    found = re.findall('<polyline points="(.*?)"', page)
    return [[tuple(map(float, point.split(","))) for point in line.split()] for line in found]


def pixels(page):
    return (imread(io.BytesIO(base64.b64decode(re.search('base64,(.*?)"', page)[1]))) * 255).round()


def test_a_heatmap_is_a_png_with_a_pixel_for_each_entry():
    page = html.render(Heatmap("", "", "", torch.tensor([[-2.0, 0, 2], [2, 2, -2]])))
    dark, middle, light = (list(bytes.fromhex(SEQUENTIAL[stop][1:])) for stop in (0, 2, 4))
    assert pixels(page).tolist() == [[dark, middle, light], [light, light, dark]]
    assert "−2 or less" in page


@pytest.mark.parametrize(("log", "y"), [(False, [1, 2.5, 4, torch.nan]), (True, [1, 100, 10_000, torch.inf])])
def test_points_are_placed_by_the_ticks(log, y):
    chart = LineChart("", "", "", [Line("a", [0, 5, 10, 10], y, "red")], log_y=log, x_ticks={0: "0", 10: "10"})
    assert polylines(html.render(chart)) == [[(0, 100), (50, 50), (100, 0)]]


def test_the_numbers_of_equal_lines_are_on_them_and_apart():
    page = html.render(LineChart("", "", "", [Line(f"{n}", [0, 10], [1, 2], "red") for n in range(9)]))
    badges = torch.tensor([list(map(float, at)) for at in re.findall(r"left: ([\d.]+)%; top: ([\d.]+)%", page)])
    assert badges.sum(1).tolist() == pytest.approx([100] * 9)
    assert torch.pdist(badges).min() >= 8


@pytest.mark.parametrize("kind", ["similarity", "bounds", "wavelengths", "scores", "biases", "patches"])
def test_both_renderers_draw_the_same_numbers(kind):
    charts = gallery.charts(kind)
    for chart, axes in zip(charts, figures.draw(charts).axes, strict=False):
        page = html.render(chart)
        if isinstance(chart, Heatmap):
            colors = LinearSegmentedColormap.from_list("", SEQUENTIAL)
            expected = colors(axes.images[0].norm(axes.images[0].get_array()))[..., :3] * 255
            assert abs(pixels(page) - expected).max() <= 4  # matplotlib has 256 colours
            continue
        for points, line in zip(polylines(page), axes.lines, strict=True):
            heights = torch.as_tensor(line.get_ydata(orig=False)).double()
            downs = torch.tensor(points).double()[:, 1]
            assert (downs[heights.argsort()].diff() <= 0).all()


@given(st.floats(0, 1e30), st.floats(0, 1e30))
def test_a_few_ticks_cover_any_range(low, width):
    ticks = html.round_ticks(low, low + width)
    assert 2 <= len(ticks) <= 10
    assert ticks[0] <= low * (1 + 1e-12)
    assert ticks[-1] >= (low + width) * (1 - 1e-12)

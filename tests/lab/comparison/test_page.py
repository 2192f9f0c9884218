import base64
import dataclasses
import io
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.image import imread

from posenc.lab.comparison import charts
from posenc.lab.comparison.page import render


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def test_the_page_has_every_chart_and_fetches_nothing(trial, tmp_path):
    found = trial(schemes=["learned", "rotary"], length=9)
    page = Page((tmp_path / "out/report.html").read_text(encoding="utf-8"))
    lines = [[tuple(map(float, point.split(","))) for point in line["points"].split()] for line in page.all("polyline")]
    assert list(map(len, lines)) == [1, 4, 4, 8, 64, 64, 6, 6]  # by length, by position, and the training curves
    assert all(charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM for line in lines for x, y in line)
    assert [image["src"][:15] for image in page.all("img")] == ["data:image/png;"] * 2
    assert not any(tag in ("script", "link") or "href" in attributes for tag, attributes in page.tags)
    assert all(cell in page.text for score in found.scores for cell in score.cells())


def test_names_of_files_and_schemes_stay_text(trial):
    name = """<b id="x">{{ 7 * 7 }} &amp; 'a'</b>"""
    found = trial(schemes={name: "learned"})
    page = Page(render(dataclasses.replace(found, text=dataclasses.replace(found.text, sources=(name + ".txt",)))))
    assert not page.all("b")
    assert name + ".txt" in page.text
    assert page.all("img")[0]["alt"] == f"The table of {name}"


def test_a_heatmap_is_a_png_with_a_pixel_for_each_entry():
    url, limit = charts.heatmap([[-2, 0, 2], [2, 2, -2]])
    pixels = (imread(io.BytesIO(base64.b64decode(url.partition(",")[2]))) * 255).round().tolist()
    blue, white, red = map(list, (charts.BLUE, charts.WHITE, charts.RED))
    assert (pixels, limit) == ([[blue, white, red], [red, red, blue]], 2)


def test_a_point_is_placed_by_the_ticks():
    chart = charts.line_chart({"a": [(0, 1.0, 0), (5, 2.0, 0.5), (10, 4.0, 0)]}, {0: "0", 5: "5", 10: "10"})
    heights = {label: y for y, label in chart.y_ticks}
    assert chart.lines["a"][1] == pytest.approx(
        (chart.x_ticks[1][0], heights["2"], heights["2"] - heights["2.5"]), 0.01
    )
    assert (heights["1"], heights["4"]) == (charts.BOTTOM, charts.TOP)


@given(st.floats(0, 1e30), st.floats(0, 1e30))
def test_a_few_ticks_cover_any_range(low, width):
    ticks = charts.round_ticks(low, low + width)
    assert 2 <= len(ticks) <= 10
    assert ticks[0] <= low * (1 + 1e-12)
    assert ticks[-1] >= (low + width) * (1 - 1e-12)

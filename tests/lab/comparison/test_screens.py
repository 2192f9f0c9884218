"""The report in a browser, with nine schemes whose losses are close."""

import itertools

import pytest

import posenc
from posenc.lab.comparison import Settings, compare
from tests.lab.pages import PHONE, cut_off, every_screen, greys, needs_touch

pytestmark = pytest.mark.browser
SCHEMES = (*posenc.SCHEMES, "rotary+rerope", "rotary+self-extend")
#: Of each line: its name and number in the legend, its number and colour in the chart, and where that number is.
LINES = """entries => entries.map((entry) => {
    const line = entry.nextElementSibling;
    const badge = line.querySelector(".badge");
    const { x, y } = badge.getBoundingClientRect();
    const [name, number] = ["bdi", ".badge"].map((part) => entry.querySelector(part).textContent);
    return { name, number, badge: badge.textContent, color: getComputedStyle(line).color, at: [x, y] };
})"""
OPACITIES = "lines => lines.map((line) => Number(getComputedStyle(line).opacity))"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    settings = Settings(steps=10, length=16, dim=16, num_heads=2, num_layers=1, seeds=2, held_out=512, device="cpu")
    compare(output=folder, schemes=SCHEMES, settings=settings)
    return (folder / "report.html").as_uri()


@every_screen
def test_nothing_is_cut_off_and_each_line_has_its_own_number_and_colour(open_page, report, screen):
    page = open_page(report, **screen)
    assert cut_off(page) == []
    assert (greys(page.locator("h1")).mean() < 128) == (screen["theme"] == "dark")
    charts = [figure.locator(".entry").evaluate_all(LINES) for figure in page.locator(".lines").all()]
    assert list(map(len, charts)) == [10, 10, 7]  # rotary+yarn comes unasked
    assert {line["name"] for line in charts[0]} == {*SCHEMES, "rotary+yarn"}
    assert (
        len({(line["name"], line["number"], line["badge"], line["color"]) for lines in charts for line in lines}) == 10
    )
    for lines in charts:
        for a, b in itertools.combinations(lines, 2):
            assert a["badge"] == a["number"] != b["number"]
            assert a["color"] != b["color"]
            assert abs(complex(*a["at"]) - complex(*b["at"])) >= 19  # the width of a number's circle


def test_the_arrow_keys_bring_out_each_line_in_turn_with_its_chart_in_view(open_page, report):
    page = open_page(report, **PHONE)
    figure = page.locator(".lines").first
    assert figure.bounding_box()["height"] < PHONE["height"]
    figure.get_by_role("radio", name="all").focus()
    pictures = {greys(figure.locator(".axes")).tobytes()}
    for index in range(10):
        page.keyboard.press("ArrowDown")
        assert figure.locator(".line").evaluate_all(OPACITIES) == [1 if n == index else 0.15 for n in range(10)]
        pictures.add(greys(figure.locator(".axes")).tobytes())
    assert len(pictures) == 11


def test_a_tap_brings_out_a_line(open_page, report):
    figure = needs_touch(open_page(report, has_touch=True, **PHONE)).locator(".lines").last
    figure.get_by_text("alibi").tap()
    assert figure.locator(".line").evaluate_all(OPACITIES).count(1) == 1

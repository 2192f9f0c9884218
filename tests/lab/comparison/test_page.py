import dataclasses
from html.parser import HTMLParser

from posenc.lab.comparison.page import render
from posenc.plot import html


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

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
    assert all(html.LEFT <= x <= html.RIGHT and html.TOP <= y <= html.BOTTOM for line in lines for x, y in line)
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

import dataclasses
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch

import posenc
from posenc.lab.comparison import Comparison
from posenc.lab.comparison.page import render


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
    assert all(0 <= x <= 100 and 0 <= y <= 100 for line in lines for x, y in line)
    assert [image["src"][:15] for image in page.all("img")] == ["data:image/png;"] * 2
    assert not any(tag in ("script", "link") or "href" in attributes for tag, attributes in page.tags)
    assert all(cell in page.text for score in found.scores for cell in score.cells())


def test_names_of_files_and_schemes_stay_text(trial):
    name = """<b id="x">{{ 7 * 7 }} &amp; 'a'</b>"""
    found = trial(schemes={name: "learned"})
    page = Page(render(dataclasses.replace(found, text=dataclasses.replace(found.text, sources=(name + ".txt",)))))
    assert {"id": "x"} not in page.all("b")
    assert name + ".txt" in page.text
    assert page.all("img")[0]["alt"] == f"The table of {name}"


def first_bins(page):
    """The first eight points of each line of the loss by position."""
    return [line["points"].split()[:8] for line in page.all("polyline") if len(line["points"].split()) in (8, 64)]


def test_the_loss_by_position_is_on_the_same_bytes_for_a_table_that_ends(trial):
    def table(rows):
        zeros = posenc.Learned(rows, 16).requires_grad_(False)
        zeros.weight.zero_()
        return zeros

    found = trial(schemes={"ends": table(8), "none": "none"})  # the same model, but that one cannot go on
    ends, none = found.runs
    assert ends.openings == pytest.approx(none.by_position[:8], abs=2e-4)
    assert ends.by_position != pytest.approx(none.by_position[:8], abs=0.01)
    short, long = (
        torch.tensor([list(map(float, at.split(","))) for at in line]) for line in first_bins(Page(render(found)))
    )
    torch.testing.assert_close(short, long, atol=0.1, rtol=0)


def test_a_released_folder_leaves_out_the_line_that_it_has_only_for_other_bytes():
    stored = Comparison.load(Path(__file__).parents[2] / "released/results-v1.json")
    page = Page(render(stored))
    assert "Not drawn for learned: these results hold its losses by position only for other bytes" in page.text
    assert len(first_bins(page)) == sum(None not in score.means for score in stored.scores) > 0


def test_a_run_that_diverged_gets_a_message_and_no_empty_chart(trial, tmp_path):
    trial(learning_rate=1e30)
    page = Page((tmp_path / "out/report.html").read_text(encoding="utf-8"))
    assert not page.all("figure")
    assert len(re.findall(r"Nothing to draw for rotary.*: training diverged at step", page.text)) == 3


def test_a_finished_folder_gets_a_new_report_with_its_findings_drawn_again(trial, tmp_path):
    found = trial()
    (tmp_path / "out/report.html").unlink()
    (tmp_path / "out/results.json").write_text(dataclasses.replace(found, findings=("An old claim.",)).to_json())
    assert trial() == found
    assert "An old claim" not in (tmp_path / "out/report.html").read_text(encoding="utf-8")

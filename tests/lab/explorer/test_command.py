"""`posenc explore`, and the models that the page carries. No browser is needed."""

import re

import pytest
import torch

import posenc
from posenc.lab.explorer import models, training


@pytest.fixture
def opened(tmp_path, monkeypatch):
    addresses = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("webbrowser.open", lambda address: addresses.append(address) or True)
    return addresses


def test_it_writes_one_small_file_that_refers_to_no_other_and_opens_it(cli, opened, tmp_path):
    assert cli("explore", "a <b> 獅子") == (0, "Wrote explore.html.\n", "")
    (path,) = tmp_path.iterdir()
    page = path.read_text(encoding="utf-8")
    assert opened == [path.as_uri()]
    assert path.stat().st_size < 3_000_000
    assert 'value="a &lt;b&gt; 獅子"' in page
    assert not re.findall(r'(?:src|href)="(?!#|data:)', page)


def test_it_replaces_no_file_unasked(cli, opened, tmp_path):
    mine = tmp_path / "explore.html"
    mine.write_text("mine")
    assert cli("explore", "--no-open")[1] == "Wrote explore-2.html.\n"
    assert "--force" in cli("explore", "-o", mine)[2]
    assert (mine.read_text(), opened) == ("mine", [])
    assert cli("explore", "-o", mine, "--force")[0] == 0
    assert "<figure>" in mine.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([" "], "no words"), (["a " * 25], "at most 24"), (["a" * 401], "401 characters"), (["-o", "a.txt"], ".html")],
)
def test_bad_input_writes_nothing(cli, opened, tmp_path, arguments, message):
    status, _, error = cli("explore", *arguments)
    assert status != 0
    assert message in error
    assert not list(tmp_path.iterdir())


def test_the_models_behave_as_the_page_says():
    trained = models.TRAINED_LENGTH - models.LAG
    curves = {name: torch.tensor(models.accuracy_by_position(model)) for name, model in models.trained().items()}
    assert {name for name, curve in curves.items() if curve[:trained].mean() < 0.99} == {"none"}
    assert len(curves.pop("learned")) == trained
    assert curves.pop("alibi").min() > 0.97
    assert max(curve[-20:].mean() for curve in curves.values()) < 0.3


@pytest.mark.slow
def test_the_training_script_teaches_the_task():
    model = training.train("rotary", steps=150)
    assert isinstance(model.encoding, posenc.Rotary)
    assert min(models.accuracy_by_position(model)[: models.TRAINED_LENGTH - models.LAG]) > 0.9

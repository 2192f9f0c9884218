import json
from pathlib import Path

import pytest

from posenc.lab.comparison import Comparison
from posenc.lab.comparison.page import render

# Written by release 0.1.0. Never edit or remake it: files like it are on users' disks.
STORED = Path(__file__).parents[2] / "released" / "results-v1.json"


def within(stored, now):
    """Whether everything stored is still there. Later releases may add fields."""
    if isinstance(stored, dict):
        return all(key in now and within(value, now[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(now) and all(map(within, stored, now))
    return stored == now


def test_a_stored_file_still_opens_whole():
    found = Comparison.load(STORED)
    assert within(json.loads(STORED.read_bytes()), json.loads(found.to_json()))
    assert found.settings.lengths == (8, 16, 32, 64)
    assert [(run.scheme, run.seed) for run in found.runs[2:4]] == [("rotary+yarn", 0), ("learned", 1)]
    assert f"{found.scores[1].means[3]:.3f} <small>± " in render(found)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-50], "is damaged"),
        (lambda text: "[]", "lacks version"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "format version 2, but this reads 1; upgrade"),
        (lambda text: text.replace('"seed": 1', '"seed": "one"'), "seed: Input should be a valid integer"),
        (lambda text: text.replace('"sha256"', '"md5"'), "sha256: Field required"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, damage, message):
    (tmp_path / "results.json").write_text(damage(STORED.read_text()))
    with pytest.raises(ValueError, match=f"results.json .*{message}"):
        Comparison.load(tmp_path)

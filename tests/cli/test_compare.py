import inspect
import io
import json
import sys

import pytest

import posenc
from posenc.cli.compare import compare
from posenc.lab.comparison import Comparison, Settings, training

TINY = ["--steps", 3, "--length", 8, "--dim", 16, "--heads", 2, "--layers", 1, "--held-out", 256, "--device", "cpu"]
LINES = [f"Le café n° {n} a {n * n % 17} tables.\n" for n in range(100)]
TEXT = "".join(LINES)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clean.txt").write_bytes(TEXT.encode())


@pytest.fixture
def outcome(cli):
    def run(*arguments, output="out"):
        status, out, err = cli("compare", *arguments, "-o", output, "--schemes", "alibi", "--json", *TINY)
        assert (status, err) == (0, "")
        return json.loads(out)["text"]["sha256"], json.loads(out)["runs"][0]["losses"]

    return run


def test_the_table_has_the_figures_of_the_file_and_json_is_the_file(cli, tmp_path):
    command = ["compare", "-o", "[red]out", "--schemes", "learned, ALiBi", "--schemes", "none", "--seeds", 2, *TINY]
    status, out, err = cli(*command)
    assert (status, err) == (0, "")
    found = Comparison.load("[red]out")
    assert [score.scheme for score in found.scores] == ["learned", "alibi", "none"]
    rows = [" ".join(line.split()) for line in out.splitlines()]
    assert all(" ".join(score.cells()) in rows for score in found.scores)
    assert all(finding in rows for finding in found.findings)
    assert "[red]out" in rows[-1]
    assert json.loads(cli(*command, "--json")[1]) == json.loads((tmp_path / "[red]out/results.json").read_bytes())


def test_the_options_have_the_defaults_of_the_settings_and_list_the_schemes():
    options = inspect.signature(compare).parameters
    assert {name: options[name].default for name in vars(Settings())} == vars(Settings())
    assert ",".join(posenc.SCHEMES) in options["schemes"].annotation.__metadata__[0].help


@pytest.mark.parametrize(
    ("files", "arguments"),
    [
        ({"a": TEXT.replace("\n", "\r\n").encode("utf-8-sig")}, ["a"]),
        ({"a": TEXT.replace("\n", "\r").encode("utf-16")}, ["a"]),
        ({"a": TEXT.encode("cp1252")}, ["a", "--encoding", "cp1252"]),
        ({"b": "".join(LINES[:40]).strip().encode(), "a": "".join(LINES[40:]).strip().encode()}, ["b", "a"]),
        ({"in/a": "".join(LINES[:40]).encode("utf-16"), "in/b": "".join(LINES[40:]).encode()}, ["in"]),
        ({}, ["-"]),
    ],
)
def test_text_as_people_save_it_gives_the_result_of_the_clean_file(outcome, tmp_path, monkeypatch, files, arguments):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode("utf-8-sig"))))
    (tmp_path / "in").mkdir()
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    assert outcome(*arguments) == outcome("clean.txt", output="clean")


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "is empty"), (b"\x89PNG\0", "is binary"), (b"short", "at least 650"), (TEXT.encode("cp1252"), "--encoding")],
    ids=["empty", "binary", "short", "cp1252"],
)
def test_a_bad_file_gets_one_line_and_leaves_nothing(cli, tmp_path, data, message):
    (tmp_path / "bad.txt").write_bytes(data)
    status, out, err = cli("compare", "bad.txt", "-o", "out", "--schemes", "none", *TINY)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad.txt", "clean.txt"]


def test_ctrl_c_says_how_to_resume(cli, outcome, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(training, "learning_rate", interrupt)
        status, out, err = cli("compare", "clean.txt", "-o", "out", "--schemes", "alibi", *TINY)
    assert (status, out, err) == (130, "", "posenc: stopped; run the same command again to resume\n")
    assert outcome("clean.txt") == outcome("clean.txt", output="unbroken")

"""info, explain, table, order and plot."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import posenc
from posenc.lab import table_files
from tests.processes import python


def test_help_answers_without_torch():
    script = """
import sys
from posenc.cli import app, main
for words in [[], *([command.callback.__name__] for command in app.registered_commands)]:
    try:
        main([*words, "--help"])
    except SystemExit as stop:
        assert stop.code == 0
print("torch" in sys.modules)
"""
    assert python("-c", script).endswith("False\n")


def test_info(cli):
    live = {row["name"]: row["available"] for row in json.loads(cli("info", "--json")[1])["backends"]}
    assert live == {status.name: status.available for status in posenc.backends()}
    assert "plain PyTorch" in cli("info")[1]


def test_explain(cli):
    status, out, _ = cli("explain", "the cat sat", "--dim", 4)
    assert status == 0
    assert "1.809297  0.583853  1.119999  2.199800" in out
    words = json.loads(cli("explain", "a b a", "--dim", 3, "--json")[1])["words"]
    assert [word["embedding"] for word in words] == [[0.1, 0.2, 0.3], [0.4, 0.5, 0.6], [0.1, 0.2, 0.3]]


def explained(cli, scheme, dim=2):
    return json.loads(cli("explain", "the cat sat", "--dim", dim, "--scheme", scheme, "--json")[1])["words"]


def test_explain_works_other_schemes_as_one_would_by_hand(cli):
    assert explained(cli, "learned")[1]["sum"] == pytest.approx([0.33, 0.44])
    cat = explained(cli, "Rotary")[1]  # (0.3, 0.4), turned by one radian
    assert cat["rotated"] == pytest.approx([-0.174498, 0.468562], abs=1e-6)
    assert cat["scores"][1] == pytest.approx(cat["plain"][1]) == pytest.approx(0.25 / 2**0.5)
    sat = explained(cli, "alibi")[2]
    assert sat["scores"] == pytest.approx([0.17 / 2**0.5 - 1, 0.39 / 2**0.5 - 0.5, 0.61 / 2**0.5])
    assert sum(sat["weights"]) == pytest.approx(1)
    cat = explained(cli, "t5")[1]
    assert (cat["distances"], cat["buckets"], cat["bias"]) == ([-1, 0, 1], [1, 0, 17], [0.01, 0, 0.17])


@pytest.mark.parametrize(
    ("scheme", "row"), [("learned", "+ PE"), ("rotary", "rotated"), ("alibi", "+ bias"), ("t5", "bucket")]
)
def test_explain_prints_each_scheme(cli, scheme, row):
    rows = [
        line for line in cli("explain", "a b c", "--scheme", scheme)[1].splitlines() if line.strip().startswith(row)
    ]
    assert len(rows) == 3


def test_explain_abridges(cli):
    out = cli("explain", " ".join(f"w{n}" for n in range(500)), "--dim", 512)[1]
    assert len(out) < 5000
    assert "w499" in out
    assert "492 more" in out


@pytest.mark.parametrize("command", ["explain", "order"])
def test_text_prints_as_typed(command, cli):
    words = ["[bold]x[/bold]", "[/oops]", ":smile:", "猫", "قطة", "a\\"]
    out = cli(command, " ".join([*words, "\x1b[31mred"]))[1]
    assert all(word in out for word in words)
    assert "\x1b" not in out


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("t.npy", "float16"),
        ("t.NPY", "float64"),
        ("t.safetensors", "bfloat16"),
        ("t.csv", "float32"),
        ("t.csv", "float64"),
    ],
)
@pytest.mark.parametrize("length", [0, 50])
@pytest.mark.filterwarnings("ignore:loadtxt")
def test_table(name, dtype, length, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(table_files, "BLOCK_VALUES", 100)
    path = tmp_path / name
    status, out, _ = cli(
        "table", length, 7, "-o", path, "--preset", "marian", "--offset", -3, "--dtype", dtype, "--json"
    )
    assert (status, json.loads(out)["bytes"]) == (0, path.stat().st_size)
    if path.suffix == ".safetensors":
        table = load_file(path)["table"]
    else:
        table = torch.tensor(np.loadtxt(path, dtype, delimiter=",").reshape(-1, 7) if "csv" in name else np.load(path))
    expected = posenc.Sinusoidal.preset("marian", 7).table(length, offset=-3, dtype=getattr(torch, dtype))
    torch.testing.assert_close(table, expected, rtol=0, atol=0)


def test_an_interrupted_table_leaves_the_old_file(cli, tmp_path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    (path := tmp_path / "t.npy").write_text("mine")
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", interrupt)
        assert cli("table", 5, 4, "-o", path, "--force")[0] == 130
    assert "already exists" in cli("table", 5, 4, "-o", path)[2]
    assert ([*tmp_path.iterdir()], path.read_text()) == ([path], "mine")
    assert cli("table", 5, 4, "-o", path, "--force")[0] == 0
    assert np.load(path).shape == (5, 4)


def test_a_table_that_cannot_fit(cli, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    error = cli("table", 10**6, 512, "-o", tmp_path / "t.npy")[2]
    assert "would take 2,048,000,128 bytes, but its disk has 1,000,000,000 free" in error
    usage = usage._replace(free=100)
    assert "would take 288 bytes, but its disk has 100 free" in cli("table", 10, 4, "-o", tmp_path / "t.npy")[2]
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_order(cli):
    found = json.loads(cli("order", "--train", "--steps", 50, "--json")[1])
    assert found["shifts"]["words"] == ["lion", "kills", "tiger"]
    for scheme, moved in found["shifts"]["distances"].items():
        blind = scheme in ("none", "alibi")  # symmetric ALiBi cannot tell a sentence from its reversal
        assert max(moved) < 1e-5 if blind else min(moved) > 1e-3
        assert found["training"][scheme]["held_out"] == (0.5 if blind else 1.0)


@pytest.mark.parametrize(
    ("arguments", "reasons"),
    [
        ([], {"none": "blind", "alibi": "symmetric"}),
        (["--reorder", "rotate"], {"none": "blind"}),
        (["a b c d e", "--reorder", "shuffle"], {"none": "blind"}),
        (["--causal"], {}),
        (["a b", "a b"], dict.fromkeys(posenc.SCHEMES, "same_sentence")),
        (["a b c", "a b d", "--causal"], dict.fromkeys(posenc.SCHEMES, "same_beginning")),
    ],
)
def test_order_knows_why_a_row_is_zero(cli, arguments, reasons):
    assert json.loads(cli("order", *arguments, "--json")[1])["shifts"]["reasons"] == reasons
    assert cli("order", *arguments)[1].count("Zero for") == len(set(reasons.values()))


def test_order_with_awkward_sentences(cli):
    assert "no word in common" in cli("order", "a b", "c d")[1]
    assert "vectors move" not in cli("order", "a b", "a b c", "--causal")[1]
    assert "differ in their words" in cli("order", "a b", "a c")[1]
    shifts = json.loads(cli("order", "a a b", "b a a", "--schemes", "none", "--json")[1])["shifts"]
    assert shifts["words"] == ["a", "a (2)", "b"]
    assert max(shifts["distances"]["none"]) < 1e-5


@pytest.mark.parametrize(
    ("kind", "name", "start", "options"),
    [
        ("heatmap", "p.png", b"\x89PNG", ["--scheme", "whisper", "--length", 10**9]),
        ("waves", "p.svg", b"<?xml", ["--channels", "0,1,5"]),
        ("similarity", "p.pdf", b"%PDF", ["--scheme", "learned"]),
        ("bounds", "p.png", b"\x89PNG", []),
        ("wavelengths", "p.png", b"\x89PNG", ["--rules", "dynamic,llama3"]),
        ("scores", "p.png", b"\x89PNG", []),
        ("biases", "p.png", b"\x89PNG", ["--scheme", "t5"]),
        ("patches", "p.png", b"\x89PNG", ["--shape", "3,5"]),
    ],
)
def test_plot(kind, name, start, options, cli, tmp_path):
    assert cli("plot", kind, "-o", tmp_path / name, *options)[0] == 0
    assert (tmp_path / name).read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nonsense"], "No such command"),
        (["explain", " "], "no words"),
        (["explain", "a", "--dim", "x"], "--dim"),
        (["explain", "a", "--dim", 10**9], "at most 65,536"),
        (["table", 5, 4], "--output"),
        (["table", 5, 4, "-o", "t.txt"], ".npy, .safetensors or .csv"),
        (["table", 5, 4, "-o", "no/t.npy"], "no folder"),
        (["table", 5, 4, "-o", "t.npy", "--dtype", "bfloat16"], "no bfloat16"),
        (["table", 10**12, 4, "-o", "t.npy"], "limit of 2^36"),
        (["explain", "--scheme", "rope"], "rotary"),
        (["explain", "--scheme", "rotary", "--dim", 3], "--dim 4"),
        (["order", "--reorder", "sort"], "shuffle"),
        (["order", "a b", "b a", "--reorder", "rotate"], "leave out either"),
        (["order", "", "a"], "first sentence has 0 words"),
        (["order", "--schemes", "rope"], "none, index, sinusoidal, learned, rotary, alibi, t5"),
        (["plot", "pie", "-o", "p.png"], "choose from heatmap"),
        (["plot", "heatmap", "-o", "p.gif"], ".png, .svg, .pdf"),
        (["plot", "heatmap", "-o", "no/p.png"], "no folder"),
        (["plot", "heatmap", "-o", "p.png", "--scheme", "alibi"], "no vector for each position"),
        (["plot", "heatmap", "-o", "p.png", "--heads", 2], "no use for heads"),
        (["plot", "waves", "-o", "p.png", "--channels", "999"], "at most 127"),
    ],
)
def test_errors_are_one_line(arguments, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, error = cli(*arguments)
    assert status != 0
    assert message in error
    assert (out, error.count("\n"), list(tmp_path.iterdir())) == ("", 1, [])

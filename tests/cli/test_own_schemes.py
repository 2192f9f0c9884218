"""A scheme from another package, in every command."""

import json
import sys

import pytest

from posenc.lab.comparison import Comparison
from tests.processes import torchrun

TINY = ["--steps", 3, "--length", 8, "--dim", 16, "--heads", 2, "--layers", 1, "--held-out", 256]
MODULE = """
import torch, posenc

class Logarithmic(posenc.RelativeBias):
    def at(self, distances, dtype):
        return (distances.sign() * distances.abs().to(dtype).log1p()).expand(self.num_heads, *distances.shape)

class Ramp(posenc.Additive):
    def encode(self, positions, *, dtype=None):
        return (positions[..., None] / torch.arange(1, self.dim + 1)).tanh().to(dtype)

def bias(model): return Logarithmic(model.num_heads)
def Table(model): return Ramp(model.dim)
def rope(model): return posenc.RotaryBase(model.head_dim, [1.0, 0.5])
def grid(model): return posenc.MultiAxisRotary(model.head_dim, base=50)
posenc.register("Named", bias)
"""


@pytest.fixture(autouse=True)
def _a_package_in_the_working_folder(tmp_path, monkeypatch, registry):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/schemes.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("outside", "outside.schemes"):
        sys.modules.pop(name, None)


def test_order_takes_repeated_flags_any_case_and_a_factory(cli):
    out = cli(
        "order", "--schemes", "Rotary, none", "--schemes", "named", "--schemes", "outside.schemes:Table", "--json"
    )
    distances = json.loads(out[1])["shifts"]["distances"]
    assert list(distances) == ["rotary", "none", "Named", "outside.schemes:Table"]
    assert [distances[name][0] > 1e-3 for name in distances] == [True, False, True, True]


@pytest.mark.parametrize(
    ("kind", "factory"),
    [("heatmap", "Table"), ("bounds", "Table"), ("biases", "bias"), ("wavelengths", "rope"), ("patches", "grid")],
)
def test_plot(kind, factory, cli, tmp_path):
    for name, scheme in (("own.png", ["--scheme", f"outside.schemes:{factory}"]), ("usual.png", [])):
        assert cli("plot", kind.upper(), "-o", name, *scheme)[::2] == (0, "")
    assert (tmp_path / "own.png").read_bytes() != (tmp_path / "usual.png").read_bytes()


@pytest.mark.slow
def test_compare_alone_and_under_torchrun(cli, tmp_path):
    arguments = "compare", "--schemes", "outside.schemes:bias,none", *TINY
    assert cli(*arguments, "-o", "one")[::2] == (0, "")
    torchrun("-m", "posenc", *arguments, "-o", "two", cwd=tmp_path)
    (own, none), (shared, _) = Comparison.load("one").runs, Comparison.load("two").runs
    assert own.losses != none.losses
    assert shared.losses == pytest.approx(own.losses, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent:make", "cannot import the scheme absent:make: No module named 'absent'"),
        ("outside.schemes:typo", "has no attribute 'typo'"),
        ("outside.schemes:torch", "must be a function from a ModelSpec"),
    ],
)
def test_a_wrong_name_is_one_line(name, message, cli):
    status, out, error = cli("order", "--schemes", name)
    assert (status, out, error.count("\n")) == (1, "", 1)
    assert message in error

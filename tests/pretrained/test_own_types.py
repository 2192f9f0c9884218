"""A user's own model type, and a new kind of encoding."""

import sys

import pytest

import posenc
from posenc.pretrained import extend, families, from_config, inspect, kinds, load, model_types, plots, register_family
from tests.pretrained import tiny

KIND = """
from dataclasses import dataclass

from posenc import ALiBi
from posenc.pretrained.keys import Key
from posenc.pretrained.kinds import Kind, Part


@dataclass(frozen=True, kw_only=True)
class Row(Kind):
    reach: Key

    def read(self, config):
        reach = self.reach.read(config)
        return [Part(row=self, name="", scheme="ramp", encoding=ALiBi(1, slopes=[1 / reach]), length=reach)]

    @classmethod
    def lengthen(cls, parts, request, change):
        parts[0].row.reach.write(change.config, request.size)
"""


@pytest.fixture(autouse=True)
def _forget(monkeypatch):
    monkeypatch.setattr(families, "_REGISTERED", {})


def test_a_registered_type_is_read_like_its_model_but_for_the_differences():
    register_family("mine", like="llama", layout="interleaved", base_key="theta", heads="n_heads", length=99)
    config = {"model_type": "mine", "theta": 50, "n_heads": 64, "rope_scaling": {"type": "dynamic", "factor": 2}}
    expected = posenc.Rotary(64, base=50, layout="interleaved", scaling=posenc.scaling.DynamicNTK(2, 99))
    assert repr(from_config(config)) == repr(expected)
    assert "mine" in model_types()
    assert from_config({"model_type": "llama"}).layout == "half"


def test_a_registered_type_serves_inside_another_and_in_a_checkpoint(tmp_path):
    register_family("mine", like="gpt2")
    assert from_config({"model_type": "llava", "text_config": {"model_type": "mine"}}).max_length == 1024
    tiny.save(tmp_path / "source", "gpt2")
    tiny.edit(tmp_path / "source", model_type="mine")
    extend(tmp_path / "source", tmp_path / "out", length=40, method="interpolate", check=False)
    assert load(tmp_path / "out").max_length == 40


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {}, "already knows llama"),
        (None, {}, "model_type must be a name"),
        ("mine", {"like": "lama"}, "unknown like 'lama'"),
        ("mine", {"layuot": "half"}, "no 'layuot' to differ in; it has .*layout"),
        ("mine", {"layout": "pairs"}, "layout cannot be 'pairs'"),
        ("mine", {"causal": "yes"}, "causal must be"),
    ],
)
def test_bad_registrations(name, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        register_family(name, **options)
    assert "mine" not in model_types()


def test_a_new_kind_is_one_module_and_a_row(tmp_path, monkeypatch):
    (tmp_path / "ramp.py").write_text(KIND)
    monkeypatch.setattr(kinds, "__path__", [*kinds.__path__, str(tmp_path)])
    monkeypatch.setattr(kinds, "_IN_USE", {})
    families._REGISTERED["mine"] = families.family_from({"rows": [{"kind": "ramp", "reach": ["reach", 8]}]})
    del sys.modules[f"{kinds.__name__}.ramp"]
    tiny.save(source := tmp_path / "source", "llama")
    (source / "config.json").write_text('{"model_type": "mine", "reach": 16}')

    assert load(source).slopes.tolist() == [1 / 16]
    assert plots.encodings(inspect(source)).axes[0].get_title() == "ramp"
    extend(source, tmp_path / "out", length=64, check=False)
    assert [(part.scheme, part.length) for part in inspect(tmp_path / "out").parts] == [("ramp", 64)]


@pytest.mark.parametrize(
    "difference", [{"length": None}, {"base_key": 5e5}, {"angles": "x"}, {"heads": None, "head_dim": None}]
)
def test_a_difference_of_the_wrong_type_is_refused(difference):
    with pytest.raises(ValueError, match=next(iter(difference))):
        register_family("odd", like="llama", **difference)

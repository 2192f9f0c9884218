"""A user's own model type, and a new kind of encoding."""

from dataclasses import dataclass

import pytest

import posenc
from posenc.pretrained import extend, from_config, inspect, load, model_types, plots, register_family
from posenc.pretrained.describe import families
from posenc.pretrained.describe.readers import READERS, ConfigReader, Part
from posenc.pretrained.source.keys import Key
from tests.pretrained import tiny


@dataclass(frozen=True, kw_only=True)
class RampReader(ConfigReader):
    reach: Key

    def read(self, config):
        reach = self.reach.read(config)
        return [Part(reader=self, name="", scheme="ramp", encoding=posenc.ALiBi(1, slopes=[1 / reach]), length=reach)]

    @classmethod
    def lengthen(cls, parts, request, change):
        parts[0].reader.reach.write(change.config, request.size)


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


def test_a_new_kind_is_one_reader_and_a_row(tmp_path, monkeypatch):
    monkeypatch.setitem(READERS, "ramp", RampReader)
    families._REGISTERED["mine"] = families.family_from({"rows": [{"kind": "ramp", "reach": ["reach", 8]}]})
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

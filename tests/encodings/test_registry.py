import pytest

import posenc
from posenc import ModelSpec, build
from posenc.lab import Transformer


def test_a_scheme_uses_what_it_needs():
    model = {"dim": 24, "num_heads": 3, "max_length": 50, "causal": True}
    assert build("learned", **model).weight.shape == (50, 24)
    assert (build("rotary", **model).head_dim, build("rotary", **model, head_dim=16).head_dim) == (8, 16)
    assert not build("t5", **model).bidirectional
    assert build("sinusoidal", **model, base=100).base == 100


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("rope", {}, "choose from none, index, sinusoidal, learned, rotary, alibi, t5"),
        ("learned", {}, "needs max_length"),
        ("t5", {}, "needs causal"),
        ("rotary", {"num_heads": 5}, "needs head_dim"),
        ("alibi", {"base": 5}, "no option base; it has slopes"),
        ("none", {"base": 5}, "no option base"),
    ],
)
def test_wrong_arguments(name, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(name, **{"dim": 24, "num_heads": 3} | options)


def test_a_registered_scheme_gets_the_model_and_the_options(registry):
    calls = []
    posenc.register("Mine", lambda model, **options: calls.append((model, options)) or posenc.ALiBi(model.num_heads))
    assert build("Mine", dim=24, num_heads=3, rate=2).num_heads == 3
    assert Transformer(5, dim=8, num_heads=2, num_layers=1, encoding="Mine", causal=True).encoding.num_heads == 2
    assert calls == [(ModelSpec(24, 3, 8, None, None), {"rate": 2}), (ModelSpec(8, 2, 4, 2048, True), {})]
    assert posenc.registered_schemes()[-1] == "Mine"
    assert "Mine" not in posenc.SCHEMES


@pytest.mark.parametrize(
    ("name", "factory", "message"),
    [
        ("ALiBi", posenc.Encoding, "already registered"),
        ("a,b", posenc.Encoding, "letters, digits"),
        ("mine", posenc.ALiBi(2), "must be a function"),
        ("mine", lambda model: None, "must return a posenc.Encoding, but gave None"),
    ],
)
def test_wrong_registrations(name, factory, message, registry):
    with pytest.raises((ValueError, TypeError), match=message):
        posenc.register(name, factory) or build(name, dim=4, num_heads=1)

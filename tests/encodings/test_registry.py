import pytest

from posenc import build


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

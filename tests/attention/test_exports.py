"""`bias` and `score_mod`, given positions."""

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

import posenc
from posenc._ops.attention import exports
from tests.attention.dense import build, dense
from tests.oracle import close

INDEX = torch.arange(6)
PLACES = [
    {"positions": INDEX.roll(2), "q_positions": torch.tensor([5, 1, 9])},
    {"positions": torch.stack((INDEX, INDEX**2))},
    {"q_positions": torch.tensor([[0, 1, 2], [3, 4, 5]])},
    {"positions": INDEX * 10**7},
]


@pytest.mark.parametrize("name", ["alibi", "t5"])
@pytest.mark.parametrize("places", PLACES)
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_they_give_what_attend_does(name, places, monkeypatch):
    pe, (q, k, v) = build(name, 2).requires_grad_(False), torch.randn(3, 2, 2, 6, 16, dtype=torch.float64)
    q, is_batched = q[:, :, :3], any(x.ndim == 2 for x in places.values())
    expected = dense(pe, q, k, v, **places)
    for small in (exports.SMALL_BIAS, 0):
        monkeypatch.setattr(exports, "SMALL_BIAS", small)
        bias = pe.bias(3, 6, dtype=torch.float64, **places)
        assert bias.shape == (2,) * is_batched + (2, 3, 6)
        close(dense(posenc.Encoding(), q, k, v, bias=bias), expected, 1e-12)
    torch.compiler.reset()
    close(flex_attention(q, k, v, pe.score_mod(3, 6, **places)), expected, 1e-6)


@pytest.mark.parametrize(
    ("lengths", "places", "message"),
    [
        ((7, 6), {}, "pass q_positions"),
        ((3, 5), {"positions": INDEX}, r"must be \(5,\) or \(batch, 5\)"),
        ((6, 6), {"positions": INDEX.expand(2, 6), "q_positions": INDEX.expand(3, 6)}, "give the same batch"),
    ],
)
def test_wrong_positions(lengths, places, message):
    for method in (posenc.ALiBi(2).bias, posenc.ALiBi(2).score_mod):
        with pytest.raises(ValueError, match=message):
            method(*lengths, **places)

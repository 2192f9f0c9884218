import pytest
import torch

import posenc
from tests.oracle import close


def test_the_factor_rises_at_each_multiple_of_the_length():
    positions = torch.tensor([-5, 8191, 8192, 24576])
    close(posenc.QueryTemperature(0.1, 8192).factors(positions), [1, 1, 1.069315, 1.138629])
    close(posenc.QueryTemperature(0.1, 8192, start=1).factors(positions - 1), [1, 1, 1.069315, 1.138629])


def test_ministral_3_on_top_of_yarn():
    from transformers.models.ministral3.modeling_ministral3 import get_llama_4_attn_scale

    rope, positions = posenc.Rotary(8, scaling=posenc.scaling.YaRN(4, 16)), torch.randint(99, (2, 5))
    q, k = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8)
    ours = posenc.Compose(rope, posenc.QueryTemperature(0.1, 16)).rotate(q, k, positions)
    close(ours[0], rope(q, positions) * get_llama_4_attn_scale(positions, 0.1, 16))
    close(ours[1], rope(k, positions))


@pytest.mark.parametrize("start", [0, 1])
def test_rotate_scales_from_the_first_position_that_needs_it(start):
    pe, q = posenc.QueryTemperature(1, 8, start=start), torch.ones(1, 1, 3, 2)
    for offset in range(3, 8):
        assert torch.equal(pe.rotate(q, q, offset=offset)[0], pe(q, offset=offset))


def test_in_place_beside_rotary():
    pe, (q, k) = posenc.Compose(posenc.Rotary(4), posenc.QueryTemperature(1, 2)), torch.randn(2, 1, 1, 5, 4)
    expected = pe.rotate(q, k)
    pe.rotate(q, k, inplace=True)
    torch.testing.assert_close((q, k), expected)


def test_build_takes_the_length_from_the_model():
    assert posenc.build("temperature", dim=8, num_heads=2, max_length=64).length == 64

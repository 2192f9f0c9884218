from functools import partial

import pytest
import torch
import transformers as hf
from torch.nn.functional import interpolate, scaled_dot_product_attention

import posenc
from posenc import GridBias
from posenc.positions import grid
from tests.oracle import close


def beit(height, width):
    from transformers.models.beit.modeling_beit import BeitRelativePositionBias

    theirs = BeitRelativePositionBias(hf.BeitConfig(image_size=(height, width), patch_size=1, num_attention_heads=2))
    theirs.relative_position_bias_table.data.normal_()
    return theirs, GridBias.from_weight(theirs.relative_position_bias_table, (height, width))


def test_swin():
    from transformers.models.swin.modeling_swin import SwinRelativePositionBias

    theirs = SwinRelativePositionBias(3, (4, 7))
    theirs.relative_position_bias_table.data.normal_()
    assert torch.equal(GridBias.from_weight(theirs.relative_position_bias_table, (4, 7)).bias(), theirs()[0])


def test_beit_and_its_bilinear_resizing():
    theirs, ours = beit(4, 4)
    assert torch.equal(ours.bias(), theirs((4, 4))[0])
    close(ours.resized((3, 7), "bilinear").bias(), theirs((3, 7))[0])


def test_beits_rows_on_a_grid_that_is_not_square():
    theirs, ours = beit(3, 5)
    assert torch.equal(ours.bias(), ours.weight[theirs.generate_relative_position_index((3, 5))].permute(2, 0, 1))


def test_resizing_from_a_window_of_7_to_12():
    pe = GridBias.from_weight(torch.arange(169.0)[:, None].sin().repeat(1, 3), (7, 7))
    for method in ("bicubic", "bilinear"):
        expected = interpolate(pe.weight.T.reshape(1, 3, 13, 13), (23, 23), mode=method).view(3, 529).T
        close(pe.resized((12, 12), method).weight, expected)
    by_timm = [0.0000078, 0.0902922, -0.8535089, 0.7331903, -0.1760756, 0.4718165]  # from timm 1.0.32
    close(pe.resized((12, 12), "geometric").weight[[0, 30, 200, 264, 265, 500], 2], by_timm)
    assert torch.equal(pe.resized((7, 7), "geometric").weight, pe.weight)


@pytest.mark.parametrize("prefix", [0, 1, 2])
def test_dropped_and_shuffled_patches_and_fewer_queries(prefix, device):
    pe = GridBias((3, 5), 2, prefix_tokens=prefix)
    pe.weight.data.normal_()
    kept = torch.rand(2, 15).argsort()[:, :9]
    tokens = torch.cat((torch.arange(prefix).expand(2, -1), prefix + kept), 1)
    bias = torch.stack([pe.bias()[:, row][:, :, row] for row in tokens])
    q, cells = torch.randn(2, 2, prefix + 9, 4), grid(3, 5)[kept]
    expected = scaled_dot_product_attention(q, q, q, bias)
    assert torch.equal(pe.bias(cells), bias)
    close(pe.attend(q, q, q, cells), expected, 1e-5)
    close(pe.attend(q[:, :, -4:], q, q, cells), expected[:, :, -4:], 1e-5)
    close(pe.attend(q[:, :, : prefix + 2], q, q, cells, q_positions=cells[:, :2]), expected[:, :, : prefix + 2], 1e-5)
    close(
        pe.attend(q[:, :, prefix:][:, :, :2], q, q, cells, q_positions=cells[:, :2]),
        expected[:, :, prefix:][:, :, :2],
        1e-5,
    )


def test_a_continuous_bias_keeps_its_values_in_a_larger_window():
    small = posenc.ContinuousGridBias((2, 3), 2)
    large = small.resized((4, 5))
    close(large.bias(grid(2, 3) + 1), small.bias(), 1e-5)
    assert large.mlp is small.mlp


def test_attached_to_torchs_own_layer():
    layer, pe, x = torch.nn.MultiheadAttention(8, 2, batch_first=True), GridBias((2, 3), 2), torch.randn(1, 6, 8)
    pe.weight.data.normal_()
    expected = layer(x, x, x, attn_mask=pe.bias())
    for ours, theirs in zip(posenc.attach(layer, pe)(x, x, x), expected, strict=True):
        close(ours, theirs)


Q = torch.zeros(1, 2, 6, 4)


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (lambda: GridBias.from_weight(torch.zeros(169, 3), (8, 8)), r"\(169, 3\).*\(225, 3\)"),
        (lambda: GridBias.from_weight(torch.zeros(169, 3), (7, 7), prefix_tokens=1), r"\(169, 3\).*\(172, 3\)"),
        (lambda: GridBias((2, 3), 3).attend(Q, Q, Q), r"\(1, 2, 6, 4\).*\(batch, 3, seq"),
        (lambda: GridBias((2, 2), 2).attend(Q, Q, Q), "4 patches.*6; use .resized"),
        (lambda: GridBias((2, 3), 2).attend(Q, Q, Q, grid(3, 2)), r"span \(3, 2\).*\(2, 3\)"),
        (lambda: GridBias((2, 3), 2).attend(Q, Q, Q, grid(2, 2)), r"\(4, 2\).*\(6, 2\)"),
        (lambda: GridBias((2, 3), 2).attend(Q, Q, Q, grid(2, 3).expand(3, -1, -1)), r"\(3, 2, 6, 6\).*\(1, 2, 6, 6\)"),
        (lambda: GridBias((2, 3), 2).attend(Q, Q, Q, q_positions=grid(2, 3), causal=True), "pass a mask"),
        (lambda: posenc.DecomposedBias((2, 3), 4).attend(Q, Q, Q, q_positions=grid(2, 3), window=2), "pass a mask"),
        (lambda: GridBias((2, 3), 2).attend(Q, Q, Q, bias=torch.zeros(5, 5)), r"\(5, 5\).*\(1, 2, 6, 6\)"),
        (lambda: GridBias((2, 3), 2).resized((4, 4), "nearest"), "bicubic, bilinear, geometric"),
    ],
)
def test_what_does_not_fit(fail, message):
    with pytest.raises(ValueError, match=message):
        fail()


@pytest.mark.parametrize("scheme", [posenc.GridBias, partial(posenc.ContinuousGridBias, hidden=1)])
def test_a_dense_bias_over_the_limit_is_refused(scheme):
    with pytest.raises(ValueError, match="a dense bias of 1 x 8 x 262,144 x 262,144 is over the limit"):
        scheme((512, 512), 8).bias()

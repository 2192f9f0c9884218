import math

import pytest
import torch
from matplotlib.figure import Figure

import posenc
from posenc import _extras, plot, scaling
from tests.oracle import close


def drawn(axes):
    return torch.tensor(axes.images[0].get_array().data)


def curve(line):
    return torch.as_tensor(line.get_ydata(orig=False))


def test_heatmap_shows_the_table_centred_on_zero():
    table = torch.rand(20, 6)
    for source in (table, table.numpy(), table[None], posenc.Learned.from_weight(table)):
        axes = plot.heatmap(source).axes[0]
        close(drawn(axes), table)
        assert axes.images[0].get_clim() == (-table.max(), table.max())


def test_outliers_do_not_bleach_a_heatmap():
    table = torch.rand(50, 50)
    table[0, 0] = 100
    assert plot.heatmap(table).axes[0].images[0].get_clim()[1] < 1


def test_long_lengths_are_sampled():
    axes = plot.similarity(posenc.Sinusoidal(8), 2**30).axes[0]
    assert drawn(axes).shape == (512, 512)
    assert "one in every 2,097,152" in axes.get_xlabel()


@pytest.mark.parametrize("function", [plot.heatmap, plot.waves, plot.similarity, plot.bounds])
@pytest.mark.parametrize(
    "source", [posenc.Rotary(8), posenc.IndexColumn(), posenc.Sinusoidal(5), torch.ones(1, 1), torch.nn.Embedding(5, 4)]
)
def test_draws_on_the_axes_given(function, source):
    axes = (figure := Figure()).subplots()
    assert function(source, ax=axes) is figure
    assert axes.get_xlabel()
    assert axes.get_ylabel()


def test_waves_mark_two_positions_with_one_sine():
    sine, cosine = plot.waves(posenc.Sinusoidal(128)).axes[1].lines[0].get_data()
    assert abs(sine[0] - sine[1]) < 0.05
    assert abs(cosine[0] - cosine[1]) > 0.5


def test_similarity_against_distance():
    close(curve(plot.similarity(posenc.Sinusoidal(2), 10).axes[1].lines[0]), torch.arange(10.0).cos())


def test_the_index_grows_and_the_sinusoid_does_not():
    for axes in plot.bounds().axes:
        index, sinusoid = map(curve, axes.lines)
        assert index[-1] > 1000 * index[0]
        assert sinusoid.max() < 2 * sinusoid.min()


def test_wavelengths_and_scores():
    lines = plot.wavelengths(posenc.Rotary(4, scaling=scaling.DynamicNTK(2, 64))).axes[0].lines
    close(curve(lines[0]), [math.tau, 300 * math.tau])
    assert curve(lines[1])[0] == 64
    rope = posenc.Rotary(8, rotary_dim=6, scaling=scaling.YaRN(4, 16))
    turned = rope(torch.ones(30, 8))
    close(curve(plot.scores(rope, 30).axes[0].lines[0]), turned @ turned[0] / 8)


def test_biases():
    assert curve(plot.biases(posenc.ALiBi(8), 3).axes[0].lines[0]).tolist() == [-1, -0.5, 0, -0.5, -1]


def test_patch_similarity():
    pe = posenc.LearnedGrid((2, 3), 8, prefix_tokens=1)
    expected = torch.cosine_similarity(pe.weight[1:], pe.weight[3:4]).view(2, 3)
    close(drawn(plot.patch_similarity(pe, patch=(0, 2)).axes[0]), expected)
    assert drawn(plot.patch_similarity(posenc.MultiAxisRotary.preset("flux"), (3, 5)).axes[0]).argmax() == 7


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setattr(_extras, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        _extras.require("matplotlib")

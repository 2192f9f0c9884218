import mpmath
import pytest
import torch
import transformers as hf

import posenc
from posenc import FourierFeatures
from posenc.testing import check_encoding
from tests.oracle import close


def test_sam_on_points_and_on_its_grid():
    from transformers.models.sam.modeling_sam import SamPositionalEmbedding

    theirs = SamPositionalEmbedding(hf.SamVisionConfig(hidden_size=4))
    ours, points = FourierFeatures.from_weight(theirs.positional_embedding), torch.rand(2, 3, 5, 2)
    close(ours.encode(points), theirs(points))
    centres = torch.tensor([[(x + 0.5, y + 0.5) for x in range(7)] for y in range(3)])
    close(ours.encode(posenc.positions.sam(3, 7)), theirs(centres[None], (3, 7)).view(21, 256))


def test_shap_e():
    from diffusers.pipelines.shap_e.renderer import posenc_nerf

    points = torch.randn(4, 5, 3, dtype=torch.float64)  # its cosine is a shifted sine, which float32 would round
    close(FourierFeatures(3, 15, kind="shap_e").encode(points, dtype=torch.float64), posenc_nerf(points), 1e-10)


def test_nerf_is_exact_in_its_highest_band():
    point = torch.tensor([0.3, -2.7])
    waves = [
        float(f(mpmath.mpf(x) * 2**n)) for n in range(20) for f in (mpmath.sin, mpmath.cos) for x in point.tolist()
    ]
    close(FourierFeatures(2, 20, kind="nerf").encode(point), point.tolist() + waves, 5e-7)


@pytest.mark.parametrize("kind", ["gaussian", "nerf"])
@pytest.mark.slow
def test_promises(kind):
    pe = FourierFeatures(2, 4, kind=kind)
    check_encoding(lambda model: FourierFeatures(2, 4, kind=kind), model=posenc.ModelSpec(pe.dim, 2))


def test_points_that_are_missing_or_of_another_width():
    with pytest.raises(ValueError, match="a point for each token"):
        FourierFeatures(2, 4)(torch.zeros(1, 6, 8))
    with pytest.raises(ValueError, match=r"\(5, 2\), but need 3 axes"):
        FourierFeatures(3, 4).encode(torch.zeros(5, 2))

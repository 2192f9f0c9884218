import pytest
import torch
from torch.nn.functional import interpolate

import posenc
from posenc import LearnedGrid, MultiAxisRotary, Rotary, SinusoidalGrid, positions
from tests import oracle
from tests.oracle import FAR, close, drift


def test_exact_at_any_coordinates(backend):
    at = torch.tensor([FAR, FAR[::-1]]).T
    close(SinusoidalGrid(16).encode(at), torch.cat((oracle.sinusoid(FAR, 8), oracle.sinusoid(FAR[::-1], 8)), 1), 5e-7)
    matrix = [[1.0, 0.3, 0.0], [-0.7, 0.001, 2.0]]
    for coordinates in (at, at.double() + 0.37):
        mp = oracle.mpmath.mpf
        angles = [mp(y) * f + mp(x) * g for y, x in coordinates.tolist() for f, g in zip(*matrix, strict=True)]
        exact = torch.stack(oracle.cos_sin(angles, [1])).view(2, -1, 3)
        close(torch.stack(MultiAxisRotary(6, frequencies=matrix).cos_sin(coordinates)), exact, 5e-7)


def test_maps_flat_tokens_and_subsets_agree(backend):
    x, cells = torch.randn(2, 3, 5, 16), positions.grid(3, 5)
    expected = SinusoidalGrid(16)(x)
    close(SinusoidalGrid(16, channels_first=True)(x.permute(0, 3, 1, 2)), expected.permute(0, 3, 1, 2))
    close(SinusoidalGrid(16)(x.flatten(1, 2), cells), expected.flatten(1, 2))
    close(SinusoidalGrid(16)(x[:, 1:, 1:], offset=1), expected[:, 1:, 1:])
    assert SinusoidalGrid(16)(x.bfloat16()).dtype == torch.bfloat16
    learned = LearnedGrid((3, 5), 16)
    close(learned(x).flatten(1, 2), learned(x.flatten(1, 2)))
    kept = torch.stack([torch.randperm(15)[:4] for _ in range(2)])
    for pe, table in (
        (sinusoid := SinusoidalGrid(16, prefix_tokens=2), sinusoid.table((3, 5))),
        (learned := LearnedGrid((3, 5), 16, prefix_tokens=2), learned.table()),
    ):
        close(pe(torch.zeros(2, 6, 16), cells[kept]), torch.cat((table[:2].expand(2, 2, 16), table[2 + kept]), 1))


def test_mae_and_dit():
    from diffusers.models.embeddings import get_2d_sincos_pos_embed, get_2d_sincos_pos_embed_from_grid
    from transformers import ViTMAEConfig
    from transformers.models.vit_mae.modeling_vit_mae import ViTMAEEmbeddings

    theirs = ViTMAEEmbeddings(ViTMAEConfig(hidden_size=24, image_size=64))
    theirs.initialize_weights()
    close(SinusoidalGrid.preset("mae", 24, prefix_tokens=1).table((4, 4)), theirs.position_embeddings[0])
    # Their grid, as MAE builds it, has the column first.
    pe, cells = SinusoidalGrid.preset("mae", 24), positions.grid(3, 5)
    close(pe.table((3, 5)), get_2d_sincos_pos_embed_from_grid(24, cells.flip(1).T.double(), output_type="pt"))
    dit = get_2d_sincos_pos_embed(24, (3, 5), base_size=16, output_type="pt")
    close(pe.encode(cells * torch.tensor([16 / 3, 16 / 5])), dit, 2e-6)


def test_rt_detr():
    from transformers.models.rt_detr.modeling_rt_detr import RTDetrSinePositionEmbedding

    theirs = RTDetrSinePositionEmbedding(32)(width=5, height=3, device=torch.device("cpu"), dtype=torch.float32)
    close(SinusoidalGrid.preset("rt_detr", 32).table((3, 5)), theirs[0])


def test_detr():
    from transformers.models.detr.modeling_detr import DetrSinePositionEmbedding

    x, mask = torch.zeros(2, 32, 4, 7), torch.ones(2, 4, 7, dtype=torch.bool)
    mask[1, 3:], mask[1, :, 5:] = False, False
    theirs = DetrSinePositionEmbedding(16, normalize=True)(x.shape, "cpu", torch.float32, mask)
    pe = SinusoidalGrid.preset("detr", 32)
    close(pe(x, mask=mask), theirs)
    close(pe(x)[1], theirs[0])
    close(pe.table((4, 7)), theirs[0].flatten(1).T)


def test_video():
    from diffusers.models.embeddings import get_3d_sincos_pos_embed

    theirs = get_3d_sincos_pos_embed(32, spatial_size=(5, 3), temporal_size=2, output_type="pt")
    close(SinusoidalGrid.preset("video", 32).table((2, 3, 5)), theirs.flatten(0, 1))


@pytest.mark.parametrize("dim", [12, 17, 22])
def test_positional_encodings(dim):
    from positional_encodings.torch_encodings import PositionalEncoding2D, PositionalEncoding3D

    for theirs, x in (
        (PositionalEncoding2D, torch.zeros(2, 3, 5, dim)),
        (PositionalEncoding3D, torch.zeros(2, 2, 3, 5, dim)),
    ):
        close(SinusoidalGrid.preset("positional_encodings", dim, axes=x.ndim - 2)(x), theirs(dim)(x))


@pytest.mark.parametrize("mode", ["bicubic", "bilinear"])
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("shape", [(3, 5), (7, 4), (2, 11)])
def test_resizing_is_interpolation(mode, antialias, align_corners, shape, device):
    options = {"mode": mode, "antialias": antialias, "align_corners": align_corners}
    pe = LearnedGrid.from_weight(torch.randn(1, 2 + 15, 6), (3, 5), prefix_tokens=2)
    image = interpolate(pe.weight[2:].T.reshape(1, 6, 3, 5), shape, **options)
    expected = torch.cat((pe.weight[:2], image[0].flatten(1).T))
    out = pe.resized(shape, **options)(torch.zeros_like(expected))
    close(out, expected, 2e-6)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), pe.weight) for y in (out, expected)))


def test_resizing_works_in_float32_and_on_any_axes(device):
    pe = LearnedGrid((2, 3, 4), 5, dtype=torch.bfloat16)
    wide = pe.weight.float().T.reshape(1, 5, 2, 3, 4)
    expected = interpolate(wide, (4, 6, 8), mode="trilinear")[0].flatten(1).T
    assert torch.equal(pe.resized((4, 6, 8), mode="bilinear").weight, expected.bfloat16())


@pytest.mark.parametrize("assignment", ["sectioned", "interleaved"])
def test_equal_coordinates_give_plain_rotary(assignment, backend):
    rope, x, at = (
        MultiAxisRotary(16, (3, 3, 2), assignment=assignment),
        torch.randn(2, 3, 5, 16),
        torch.randint(2**31, (2, 5)),
    )
    close(rope(x, at[..., None].expand(2, 5, 3)), Rotary(16)(x, at), 2e-6)
    close(rope(x, offset=7), Rotary(16)(x, offset=7), 2e-6)


def test_qwen():
    from transformers import Qwen2VLConfig, Qwen3VLConfig
    from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen2
    from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen3

    at = positions.multimodal([3, (2, 3, 5), 2])[None]
    q, k = torch.rand(1, 4, 35, 128), torch.rand(1, 2, 35, 128)
    for name, module, angles in (
        ("qwen2_vl", qwen2, qwen2.Qwen2VLRotaryEmbedding(Qwen2VLConfig().text_config)),
        ("qwen3_vl", qwen3, qwen3.Qwen3VLTextRotaryEmbedding(Qwen3VLConfig().text_config)),
    ):
        theirs = module.apply_rotary_pos_emb(q, k, *angles(q, at.permute(2, 0, 1)))
        close(torch.cat(MultiAxisRotary.preset(name).rotate(q, k, at), 1), torch.cat(theirs, 1), drift(10))
    q, cells = torch.rand(15, 4, 80), positions.grid(3, 5)
    angles = qwen2.Qwen2VLVisionRotaryEmbedding(Qwen2VLConfig().vision_config)(q, cells)
    ours = MultiAxisRotary.preset("qwen2_vl_vision", 80, seq_dim=0)(q, cells)
    close(ours, qwen2.apply_rotary_pos_emb_vision(q, q, *angles)[0], drift(5))


def test_coordinates_of_text_and_images_match_qwen2_vl():
    from transformers import Qwen2VLConfig, Qwen2VLModel

    with torch.device("meta"):
        model = Qwen2VLModel(Qwen2VLConfig(text_config={"num_hidden_layers": 0}, vision_config={"depth": 0}))
    kinds = torch.tensor([[0] * 3 + [1] * 6 + [0] * 2 + [1] * 8 + [0] + [2] * 12 + [0] * 2])
    grids = {"image_grid_thw": torch.tensor([[1, 4, 6], [1, 8, 4]]), "video_grid_thw": torch.tensor([[2, 4, 6]])}
    theirs, _ = model.get_rope_index(kinds, kinds, **grids)
    assert torch.equal(positions.multimodal([3, (2, 3), 2, (4, 2), 1, (2, 2, 3), 2]), theirs[:, 0].T)


def test_flux():
    from diffusers.models.embeddings import apply_rotary_emb
    from diffusers.models.transformers.transformer_flux import FluxPosEmbed

    x, cells = torch.rand(1, 2, 30, 128), positions.grid(2, 3, 5)
    close(MultiAxisRotary.preset("flux")(x, cells), apply_rotary_emb(x, FluxPosEmbed(10000, [16, 56, 56])(cells)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SinusoidalGrid(4, axes=3), "dim=4 cannot be split over 3 axes"),
        (lambda: SinusoidalGrid(10), "multiple of 4"),
        (lambda: SinusoidalGrid.preset("video", 24), "multiple of 16"),
        (lambda: SinusoidalGrid.preset("positional_encodings", 8, axes=3), "cannot be split"),
        (lambda: SinusoidalGrid(8, order=(0, 0)), "order must list"),
        (lambda: SinusoidalGrid(8)(torch.zeros(2, 6, 8)), "pass their coordinates"),
        (lambda: SinusoidalGrid(8)(torch.zeros(2, 8, 3, 5)), "channels_first=False"),
        (lambda: SinusoidalGrid(8)(torch.zeros(1, 2, 3, 8), mask=torch.ones(1, 2, 3).bool()), "normalize=True"),
        (
            lambda: SinusoidalGrid(8, normalize=True)(torch.zeros(1, 2, 3, 8), mask=torch.ones(1, 3, 2)),
            "mask has shape",
        ),
        (lambda: SinusoidalGrid(8).table((10**6, 10**6)), r"limit of 2\^36"),
        (lambda: SinusoidalGrid(8).table(6), "size of 2 axes"),
        (lambda: LearnedGrid((2, 3), 8)(torch.zeros(1, 3, 2, 8)), r"shape \(2, 3\)"),
        (lambda: LearnedGrid((2, 3), 8)(torch.zeros(1, 8), torch.tensor([[0, 3]])), r"\(0, 3\) are outside"),
        (lambda: LearnedGrid((2, 3), 8).resized((4,)), "size of 2 axes"),
        (lambda: LearnedGrid.from_weight(torch.zeros(7, 8), (2, 3)), r"\(6, dim\)"),
        (lambda: LearnedGrid((4, 4), 8)(torch.zeros(2, 16, 16, 8)), r"shape \(4, 4\)"),
        (lambda: SinusoidalGrid(8, normalize=True)(torch.zeros(6, 8), positions.grid(2, 3)), "normalized"),
        (lambda: SinusoidalGrid(8, order=1), "order must be a list"),
        (lambda: MultiAxisRotary(16, (1, 1, 6), assignment="interleaved"), "come out as"),
        (lambda: MultiAxisRotary(4, 3), "cannot be split"),
        (lambda: MultiAxisRotary(8, (4, 0)), "an axis needs a pair"),
        (lambda: MultiAxisRotary.preset("flux", 64), "count 64 pairs"),
        (lambda: MultiAxisRotary(8, scaling=posenc.scaling.DynamicNTK(2, 8)), "does not depend on length"),
        (lambda: MultiAxisRotary(8, frequencies=[[1, 2], [3]]), "not every row"),
    ],
)
def test_wrong_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.pretrained
@pytest.mark.parametrize("size", [(384, 384), (224, 448)])
@torch.no_grad()
def test_vit_at_another_resolution(size):
    from transformers import ViTForImageClassification

    model, image = (
        ViTForImageClassification.from_pretrained("google/vit-base-patch16-224").eval(),
        torch.randn(1, 3, *size),
    )
    expected, embeddings = model(image, interpolate_pos_encoding=True).logits, model.vit.embeddings
    pe = LearnedGrid.from_weight(embeddings.position_embeddings, (14, 14), prefix_tokens=1)
    tokens = torch.cat((embeddings.cls_token, embeddings.patch_embeddings.projection(image).flatten(2).mT), 1)
    embeddings.forward = lambda *args, **kwargs: pe.resized([n // 16 for n in size])(tokens)
    close(model(image).logits, expected, 1e-4)

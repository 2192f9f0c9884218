"""The rotary presets for images and video, with their coordinates, against the libraries that define them."""

import pytest
import torch
import transformers as hf

import posenc
from posenc import positions
from posenc.encodings import MultiAxisRotary
from tests.oracle import close

ERROR = 1e-5  # the peers form their angles in float32


def rotated_by_diffusers(x, tables):
    from diffusers.models.embeddings import apply_rotary_emb

    return apply_rotary_emb(x, [table.reshape(x.shape[2:]) for table in tables])


def test_dinov3_leaves_its_class_and_register_tokens():
    from transformers.models.dinov3_vit import modeling_dinov3_vit as theirs

    rope = theirs.DINOv3ViTRotaryEmbedding(hf.DINOv3ViTConfig(hidden_size=32, num_attention_heads=2)).eval()
    q = torch.randn(2, 2, 5 + 3 * 7, 16)
    expected = theirs.apply_rotary_pos_emb(q, q, *rope(torch.zeros(1, 3, 3 * 16, 7 * 16)))[0]
    ours = MultiAxisRotary.preset("dinov3", 16)(q, positions.dinov3(3, 7))
    close(ours, expected, ERROR)
    assert torch.equal(ours[:, :, :5], q[:, :, :5])


def test_eva02():
    """timm defines it, but does not import without torchvision."""
    cos, sin = MultiAxisRotary.preset("eva02", 8).cos_sin(positions.eva02(5, 8))
    angles = torch.tensor([3 * 16 / 5, 3 * 16 / 5 / 100, 7 * 16 / 8, 7 * 16 / 8 / 100])
    close(torch.stack((cos, sin))[:, 1 + 3 * 8 + 7], torch.stack((angles.cos(), angles.sin())))
    assert not sin[0].any()


def test_pixtral():
    from transformers.models.pixtral import modeling_pixtral as theirs

    rope = theirs.PixtralVisionRotaryEmbedding(
        hf.PixtralVisionConfig(hidden_size=32, num_attention_heads=2, head_dim=16)
    )
    q, cells = torch.randn(1, 2, 21, 16), positions.grid(3, 7)
    expected = theirs.apply_rotary_pos_emb(q, q, *rope(q, cells), unsqueeze_dim=0)[0]
    close(MultiAxisRotary.preset("pixtral", 16)(q, cells), expected, ERROR)


def test_llama4_has_its_class_token_last():
    from transformers.models.llama4 import modeling_llama4 as theirs

    config = hf.Llama4VisionConfig(hidden_size=32, num_attention_heads=2, image_size=20, patch_size=4)
    q = torch.randn(2, 26, 2, 16)
    expected = theirs.vision_apply_rotary_emb(q, q, theirs.Llama4VisionRotaryEmbedding(config)(q))[0]
    close(MultiAxisRotary.preset("llama4_vision", 16, seq_dim=1)(q, positions.llama4_vision(5, 5)), expected, ERROR)


@pytest.mark.parametrize("head_dim", [128, 40])
def test_wan(head_dim):
    from diffusers.models.transformers.transformer_wan import WanRotaryPosEmbed

    q, tables = torch.randn(1, 2, 30, head_dim), WanRotaryPosEmbed(head_dim, (1, 1, 1), 9)(torch.zeros(1, 1, 2, 3, 5))
    close(MultiAxisRotary.preset("wan", head_dim)(q, positions.grid(2, 3, 5)), rotated_by_diffusers(q, tables), ERROR)


def test_hunyuan_video():
    from diffusers.models.transformers.transformer_hunyuan_video import HunyuanVideoRotaryPosEmbed

    q, tables = torch.randn(1, 2, 30, 128), HunyuanVideoRotaryPosEmbed(1, 1, [16, 56, 56])(torch.zeros(1, 1, 2, 3, 5))
    close(MultiAxisRotary.preset("hunyuan_video")(q, positions.grid(2, 3, 5)), rotated_by_diffusers(q, tables), ERROR)


@pytest.mark.parametrize(("height", "width"), [(3, 5), (1, 4)])
def test_cogvideox(height, width):
    from diffusers.models.embeddings import get_3d_rotary_pos_embed

    q, crop = torch.randn(1, 2, 2 * height * width, 64), ((1, 2), (7, 9))
    for kind, cells in (
        ("linspace", positions.cogvideox(2, height, width, crop=crop)),
        ("slice", positions.grid(2, height, width)),
    ):
        tables = get_3d_rotary_pos_embed(64, crop, (height, width), 2, grid_type=kind, max_size=(9, 9))
        close(MultiAxisRotary.preset("cogvideox", 64)(q, cells), rotated_by_diffusers(q, tables), ERROR)


def test_qwen_image_with_text_and_two_images():
    from diffusers.models.transformers.transformer_qwenimage import QwenEmbedRope

    images = [(1, 3, 6), (1, 7, 4)]
    of_images, of_text = QwenEmbedRope(10000, [16, 56, 56], scale_rope=True)([images], "cpu", 4)
    cos, sin = MultiAxisRotary.preset("qwen_image").cos_sin(positions.qwen_image(images, text_tokens=4))
    close(torch.stack((cos, sin), -1), torch.view_as_real(torch.cat((of_text, of_images))), ERROR)


def test_video_time_steps_that_are_not_whole():
    assert positions.multimodal([1, (4, 1, 1), 1], time_step=1.5)[:, 0].tolist() == [0, 1, 2, 4, 5, 6]


def test_qwen2_5_vl_with_a_time_step_for_each_video():
    with torch.device("meta"):
        model = hf.Qwen2_5_VLModel(hf.Qwen2_5_VLConfig(vision_config={"tokens_per_second": 2}))
    kinds = torch.tensor([[0] * 2 + [2] * 30 + [0] + [1] * 2 + [0] + [2] * 24 + [0] * 3])
    seconds = torch.tensor([0.7, 0.2])
    theirs, _ = model.get_rope_index(
        kinds, kinds, torch.tensor([[1, 2, 4]]), torch.tensor([[5, 4, 6], [6, 2, 8]]), second_per_grid_ts=seconds
    )
    ours = positions.multimodal([2, (5, 2, 3), 1, (1, 2), 1, (6, 1, 4), 3], time_step=2 * seconds)
    assert torch.equal(ours, theirs[:, 0].T)


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (lambda: positions.multimodal([(2, 2, 2)], time_step=[1, 2]), "2 numbers, but there are 1 videos"),
        (lambda: positions.multimodal([(2, 2, 2)], time_step=-1), "at least 0"),
        (lambda: positions.qwen_image((1, 2, 2)), "a list of"),
        (lambda: positions.cogvideox(1, 2, 2, crop=(0, 0, 4, 4)), "top, left"),
        (lambda: posenc.MultiAxisRotary(8, order=(0, 0)), "each of the 2 axes once"),
        (lambda: MultiAxisRotary.preset("hunyuan_video", 64), "count 64 pairs.*64 has 32"),
    ],
)
def test_errors(fail, message):
    with pytest.raises(ValueError, match=message):
        fail()

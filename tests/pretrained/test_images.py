"""The lines that `inspect` prints of an image model, run as they stand at another size than its default."""

import re

import pytest
import torch
import transformers
from torch.testing import assert_close

import posenc
from posenc.pretrained import extend, from_config, inspect, load
from tests.pretrained import tiny

ROWS, COLUMNS = 4, 10
LAYERS = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}


def coordinates(part):
    (call,) = re.findall(r"posenc\.positions\..*", "\n".join(part.remarks))
    return eval(call, {"posenc": posenc, "rows": ROWS, "columns": COLUMNS})


def resized(part):
    """Built from the printed line, which must carry how it is resampled."""
    grid = eval(part.python, {"posenc": posenc})
    grid.load_state_dict(part.encoding.state_dict())
    (call,) = re.findall(r"\.resized\(.*", "\n".join(part.remarks))
    return eval(f"grid{call}", {"grid": grid, "rows": ROWS, "columns": COLUMNS})


def test_qwen3_vl_has_its_patches_in_blocks_and_keeps_the_corners_of_its_table(tmp_path):
    settings = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}
    config = transformers.Qwen3VLVisionConfig(**settings, num_position_embeddings=36, deepstack_visual_indexes=[])
    model, seen = transformers.Qwen3VLVisionModel(config), {}
    torch.nn.init.normal_(model.pos_embed.weight)
    model.save_pretrained(tmp_path)
    model.patch_embed.register_forward_hook(lambda _, args, out: seen.update(patches=out))
    model.blocks[0].register_forward_pre_hook(lambda _, args, given: seen.update(given, x=args[0]), with_kwargs=True)
    model(torch.randn(ROWS * COLUMNS, 24), torch.tensor([[1, ROWS, COLUMNS]]))
    rope, table = inspect(tmp_path).parts
    assert_close(resized(table)(seen["patches"], coordinates(table)), seen["x"], atol=1e-5, rtol=0)
    for ours, theirs in zip(eval(rope.python).cos_sin(coordinates(rope)), seen["position_embeddings"], strict=True):
        assert_close(ours, theirs[:, :4], atol=1e-5, rtol=0)


def test_corners_stay_where_they_are_asked_to():
    grid = from_config({"model_type": "qwen3_vl_vision", "num_position_embeddings": 4}, part="table")
    grid.weight.data[:, 0] = torch.tensor([0.0, 3, 0, 3])
    assert grid.resized((1, 4)).weight[:, 0].tolist() == pytest.approx([0, 1, 2, 3])
    assert grid.resized((1, 4), align_corners=False).weight[:, 0].tolist() == pytest.approx([0, 0.75, 2.25, 3])


@pytest.mark.parametrize("model_type", ["vit", "dinov2_with_registers", "dpt", "siglip_vision_model"])
def test_a_table_at_another_size(model_type, tmp_path):
    settings = LAYERS | {"image_size": 12, "patch_size": 2, "num_register_tokens": 0}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **settings)).eval()
    for name, weight in model.embeddings.named_parameters():
        weight.data = torch.randn_like(weight) * ("position" in name)
    model.save_pretrained(tmp_path)
    options = {"interpolate_pos_encoding": True} if model_type in ("vit", "siglip_vision_model") else {}
    theirs = model.embeddings(torch.zeros(1, 3, 2 * ROWS, 2 * COLUMNS), **options)
    theirs = getattr(theirs, "last_hidden_states", theirs)
    assert_close(resized(inspect(tmp_path).parts[0]).weight, theirs[0], atol=1e-5, rtol=0)


def test_extend_resamples_as_the_model_does(source, out):
    config = transformers.DPTConfig(**LAYERS, image_size=12, patch_size=2, backbone_out_indices=[0])
    model = transformers.DPTModel(config).eval()
    torch.nn.init.normal_(model.embeddings.position_embeddings)
    model.save_pretrained(source)
    extend(source, out, image_size=20)
    pixels = torch.randn(1, 3, 20, 20)
    assert_close(tiny.reload(out)(pixels)[0], model(pixels)[0], atol=1e-5, rtol=0)
    assert load(out).mode == "bilinear"


@pytest.mark.parametrize("registers", [0, 3])
def test_dinov3_counts_its_registers(registers, tmp_path):
    tiny.edit(tmp_path, model_type="dinov3_vit", num_register_tokens=registers)
    assert len(coordinates(inspect(tmp_path).parts[0])) == 1 + registers + ROWS * COLUMNS


def test_a_way_of_resampling_that_is_none_of_ours_is_named(tmp_path):
    tiny.edit(tmp_path, model_type="idefics3_vision")
    found = inspect(tmp_path)
    assert "how it resamples its table for another size of image is not described" in found.warnings
    assert found.parts[0].remarks == ()

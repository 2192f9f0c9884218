"""Models with several towers or kinds of layer, and the settings that only some types have."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import posenc
from posenc.pretrained import extend, from_config, inspect, load, plots
from tests.pretrained import tiny

ORIGINAL = "original_max_position_embeddings"


def their_angles(config, name, positions, *layer_type):
    """From the rotary module of transformers that is called `name`."""
    theirs = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
    module = __import__(type(theirs).__module__.replace("configuration_", "modeling_"), fromlist=[name])
    return getattr(module, name)(theirs.get_text_config())(torch.zeros(1), positions, *layer_type)


def assert_same_angles(ours, theirs, positions):
    for mine, other in zip(ours.cos_sin(positions, dtype=torch.float32), theirs, strict=True):
        assert_close(mine, other[0, :, : mine.shape[-1]], atol=2e-5, rtol=0)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "kimi_k2"])
def test_latent_attention_turns_the_last_channels_and_scales_its_scores(model_type, tmp_path):
    rule = {"type": "yarn", "factor": 40, ORIGINAL: 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
    config = {"model_type": model_type, "qk_rope_head_dim": 32, "qk_nope_head_dim": 96, "rope_scaling": rule}
    ours, positions = from_config(config), torch.arange(50)
    assert (ours.head_dim, ours.rotary_dim, ours.channels, ours.layout) == (128, 32, "last", "interleaved")
    theirs = their_angles(config | {"model_type": "deepseek_v3"}, "DeepseekV3RotaryEmbedding", positions[None])
    assert_same_angles(ours, theirs, positions)
    assert from_config(config | {"rope_interleave": False}).layout == "half"
    tiny.edit(tmp_path, **config)
    assert inspect(tmp_path).parts[0].remarks == ("attention also multiplies its scores by 1.8739",)


def test_phi_moe_has_its_own_attention_factor():
    factors = torch.linspace(1, 3, 64).tolist()
    rule = {"type": "longrope", "short_factor": factors, "long_factor": factors, ORIGINAL: 4096}
    config = {"model_type": "phimoe", "rope_scaling": rule | {"short_mscale": 1.2432, "long_mscale": 1.2432}}
    ours, positions = from_config(config), torch.arange(50)
    assert ours.attention_factor == 1.2432
    assert_same_angles(ours, their_angles(config, "PhimoeRotaryEmbedding", positions[None]), positions)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (
            {
                "model_type": "qwen2_vl",
                "rope_theta": 300,
                "rope_scaling": {"type": "mrope", "mrope_section": [8, 28, 28]},
            },
            "Qwen2VLRotaryEmbedding",
        ),
        (
            {"model_type": "qwen3_vl", "text_config": {"rope_parameters": {"mrope_section": [32, 20, 12]}}},
            "Qwen3VLTextRotaryEmbedding",
        ),
    ],
)
def test_time_height_and_width(config, name):
    positions = torch.randint(50, (20, 3))
    assert_same_angles(from_config(config, part="text"), their_angles(config, name, positions.T[:, None]), positions)


def test_inspect_shows_every_tower_and_kind_of_layer(cli, tmp_path):
    tiny.edit(tmp_path, model_type="llama4", text_config={"num_hidden_layers": 8})
    found = inspect(tmp_path)
    assert [(part.name, part.scheme) for part in found.parts] == [
        ("text.rope", "rotary"),
        ("text.nope", "temperature"),
        ("vision.rope", "multi-axis rotary"),
        ("vision.table", "learned"),
    ]
    status, out, _ = cli("inspect", tmp_path)
    assert status == 0
    assert "in place of the rotation in layers 3, 7" in out
    assert "images of any size" in out


def test_a_tower_that_is_not_understood_is_named_and_the_rest_is_shown(tmp_path):
    tiny.edit(tmp_path, model_type="llava", text_config={}, vision_config={"model_type": "convnext"})
    found = inspect(tmp_path)
    assert [part.scheme for part in found.parts] == ["rotary"]
    assert found.warnings[0].startswith("the vision model is not described: vision model_type 'convnext' is not")


@pytest.fixture
def gemma4(tmp_path):
    layers = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    text = layers | {"num_hidden_layers": 6, "head_dim": 8, "global_head_dim": 8, "max_position_embeddings": 16}
    text |= {"vocab_size": 32, "hidden_size_per_layer_input": 0}
    vision = layers | {"num_hidden_layers": 1, "head_dim": 24, "position_embedding_size": 40}
    model = transformers.Gemma4ForConditionalGeneration(
        transformers.Gemma4Config(text_config=text, vision_config=vision)
    )
    torch.nn.init.normal_(model.model.vision_tower.patch_embedder.position_embedding_table)
    model.save_pretrained(tmp_path / "gemma4")
    return model.model.vision_tower, tmp_path / "gemma4"


def test_gemma_4_has_a_rotation_and_a_table_for_each_axis_of_an_image(gemma4):
    from transformers.models.gemma4.modeling_gemma4 import apply_multidimensional_rope

    tower, folder = gemma4
    cells = torch.randint(40, (1, 15, 2))
    columns, rows = cells[0].T
    q = torch.randn(1, 2, 15, 24)
    theirs = apply_multidimensional_rope(q, *tower.encoder.rotary_emb(q, cells), cells, unsqueeze_dim=1)
    by_column, by_row = (load(folder, part=f"vision.rope.{axis}") for axis in ("column", "row"))
    assert_close(by_row(by_column(q, columns), rows), theirs, atol=1e-5, rtol=0)

    theirs = tower.patch_embedder._position_embeddings(cells, torch.zeros(1, 15, dtype=torch.bool))
    by_column, by_row = (load(folder, part=f"vision.table.{axis}") for axis in ("column", "row"))
    assert torch.equal(by_row(by_column(torch.zeros(1, 15, 16), columns), rows), theirs)


def test_gemma_4_is_shown_whole_and_its_text_is_extended(gemma4, tmp_path):
    _, folder = gemma4
    found = inspect(folder)
    assert [part.name for part in found.parts] == [
        *("text.full_attention", "text.sliding_attention"),
        *("vision.rope.column", "vision.rope.row", "vision.table.column", "vision.table.row"),
    ]
    assert found.warnings == []
    assert sum(bool(axes.get_title()) for axes in plots.encodings(found).axes) == 6
    assert "run on 64 tokens" in extend(folder, tmp_path / "out", length=64).proof


def test_a_head_whose_halves_cannot_turn_is_refused():
    with pytest.raises(ValueError, match="must be a multiple of 4, not 18"):
        from_config({"model_type": "gemma4_vision", "head_dim": 18}, part="rope.row")


@pytest.fixture
def clip(tmp_path):
    layers = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    text = layers | {"vocab_size": 32, "max_position_embeddings": 17, "bos_token_id": 0, "eos_token_id": 2}
    config = transformers.CLIPConfig(text_config=text, vision_config=layers | {"image_size": 16, "patch_size": 4})
    model = transformers.CLIPModel(config)
    model.save_pretrained(tmp_path / "clip")
    return model, tmp_path / "clip"


def test_each_tower_gets_its_own_table_though_they_have_one_shape(clip):
    model, folder = clip
    for part in "text", "vision":
        theirs = getattr(model, f"{part}_model").embeddings.position_embedding.weight
        assert torch.equal(load(folder, part=part).weight, theirs)


def test_extend_lengthens_the_text_tower_alone(clip, tmp_path):
    model, folder = clip
    done = extend(folder, tmp_path / "out", length=40, method="interpolate")
    assert done.proof == "reloaded as CLIPModel and run on 40 tokens; its weights loaded, with the intended table"
    assert "only the text model is longer" in done.notes
    longer = transformers.CLIPModel.from_pretrained(tmp_path / "out")
    assert len(longer.text_model.embeddings.position_embedding.weight) == 40
    assert_close(longer.vision_model.state_dict(), model.vision_model.state_dict(), atol=0, rtol=0)


def test_a_bias_for_each_layer_and_a_picture_of_some(tmp_path):
    config = transformers.SwinConfig(image_size=16, embed_dim=4, depths=[5, 5], num_heads=[1, 2], window_size=2)
    model = transformers.SwinModel(config)
    tables = [weight for name, weight in model.named_parameters() if name.endswith("relative_position_bias_table")]
    torch.nn.init.normal_(tables[6])
    model.save_pretrained(tmp_path)
    bias = load(tmp_path, part="stage1.layer1")
    assert isinstance(bias, posenc.GridBias)
    assert torch.equal(bias.weight, tables[6])
    titles = [axes.get_title() for axes in plots.encodings(inspect(tmp_path)).axes if axes.get_title()]
    assert (len(titles), titles[0], titles[-1]) == (8, "stage0.layer0: grid bias", "stage1.layer4: grid bias")


@pytest.mark.parametrize(("model_type", "lines"), [("qwen2_vl", [3, 2]), ("llama4_text", [2, 1]), ("smollm3", [2])])
def test_pictures(model_type, lines, tmp_path):
    tiny.edit(tmp_path, model_type=model_type)
    assert [len(axes.lines) for axes in plots.encodings(inspect(tmp_path)).axes] == lines


def test_clips_older_spelling_overrules_the_newer():
    config = {"model_type": "clip", "text_config": {}, "text_config_dict": {"max_position_embeddings": 248}}
    theirs = transformers.CLIPConfig.from_dict(dict(config)).text_config.max_position_embeddings
    assert from_config(config, part="text").max_length == theirs == 248


@pytest.mark.parametrize(
    ("kind", "encoder", "decoder"), [("EncoderDecoder", "bert", "bert"), ("VisionEncoderDecoder", "vit", "gpt2")]
)
def test_extend_lengthens_the_decoder_of_a_pair(kind, encoder, decoder, tmp_path):
    halves = [transformers.AutoConfig.for_model(**tiny.raw(model_type)) for model_type in (encoder, decoder)]
    config = getattr(transformers, f"{kind}Config").from_encoder_decoder_configs(*halves)
    getattr(transformers, f"{kind}Model")(config).save_pretrained(tmp_path / "source")
    assert "run on 64 tokens" in extend(tmp_path / "source", tmp_path / "out", length=64, method="interpolate").proof
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").decoder.max_position_embeddings == 64


def test_a_flat_config_that_transformers_ignores_is_not_extended(tmp_path):
    tiny.save(tmp_path, "llama")
    tiny.edit(tmp_path, model_type="glm4v", head_dim=64, hidden_size=192)
    with pytest.raises(ValueError, match="move them into a text_config"):
        extend(tmp_path, tmp_path.with_name(tmp_path.name + "-out"), length=2**20, check=False)

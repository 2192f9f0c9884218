"""What published configs switch on, and the keys that they keep for their original code."""

import pytest
import torch
import transformers
from torch.testing import assert_close

from posenc.pretrained import extend, from_config, inspect, load_model, patch
from posenc.pretrained.describe.description import describe
from tests.pretrained import tiny
from tools.families.subject import Subject

ORIGINAL = "original_max_position_embeddings"
MIMO = {"model_type": "mimo_v2_flash", "rope_theta": 5e6, "swa_rope_theta": 1e4, "partial_rotary_factor": 0.334}
ENTRIES = {
    "full_attention": {
        "rope_type": "yarn",
        "factor": 4.0,
        ORIGINAL: 64,
        "rope_theta": 5e5,
        "partial_rotary_factor": 0.5,
    },
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0},
}
LAGUNA = {"model_type": "laguna", "partial_rotary_factor": 0.5, "rope_parameters": ENTRIES | {ORIGINAL: 64}}
GLM = {"model_type": "glm_moe_dsa", "rope_interleave": True, "indexer_rope_interleave": True}


@pytest.mark.parametrize(
    ("config", "warning"),
    [
        (MIMO, None),
        (MIMO | {"swa_rope_theta": 5e6}, "ignores swa_rope_theta=5000000.0"),
        (MIMO | {"rope_theta": 1e4}, "ignores rope_theta=10000.0"),
        (MIMO | {"partial_rotary_factor": 0.5}, "ignores partial_rotary_factor=0.5"),
        (LAGUNA, None),
        (LAGUNA | {"rope_parameters": ENTRIES | {ORIGINAL: 32}}, f"ignores rope_parameters.{ORIGINAL}=32"),
        (GLM, None),
        (GLM | {"indexer_rope_interleave": 0.5}, "ignores indexer_rope_interleave"),
        ({"model_type": "deepseek_v32", "indexer_rope_interleave": True}, "ignores indexer_rope_interleave=True"),
        ({"model_type": "olmo3", "rope_theta": 5e5}, None),
        ({"model_type": "olmo3", "rope_theta": 1e4}, "gives the sliding_attention layers the base 500000"),
        ({"model_type": "gemma3_text", "rope_theta": 1e6}, None),
    ],
)
def test_a_key_is_warned_of_only_where_the_model_does_otherwise(config, warning):
    assert [warning in each for each in describe(config).warnings] == [True] * bool(warning)


def test_settings_for_a_type_of_layer_that_is_not_known_are_refused():
    with pytest.raises(ValueError, match="has the key 'other_attention'"):
        describe(LAGUNA | {"rope_parameters": ENTRIES | {"other_attention": {}}})


def test_the_indexer_is_a_part_of_its_own_and_never_the_default(tmp_path):
    from transformers.models.deepseek_v32 import modeling_deepseek_v32 as theirs

    rule = {"type": "yarn", "factor": 40, ORIGINAL: 64, "mscale": 1.0, "mscale_all_dim": 1.0}
    config = {"model_type": "deepseek_v32", "index_head_dim": 96, "rope_scaling": rule}
    attention, indexer = from_config(config), from_config(config, part="indexer")
    assert (attention.head_dim, attention.channels, attention.layout) == (192, "last", "interleaved")
    q = torch.randn(1, 2, 30, 96)
    angles = theirs.DeepseekV32RotaryEmbedding(theirs.DeepseekV32Config(**config))(q, torch.arange(30)[None])
    turned = theirs.apply_rotary_pos_emb(q[..., :64], q[..., :64], *angles)[0]
    assert_close(indexer(q), torch.cat((turned, q[..., 64:]), 3), atol=1e-5, rtol=0)
    tiny.edit(tmp_path, **config)
    assert [part.name for part in inspect(tmp_path).parts] == ["", "indexer"]


@pytest.mark.parametrize(
    ("changes", "widths"),
    [
        ({}, []),
        ({"layer_types": ["indexed_attention"]}, [128]),
        ({"sparse_attention_config": {"sparse_attention_freq": [0, 1], "sparse_index_dim": 256}}, [256]),
    ],
)
def test_an_indexer_that_only_some_configs_have(changes, widths):
    parts = describe({"model_type": "minimax_m3_vl_text"} | changes).parts.values()
    assert [part.encoding.head_dim for part in parts if part.name == "indexer"] == widths


@pytest.mark.parametrize(
    ("config", "rotates"),
    [
        ({"model_type": "flint"}, {"sliding_attention": True, "full_attention": False}),
        ({"model_type": "olmo_hybrid", "rope_parameters": {"rope_theta": None}}, {"": False}),
        ({"model_type": "olmo_hybrid", "rope_theta": None}, {"": False}),
        ({"model_type": "olmo_hybrid"}, {"": True}),
    ],
)
def test_layers_that_rotate_only_under_some_settings(config, rotates):
    assert {name: part.scheme == "rotary" for name, part in describe(config).parts.items()} == rotates


def test_a_hybrid_that_does_not_rotate_is_extended_by_its_limit_alone(source, out):
    subject = Subject.of({"model_type": "olmo_hybrid"})
    subject.changed(rope_parameters={"rope_theta": None}, max_position_embeddings=16).model.save_pretrained(source)
    done = extend(source, out, length=64)
    assert (done.method, done.before, done.difference.largest) == ("extrapolate", 16, 0)
    assert tiny.read(out) == tiny.read(source) | {"max_position_embeddings": 64}


@pytest.mark.parametrize("model_type", ["audioflamingo3", "glmasr", "granite_speech"])
def test_the_text_model_is_the_default_beside_an_audio_encoder(model_type):
    assert repr(from_config({"model_type": model_type})) == "Rotary(head_dim=128)"


def test_a_models_own_encoding_can_be_named_beside_that_of_its_tower():
    with pytest.raises(ValueError, match="pass part='main' or part='vision'"):
        from_config({"model_type": "git"})
    assert from_config({"model_type": "git"}, part="main").max_length == 1024


def test_what_has_no_encoding_is_named():
    assert (
        "the rotation in self_attn.compressor is not described" in describe({"model_type": "deepseek_v4"}).undescribed
    )


@pytest.mark.parametrize("method", [None, "extrapolate", "rerope"])
def test_phi_moe_takes_its_long_factors_past_the_original_length(method, source, out):
    def model_with(short, long):
        rule = {"rope_type": "longrope", "short_factor": short, "long_factor": long, ORIGINAL: 8, "factor": 4.0}
        settings = tiny.SETTINGS["mixtral"] | {"max_position_embeddings": 32}
        torch.manual_seed(0)
        config = transformers.PhimoeConfig(**settings, rope_parameters=rule | {"short_mscale": 1.2, "long_mscale": 1.2})
        return transformers.PhimoeForCausalLM(config).eval()

    short, long = [1.5] * 8, [5.0] * 8
    model_with(short, long).save_pretrained(source)
    assert from_config(tiny.read(source)).scaling.long_factor == tuple(long)
    assert inspect(source).warnings == []
    if method:
        extend(source, out, length=64, method=method)
    for ours in load_model(out if method else source), patch(model_with(short, long)):
        for length, factors in (8, short), (20, long):
            ids = tiny.ids(length)
            assert_close(ours(ids).logits, model_with(factors, factors)(ids).logits, atol=1e-4, rtol=0)

import copy
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import posenc
from posenc.pretrained import from_config, load
from tests.pretrained import tiny


def test_from_config_needs_no_extra():
    code = """
import sys
sys.modules.update(transformers=None, huggingface_hub=None, matplotlib=None)
import posenc
print(posenc.pretrained.from_config({"model_type": "llama"}))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "Rotary(head_dim=128)\n"


def test_from_config_gives_usable_weights_and_leaves_the_config_alone():
    table = from_config({"model_type": "gpt2"}).weight
    assert table.shape == (1024, 768)
    assert table.std().item() == pytest.approx(0.02, rel=0.01)
    assert from_config({"model_type": "t5"}, part="decoder").bias(3, 3).isfinite().all()
    config = tiny.raw("gpt_neox", rope_scaling={"type": "yarn", "factor": 2.0})
    before = copy.deepcopy(config)
    from_config(config)
    assert config == before


def llama(**changes):
    return {"model_type": "llama"} | changes


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "no model_type"),
        ({"model_type": "mamba"}, r"'mamba' is not supported: it has no softmax attention.*register_family\('mamba'"),
        ({"model_type": "lama"}, r"unknown model_type 'lama' \(did you mean 'llama'\?\).*register_family\('lama'"),
        ({"model_type": "other", "text_config": llama()}, "unknown model_type 'other'"),
        ({"model_type": "llava"}, "needs a text_config"),
        ({"model_type": "llava", "text_config": {"model_type": "mamba"}}, "text model_type 'mamba' is not supported"),
        ("config.json", "must be a dict"),
        (llama(rope_scaling={"type": "su"}), "unknown rope_type 'su'"),
        (llama(rope_scaling={"type": ["linear"]}), "unknown rope_type"),
        (llama(rope_scaling={"type": "yarn", "factor": 2, "betafast": 8}), "unknown scaling key 'betafast'"),
        (llama(rope_scaling={"type": "linear"}), "needs factor"),
        (llama(rope_scaling={"type": "linear", "factor": "2"}), "factor must be a number, but got '2'"),
        (llama(rope_scaling="linear"), "rope_scaling must be a JSON object"),
        (llama(rope_scaling={"type": "linear", "factor": 2}, partial_rotary_factor=0.5), "turns whole heads"),
        (llama(rope_theta=None), "rope_theta is null"),
        (llama(rope_parameters={"rope_theta": None}), "rope_theta must be a number, but got None"),
        (llama(rope_scaling={"type": "default", "mrope_section": [16, 24, 24]}), "unknown scaling key 'mrope_section'"),
        ({"model_type": "zamba2", "use_mem_rope": True}, "use_mem_rope=True asks for another scheme"),
        (llama(rope_theta=-1), "rope_theta must be above 0"),
        (llama(num_attention_heads=0), "num_attention_heads must be at least 1"),
        (llama(hidden_size=None), "hidden_size must be an integer, but got None"),
        ({"model_type": "phi3", "rope_scaling": {"type": "linear", "factor": 2}}, "choose from default, longrope"),
        ({"model_type": "modernbert", "rope_parameters": {"rope_theta": 5}}, "needs full_attention and sliding"),
        ({"model_type": "bert", "position_embedding_type": "relative_key"}, "another scheme"),
        ({"model_type": "mpt", "attn_config": {"alibi": False}}, "attn_config.alibi=False"),
        ({"model_type": "roberta", "max_position_embeddings": 2}, "at least 3"),
        ({"model_type": "vit", "image_size": [1, 2, 3]}, "image_size must be an integer"),
    ],
)
def test_a_config_that_is_not_understood_is_an_error(config, message):
    with pytest.raises((ValueError, TypeError), match=message):
        from_config(config)


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("t5", {}, "pass part='encoder' or part='decoder'"),
        ("t5", {"part": "middle"}, "unknown part 'middle'"),
        ("t5", {"part": "encoder", "layer_type": "full_attention"}, "leave layer_type out"),
        ("modernbert", {}, "pass part='full_attention' or part='sliding_attention'"),
        ("modernbert", {"part": "encoder"}, "choose from full_attention, sliding_attention"),
        ("clip", {}, "pass part='text' or part='vision'"),
        ("llama4", {"part": "text"}, "pass part='text.rope' or part='text.nope'"),
        ("llama", {"part": "encoder"}, "leave part out"),
    ],
)
def test_choosing_among_several(model_type, options, message):
    with pytest.raises(ValueError, match=message):
        from_config({"model_type": model_type}, **options)


def test_a_tower_that_is_not_described_says_why():
    with pytest.raises(ValueError, match=r"the audio model is not described: .*could not be run small"):
        from_config({"model_type": "gemma4", "audio_config": {}}, part="audio")


def test_a_layer_type_may_be_named_where_all_rotate_alike():
    config = tiny.raw("gemma2")
    assert repr(from_config(config, layer_type="sliding_attention")) == repr(from_config(config))


def test_mpt_bias_limit_is_ignored_as_in_transformers():
    with pytest.warns(UserWarning, match="alibi_bias_max=16"):
        assert from_config({"model_type": "mpt", "attn_config": {"alibi_bias_max": 16}}).slopes.min() == 2**-8


def test_load_keeps_the_dtype_and_reads_only_the_shard_it_needs(tmp_path):
    model = tiny.save(tmp_path, "gpt2", dtype=torch.bfloat16, shard="10KB")
    shards = tiny.read(tmp_path, "model.safetensors.index.json")["weight_map"]
    others = set(shards.values()) - {shards["transformer.wpe.weight"]}
    assert others
    for file in others:
        (tmp_path / file).write_bytes(b"")
    torch.testing.assert_close(load(tmp_path).weight, model.transformer.wpe.weight, atol=0, rtol=0)


def test_an_encoder_saved_alone_needs_no_part(tmp_path):
    transformers.T5EncoderModel(tiny.build("t5").config).save_pretrained(tmp_path)
    assert load(tmp_path).bidirectional


def test_a_sinusoid_that_training_changed_is_loaded_as_it_is_stored(tmp_path):
    tiny.save(tmp_path, "whisper")
    weights = load_file(tmp_path / "model.safetensors")
    weights["encoder.embed_positions.weight"] = table = weights["encoder.embed_positions.weight"] + 0.01
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match="holds other numbers"):
        found = load(tmp_path, part="encoder")
    assert isinstance(found, posenc.Learned)
    assert torch.equal(found.weight, table)


def test_a_config_that_disagrees_with_its_weights(tmp_path):
    tiny.save(tmp_path, "gpt2")
    tiny.edit(tmp_path, n_positions=64)
    with pytest.raises(ValueError, match=r"has shape \(16, 48\), but its config asks for \(64, 48\)"):
        load(tmp_path)
    tiny.edit(tmp_path, model_type="bert")
    with pytest.raises(ValueError, match="has no tensor embeddings.position_embeddings.weight"):
        load(tmp_path)

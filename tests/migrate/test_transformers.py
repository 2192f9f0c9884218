"""`audit` on transformers' models. `python -m tools.audits` runs every type."""

import functools

import pytest
import torch
import transformers

import posenc
from posenc import pretrained
from tests.pretrained import tiny
from tools import audits

IDS = tiny.ids(12)
ONE_OF_EACH_KIND = [
    "llama", "gemma3_text", "gpt_oss", "gptj", "deepseek_v2", "deepseek_v3", "smollm3", "bloom", "t5", "gpt2", "opt",
    "roberta", "marian", "m2m_100", "vit", "vitpose_backbone", "dinov3_vit", "qwen2_vl_vision",
]  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ONE_OF_EACH_KIND)
def test_it_reads_what_the_config_says(model_type):
    assert audits.outcome(*audits.build(model_type)) == (audits.AGREES, "")


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["swin", "deepseek_v4"])
def test_a_bias_on_a_grid_and_compressed_keys_are_not_called_faulty(model_type):
    assert audits.outcome(*audits.build(model_type))[0] == "unchecked"


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "gpt2", "bloom"])
def test_generate(model_type, cache, tmp_path):
    model = tiny.save(tmp_path, model_type)
    mask = (torch.arange(6) >= torch.tensor([[0], [2]])).long()

    def run():
        prompt = tiny.ids(6)[:1].expand(2, -1)
        model.generate(prompt, attention_mask=mask, min_new_tokens=8, max_new_tokens=8, cache_implementation=cache)

    audit = posenc.audit(model, (IDS,), run=run)
    assert audit.verdict == "sound", audit


def test_beam_search(tmp_path):
    model = tiny.save(tmp_path, "llama")
    run = functools.partial(model.generate, IDS[:1, :5], num_beams=3, min_new_tokens=4, max_new_tokens=4)
    assert posenc.audit(model, (IDS,), run=run).verdict == "sound"


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_loop_that_passes_position_0(model_type, tmp_path):
    model = tiny.save(tmp_path, model_type)

    def run():
        cache = model(IDS[:1, :5], use_cache=True).past_key_values
        model(IDS[:1, 5:6], past_key_values=cache, position_ids=torch.zeros(1, 1, dtype=torch.long))

    assert posenc.audit(model, (IDS,), run=run).problems == ("cache_positions",)


def test_a_config_as_the_reference(tmp_path):
    model = tiny.save(tmp_path, "llama")
    config = model.config.to_dict()
    assert posenc.audit(model, (IDS,), reference=pretrained.from_config(config)).verdict == "sound"
    other = pretrained.from_config(config | {"rope_parameters": {"rope_theta": 5e5}})
    assert posenc.audit(model, (IDS,), reference=other).layers[0].details["differs"].endswith("here, 500000 there")


@pytest.mark.parametrize("given", [{}, {"position_ids": torch.arange(2, 12)[None]}])
def test_robertas_table(given):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 8, "num_hidden_layers": 1}
    model = transformers.RobertaModel(transformers.RobertaConfig(vocab_size=30, max_position_embeddings=18, **sizes))
    ids = torch.tensor([[0, 5, 6, 7, 8, 9, 10, 2, 1, 1]])
    audit = posenc.audit(model, (ids,), {"attention_mask": (ids != 1).long()} | given)
    (found,) = audit.findings
    assert (audit.verdict, found.path, found.max_length) == ("sound", "embeddings.position_embeddings", 16)
    assert "start=2" in found.notes[0]
    eval(found.python).load_state_dict(model.embeddings.position_embeddings.state_dict(), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "lacking", "omitted"),
    [
        ("deepseek_v32", "indexer", "the rotation in layers.0.self_attn.indexer"),
        ("flint", "sliding_attention", "Rotary("),
        ("bert", "", "the learned"),
    ],
)
def test_a_description_that_lacks_a_part_is_found_out(model_type, lacking, omitted, monkeypatch):
    built = audits.build(model_type)
    assert audits.outcome(*built)[0] in (audits.AGREES, "unchecked")
    described = audits.describe(built[0].config.to_dict())
    described.main.parts[:] = [part for part in described.main.parts if part.name != lacking]
    monkeypatch.setattr(audits, "describe", lambda config: described)
    result, why = audits.outcome(*built)
    assert (result, omitted in why) == (audits.OMITS, True)

"""The commonest types against tiny models of transformers, by other means than those that derived the table."""

import copy
import sys

import pytest
import torch
import transformers
from torch.testing import assert_close

import posenc
from posenc.pretrained import from_config, load
from posenc.pretrained.describe.description import describe
from tests.pretrained import tiny


def summary(config):
    parts = {part.name: part for part in describe(config).main.parts}
    return {name: (repr(part.encoding), part.length) for name, part in parts.items()}


def calls(model, ending, **inputs):
    """Run the model, and give the keyword arguments and the output of the module whose name ends so."""
    seen = []
    (module,) = (module for name, module in model.named_modules() if name.endswith(ending))
    module.register_forward_hook(lambda _, args, options, out: seen.append((options, out)), with_kwargs=True)
    model(**inputs)
    return seen[0]


def assert_rotates_like(model, config, length=12):
    base = model.base_model
    apply = sys.modules[type(base).__module__].apply_rotary_pos_emb
    for layer_type in describe(config).parts:
        ours = from_config(config, layer_type=layer_type or None)
        q = torch.randn(1, 2, length, ours.head_dim)
        angles = base.rotary_emb(q, torch.arange(length)[None], *filter(None, [layer_type]))
        if config["model_type"] == "gptj":
            turned = apply(q.transpose(1, 2)[..., : base.config.rotary_dim], *angles).transpose(1, 2)
        else:
            part = q[..., : base.layers[0].self_attn.rotary_ndims] if config["model_type"] == "phi" else q
            turned = apply(part, part, *angles)[0]
        assert_close(ours(q), torch.cat((turned, q[..., turned.shape[-1] :]), -1), atol=2e-5, rtol=0)


@pytest.mark.parametrize("model_type", tiny.SETTINGS)
def test_absent_keys_take_the_defaults_of_transformers(model_type):
    assert summary({"model_type": model_type}) == summary(transformers.AutoConfig.for_model(model_type).to_dict())


@pytest.mark.parametrize("model_type", ["gemma3", "llava", "llava_next", "mistral3"])
def test_nested_text_config_takes_the_defaults_of_transformers(model_type):
    config = {"model_type": model_type, "text_config": {"hidden_size": 64, "num_attention_heads": 4}}
    theirs = transformers.CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(config))
    assert summary(config) == summary(theirs.text_config.to_dict()) == summary(theirs.to_dict())


@pytest.mark.parametrize("model_type", tiny.ROTARY)
def test_rotation(model_type):
    model = tiny.build(model_type)
    assert_rotates_like(model, tiny.raw(model_type))
    assert_rotates_like(model, model.config.to_dict())


ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 64}
LONG = {"short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [2.0, 3.0, 5.0, 9.0]}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 32}
LINEAR = {"rope_type": "linear", "factor": 2.0}
SPELLINGS = [
    ("llama", {"rope_theta": 300.0, "rope_scaling": None}),
    ("llama", {"rope_theta": 300.0, "rope_scaling": {"type": "linear", "factor": 2.0}}),
    ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 300.0}}),
    ("llama", {"rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.5, "factor": 2.0}}),
    ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
    ("qwen2", {"rope_scaling": YARN | {"factor": None}, "max_position_embeddings": 256}),
    ("qwen2", {"rope_scaling": YARN | {"beta_fast": 4.0, "beta_slow": 0, "truncate": False}}),
    ("qwen2", {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}}),
    ("qwen2", {"rope_scaling": YARN | {"attention_factor": 1.5}}),
    ("phi3", {"rope_scaling": LONG | {"type": "su"}, "max_position_embeddings": 64}),
    ("phi3", {"rope_scaling": LONG | {"type": "yarn", "factor": 2.0}, "max_position_embeddings": 64}),
    ("gpt_neox", {"rope_scaling": YARN}),
    ("gpt_oss", {"rope_scaling": LINEAR}),
    ("gemma3_text", {"rope_theta": 300.0, "rope_local_base_freq": 50.0, "rope_scaling": LINEAR}),
    ("gemma3_text", {"rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_theta": 50.0}}}),
    ("modernbert", {"global_rope_theta": 300.0, "local_rope_theta": 50.0, "rope_scaling": LINEAR}),
    ("gptj", {"max_position_embeddings": 64, "hidden_size": 24}),
]
IGNORED = [
    ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
    ("llama", {"rotary_emb_base": 300}, "rotary_emb_base=300"),
    ("llama", {"rope_parameters": {"rope_theta": 300.0}, "rope_scaling": LINEAR}, "all of rope_parameters"),
    ("llama", {"rope_parameters": {"rope_theta": 300.0}, "rope_theta": 50.0}, "top-level rope_theta=50.0"),
    ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0, ORIGINAL: 8}}, f"{ORIGINAL}=8"),
    ("llama", {"rope_scaling": LINEAR | {"type": "dynamic"}}, "type='dynamic'"),
    ("qwen2", {"rope_scaling": YARN | {"mscale": 3.0}}, "mscale"),
    ("qwen2", {"rope_scaling": YARN, ORIGINAL: 512}, "top-level 512"),
    ("gpt_neox", {"rope_theta": 50.0}, "rope_theta=50.0"),
    ("gpt_neox", {"partial_rotary_factor": 1.0}, "partial_rotary_factor=1.0"),
    ("gemma3_text", {"rope_scaling": {"type": "linear", "factor": 8.0}}, "ignores (type='linear'|factor=8.0)"),
    ("gemma3_text", {"rope_scaling": YARN | {"truncate": False}}, "truncate"),
    ("gptj", {"rope_scaling": LINEAR}, "rope_scaling"),
]


@pytest.mark.parametrize(("model_type", "changes"), SPELLINGS)
def test_spellings(model_type, changes):
    assert not describe(tiny.raw(model_type, **changes)).warnings
    for length in (12, 40):
        model = tiny.build(model_type, **changes)
        assert_rotates_like(model, tiny.raw(model_type, **changes), length)
        assert_rotates_like(model, model.config.to_dict(), length)


@pytest.mark.parametrize(("model_type", "changes", "message"), IGNORED)
def test_what_transformers_ignores_is_ignored_with_a_warning(model_type, changes, message):
    with pytest.warns(UserWarning, match=message):
        assert_rotates_like(tiny.build(model_type, **changes), tiny.raw(model_type, **changes))


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [(name, {}) for name in tiny.of_kind("table")]
    + [("distilbert", {"sinusoidal_pos_embds": True}), ("roberta", {"pad_token_id": 0})],
)
def test_tables(model_type, changes, tmp_path):
    model = tiny.save(tmp_path, model_type, **changes)
    for name, part in describe(tiny.read(tmp_path)).parts.items():
        ours, ids = load(tmp_path, part=name or None), tiny.ids(part.length if name != "encoder" else tiny.LENGTH)
        inputs = {"input_features": torch.zeros(1, 4, 24)} if model_type == "whisper" else {"input_ids": ids}
        _, rows = calls(
            model, part.reader.tensor[: -len(".weight")], **inputs, **{"decoder_input_ids": ids} if name else {}
        )
        assert_close(ours.table(part.length), rows.reshape(part.length, -1), atol=1e-6, rtol=0)
        formula = (
            model_type == "marian" or (model_type, name) == ("whisper", "encoder") or "sinusoidal_pos_embds" in changes
        )
        assert isinstance(ours, posenc.Sinusoidal if formula else posenc.Learned)


@pytest.mark.parametrize("model_type", tiny.of_kind("alibi"))
def test_alibi(model_type, tmp_path):
    ending, argument = {"bloom": ("0.self_attention", "alibi"), "mpt": ("0.attn", "position_bias")}[model_type]
    options, _ = calls(tiny.save(tmp_path, model_type), ending, input_ids=tiny.ids(tiny.LENGTH))
    future = torch.full((tiny.LENGTH,) * 2, -torch.inf).triu(1)
    ours = load(tmp_path).bias(tiny.LENGTH, tiny.LENGTH)
    assert_close((ours + future).softmax(-1), (options[argument] + future).softmax(-1))


@pytest.mark.parametrize("part", ["encoder", "decoder"])
@pytest.mark.parametrize("model_type", tiny.of_kind("t5"))
def test_t5(model_type, part, tmp_path):
    attention = getattr(tiny.save(tmp_path, model_type), part).block[0].layer[0].SelfAttention
    assert torch.equal(load(tmp_path, part=part).bias(30, 30), attention.compute_bias(30, 30)[0])


@pytest.mark.parametrize("model_type", tiny.VISION)
def test_grids(model_type, tmp_path):
    model = tiny.save(tmp_path, model_type, image_size=[16, 24])
    grid = load(tmp_path)
    assert grid.shape == (4, 6)
    assert torch.equal(grid.table(), model.embeddings.position_embeddings[0])

"""An extended folder loads right or not at all, by every route."""

import copy
import json
import pickle
from pathlib import Path

import peft
import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

import posenc
from posenc import scaling
from posenc.pretrained import evaluate, extend, from_config, inspect, load, load_model, patch, register_models, unpatch
from tests.pretrained import tiny
from tests.pretrained.test_methods import CAUSAL, LONG, METHODS, UNSCALED, run

IDS = tiny.ids(LONG)
RELEASED = Path(__file__).parents[1] / "released/v0_2"
TRUSTED = {"trust_remote_code": True}


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """No prompt waits, and what is registered or copied to transformers' cache is forgotten."""
    monkeypatch.setattr(transformers.dynamic_module_utils, "TIME_OUT_REMOTE_CODE", 1)
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    for name in ("CONFIG", "MODEL_FOR_CAUSAL_LM", "MODEL_FOR_IMAGE_TEXT_TO_TEXT", "MODEL_FOR_SEQUENCE_CLASSIFICATION"):
        monkeypatch.setattr(getattr(transformers, f"{name}_MAPPING"), "_extra_content", {})


@pytest.fixture
def source(tmp_path):
    tiny.save(tmp_path / "source", "llama")
    return tmp_path / "source"


@pytest.fixture
def folder(source, tmp_path):
    return extend(source, tmp_path / "out", length=LONG, check=False).output


def assert_right_or_loud(folder, model):
    """`model` is what the folder must load as."""
    expected = run(model, IDS)
    for options in {}, {"trust_remote_code": False}:
        with pytest.raises(ValueError, match="trust_remote_code=True"):
            AutoModelForCausalLM.from_pretrained(folder, **options)
    # GPT-J's config does not check the value, so its model fails on it.
    with pytest.raises(Exception, match="got str" if model.config.model_type == "gptj" else "pretrained.load_model"):
        type(model).from_pretrained(folder, attn_implementation="eager")
    for loaded in load_model(folder), AutoModelForCausalLM.from_pretrained(folder, **TRUSTED):
        assert type(loaded) is type(model)
        assert torch.equal(run(loaded, IDS), expected)
    return loaded


@pytest.mark.parametrize("model_type", CAUSAL)
def test_every_family_as_extend_writes_it_and_as_it_is_saved_again(model_type, tmp_path):
    model = patch(tiny.save(tmp_path / "source", model_type, **UNSCALED.get(model_type, {})), method="rerope")
    extend(tmp_path / "source", tmp_path / "out", length=LONG, check=False)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").model_max_length == LONG
    loaded = assert_right_or_loud(tmp_path / "out", model)
    assert loaded.config.max_position_embeddings == LONG
    loaded.save_pretrained(tmp_path / "saved")
    assert torch.equal(run(load_model(tmp_path / "saved"), IDS), run(model, IDS))
    assert tiny.read(tmp_path / "saved")["model_type"] == "posenc"


@pytest.mark.parametrize("method", METHODS)
def test_saving_a_patched_model(method, source, tmp_path):
    model = patch(tiny.reload(source), method=method, length=LONG)
    for index, twin in enumerate((model, copy.deepcopy(model))):
        twin.save_pretrained(tmp_path / str(index))
        assert_right_or_loud(tmp_path / str(index), model)
    assert pickle.loads(pickle.dumps(model.config)).to_dict() == model.config.to_dict()


def test_patching_the_base_model_is_saved_with_the_head(source, tmp_path):
    model = tiny.reload(source)
    patch(model.model, method="rerope")
    model.save_pretrained(tmp_path / "saved")
    assert_right_or_loud(tmp_path / "saved", model)


def test_models_that_share_a_config_are_patched_apart(source, tmp_path):
    config = AutoConfig.from_pretrained(source)
    patched, other = AutoModel.from_config(config), AutoModel.from_config(config)
    patch(patched, method="rerope")
    other.save_pretrained(tmp_path / "other")
    assert "posenc" not in tiny.read(tmp_path / "other")


def test_a_tower_is_not_patched_without_the_model_that_saves_it(tmp_path):
    model = tiny.save_gemma3(tmp_path / "source")
    with pytest.raises(ValueError, match="a part of a Gemma3Model, which would be saved without the change"):
        patch(model.model.language_model, method="rerope")


def test_its_config_builds_no_model_without_the_method(folder):
    model = load_model(folder)
    kind, config = type(model), model.config
    builders = [
        lambda: kind(config),
        lambda: AutoModelForCausalLM.from_config(config),
        lambda: AutoModelForCausalLM.from_pretrained(folder, config=config),
        lambda: kind.from_pretrained(folder, config=type(config).from_pretrained(folder)),
    ]
    for build in builders:
        with pytest.raises(ValueError, match=r"would lack the method .* copy\.deepcopy"):
            build()
    assert type(kind(unpatch(model).config)) is kind


def test_a_causal_classifier(source, tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(source, id2label=dict(enumerate("abc")), pad_token_id=0)
    model.save_pretrained(source)
    folder = extend(source, tmp_path / "out", length=LONG).output
    loaded = kind.from_pretrained(folder, **TRUSTED)
    assert torch.equal(loaded(IDS).logits, patch(model, method="rerope")(IDS).logits)
    classify = transformers.pipeline("text-classification", model=str(folder), **TRUSTED)
    assert classify(tiny.TEXT[:60])[0]["label"] in "abc"


def test_what_ran_is_what_is_saved(source, folder, tmp_path):
    model = load_model(folder)
    rerope, plain = run(model, IDS), run(tiny.reload(source), IDS)
    assert torch.equal(run(patch(model), IDS), rerope)
    steps = [
        lambda: patch(model, method="window", length=48),
        lambda: patch(model, method="self-extend", length=LONG, scaling=scaling.Linear(2)),
        lambda: patch(model, length=64),
        lambda: patch(unpatch(model), scaling=scaling.LongRoPE([1] * 8, [2] * 8, 8, factor=2), length=LONG),
    ]
    for index, step in enumerate(steps):
        assert not torch.equal(run(step(), IDS), rerope)
        model.save_pretrained(tmp_path / str(index))
        assert_right_or_loud(tmp_path / str(index), model)
    unpatch(model).save_pretrained(tmp_path / "plain")
    assert tiny.read(tmp_path / "plain") == tiny.read(source)
    assert torch.equal(run(tiny.reload(tmp_path / "plain"), IDS), plain)


class Slower(scaling.Scaling):
    def frequencies(self, dim, base, length=0):
        return [frequency / 3 for frequency in super().frequencies(dim, base, length)]


def test_a_rule_of_the_users_own_must_be_given_again(source, tmp_path):
    model = patch(tiny.reload(source), scaling=Slower())
    model.save_pretrained(tmp_path / "saved")
    with pytest.raises(ValueError, match="saved under the rule 'Slower'; give load_model scaling="):
        load_model(tmp_path / "saved")
    assert torch.equal(run(load_model(tmp_path / "saved", scaling=Slower()), IDS), run(model, IDS))


@pytest.mark.parametrize("is_registered", [False, True])
def test_pipeline_and_the_new_limits(is_registered, folder):
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        transformers.pipeline("text-generation", model=str(folder))
    if is_registered:
        register_models()
        (folder / "modeling_posenc.py").write_text("raise SystemExit('ran')")
    generator = transformers.pipeline("text-generation", model=str(folder), **({} if is_registered else TRUSTED))
    assert torch.equal(run(generator.model, IDS), run(load_model(folder), IDS))
    assert len(generator.tokenizer(tiny.TEXT, truncation=True).input_ids) == LONG
    assert generator.model.generate(IDS[:, :25], min_length=LONG, do_sample=False).shape == (1, LONG)
    assert generator(tiny.TEXT[:90], max_new_tokens=2)[0]["generated_text"].startswith(tiny.TEXT[:90])


def test_no_other_class_takes_its_config(folder):
    config = AutoConfig.from_pretrained(folder, **TRUSTED)
    assert config.max_position_embeddings == LONG
    with pytest.raises(ValueError, match="Unrecognized configuration class"):
        AutoModel.from_pretrained(folder, **TRUSTED)
    with pytest.raises(TypeError):
        transformers.LlamaForCausalLM.from_pretrained(folder, config=config)


def test_options_and_edits_of_the_config_are_honoured(folder, tmp_path):
    register_models()
    config = AutoConfig.from_pretrained(folder)
    config.use_cache = False
    options = {"dtype": torch.bfloat16, "attn_implementation": "eager"}
    first, info = AutoModelForCausalLM.from_pretrained(folder, config=config, output_loading_info=True, **options)
    second = AutoModelForCausalLM.from_pretrained(folder, use_cache=False, **options)
    for model in first, second, AutoModelForCausalLM.from_config(config, **options):
        assert (model.dtype, model.config._attn_implementation, model.config.use_cache) == (*options.values(), False)
        assert model.config.posenc["method"] == "rerope"
    assert not info["missing_keys"]
    config.save_pretrained(tmp_path / "config")
    assert repr(load(tmp_path / "config")) == repr(load(folder))


def test_the_tokenizer_is_the_one_that_the_sources_type_chose(source, tmp_path):
    tiny.save(source, "qwen2")
    transformers.Qwen2Tokenizer(vocab={"a": 0, "b": 1, "<|endoftext|>": 2}, merges=[]).save_pretrained(source)
    tiny.edit(source, "tokenizer_config.json", tokenizer_class=None)
    extend(source, tmp_path / "out", length=LONG, check=False)
    for options in {}, TRUSTED:
        assert type(AutoTokenizer.from_pretrained(tmp_path / "out", **options)) is transformers.Qwen2Tokenizer


def test_a_language_model_inside_another(tmp_path):
    model = patch(tiny.save_gemma3(tmp_path / "source"), method="rerope", length=LONG)
    model.save_pretrained(tmp_path / "saved")
    for folder in tmp_path / "saved", extend(tmp_path / "source", tmp_path / "out", length=LONG).output:
        assert assert_right_or_loud(folder, model).config.text_config.max_position_embeddings == LONG
        whole = transformers.AutoModelForImageTextToText.from_pretrained(folder, **TRUSTED)
        assert torch.equal(run(whole, IDS), run(model, IDS))
        with pytest.raises(Exception, match="posenc.pretrained.load_model"):
            transformers.Gemma3ForCausalLM.from_pretrained(folder)


def with_adapter(model):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()


def test_an_adapter_keeps_the_method(folder, tmp_path):
    model = with_adapter(load_model(folder))
    expected = run(model, IDS)
    model.save_pretrained(adapter := tmp_path / "adapter")
    for kind in peft.AutoPeftModelForCausalLM, AutoModelForCausalLM:
        with pytest.raises(ValueError, match="trust_remote_code=True"):
            kind.from_pretrained(adapter)
    for kind in peft.AutoPeftModelForCausalLM, AutoModelForCausalLM:
        assert torch.equal(run(kind.from_pretrained(adapter, **TRUSTED), IDS), expected)
    assert torch.equal(run(peft.PeftModel.from_pretrained(load_model(folder), adapter), IDS), expected)
    merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    assert_right_or_loud(tmp_path / "merged", merged)


@pytest.mark.filterwarnings("ignore:.*config file", "ignore:Unable to fetch")
@pytest.mark.parametrize(
    "base", ["patched", "patched inside", "patched afterwards", "another method", "unpatched", "released"]
)
def test_an_adapter_never_reloads_on_another_model_than_it_was_trained_on(base, source, folder, tmp_path):
    def patched_inside(model):
        patch(model.model, method="rerope")
        return model

    model = {
        "patched inside": lambda: with_adapter(patched_inside(tiny.reload(source))),
        "patched": lambda: with_adapter(patch(tiny.reload(source), method="rerope")),
        "patched afterwards": lambda: patch(with_adapter(tiny.reload(source)), method="rerope"),
        "another method": lambda: with_adapter(patch(load_model(folder), method="window")),
        "unpatched": lambda: with_adapter(unpatch(load_model(folder))),
        "released": lambda: with_adapter(load_model(RELEASED / "rerope")),
    }[base]()
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises((OSError, ValueError), match="changed by posenc.pretrained.patch"):
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", **TRUSTED)
    assert unpatch(patch(tiny.reload(source), method="rerope")).name_or_path == str(source)


def test_the_commands_read_it_and_run_none_of_its_code(folder, tmp_path):
    (folder / "modeling_posenc.py").write_text("raise SystemExit('ran')")
    found = inspect(folder)
    assert (found.model_type, found.parts[0].length, found.warnings) == ("llama", LONG, [])
    expected = posenc.ReRoPE(from_config(tiny.raw("llama")), window=10, capped_from=16, far_temperature=0.4)
    encodings = eval(found.parts[0].python), load(folder), from_config(tiny.read(folder))
    assert set(map(repr, encodings)) == {repr(expected)}
    measured = evaluate(folder, tiny.TEXT, length=LONG, methods=["rerope"], samples=0)
    assert "without the rerope that its config records" in measured.notes[0]
    with pytest.raises(ValueError, match="already takes 40 tokens"):
        extend(folder, tmp_path / "shorter", length=32)
    done = extend(folder, tmp_path / "longer", length=64)
    assert (done.before, done.difference.input, done.difference.largest, done.left_out) == (40, "40 tokens", 0, [])
    assert "posenc.pretrained.auto" in (tmp_path / "longer/modeling_posenc.py").read_text()


def test_a_released_folder_is_extended_with_its_own_settings(tmp_path):
    assert "only pretrained.load_model applies the rerope" in inspect(RELEASED / "rerope").warnings[0]
    assert extend(RELEASED / "rerope", tmp_path / "out", length=64).difference.largest == 0
    with pytest.raises(ValueError, match="the source's self-extend would have to change"):
        extend(RELEASED / "self-extend", tmp_path / "other", length=64)


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
def test_a_dynamic_folder_does_not_remember_earlier_calls(model_type, tmp_path):
    tiny.save(tmp_path / "source", model_type)
    folder = extend(tmp_path / "source", tmp_path / "out", length=LONG, method="dynamic").output
    model = load_model(folder)
    for length in (LONG, 20, LONG, tiny.LENGTH, 9):
        assert torch.equal(run(model, IDS[:, :length]), run(tiny.reload(folder), IDS[:, :length]))
    assert json.loads(model.config.to_json_string()).get("posenc") is None
    with pytest.raises(ValueError, match=r"cached keys go stale; call .*patch\(model, length=\)"):
        model.generate(IDS[:1, :12], min_new_tokens=8, max_new_tokens=8)
    assert patch(model, length=20).generate(IDS[:1, :12], min_new_tokens=8, max_new_tokens=8).shape == (1, 20)

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch.nn import functional as F
from torch.testing import assert_close

import posenc
from posenc import scaling
from posenc.pretrained import extend, inspect, load, patch
from posenc.pretrained.describe import methods
from posenc.pretrained.describe.description import describe
from posenc.pretrained.describe.readers import Change
from tests.pretrained import tiny

LONGER = 40
RULES = {
    "linear": scaling.Linear(2.5),
    "ntk": scaling.NTK(2.5),
    "dynamic": scaling.DynamicNTK(2.5, tiny.LENGTH),
    "yarn": scaling.YaRN(2.5, tiny.LENGTH),
    "llama3": scaling.Llama3(2.5, tiny.LENGTH),
}


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def as_longrope(rule):
    """The frequencies of `rule` on the tiny Phi-3, with the attention factor of LongRoPE."""
    plain, scaled = posenc.Rotary(8).frequencies(), posenc.Rotary(8, scaling=rule)
    short, long = ((plain / scaled.frequencies(length)).tolist() for length in (tiny.LENGTH, LONGER))
    return scaling.LongRoPE(short, long, tiny.LENGTH, factor=LONGER / tiny.LENGTH)


def plain_method(folder):
    """One that plain transformers loads."""
    return methods.methods_for(describe(tiny.read(folder)))[0]


def weights(folder):
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


@pytest.mark.parametrize("model_type", [name for name in tiny.SETTINGS if name not in tiny.VISION])
def test_every_text_family_runs_longer_with_its_other_weights_untouched(model_type, source, out):
    oss = {"rope_parameters": {"rope_type": "default"}} if model_type == "gpt_oss" else {}
    tiny.save(source, model_type, dtype=torch.bfloat16, **oss)
    before = contents(source)
    done = extend(source, out, length=LONGER, method=plain_method(source))

    assert f"run on {LONGER} tokens" in done.proof
    assert contents(source) == before
    assert sorted(file for file, data in contents(out).items() if data != before[file]) == done.changed
    old, new = weights(source), weights(out)
    assert {name: value.dtype for name, value in new.items()} == {name: value.dtype for name, value in old.items()}
    for name in (name for name in old if not torch.equal(old[name], new[name])):
        assert "wpe" in name or "position" in name
        assert len(new[name]) - len(old[name]) == LONGER - tiny.LENGTH
    assert inspect(out).parts[-1].length in (LONGER, None)
    assert tiny.read(out, "tokenizer_config.json")["model_max_length"] == LONGER
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1


@pytest.mark.parametrize("spelling", ["new", "old"])
@pytest.mark.parametrize(
    ("model_type", "method"),
    [(name, method) for name in ("gpt_neox", "phi3") for method in RULES]
    + [(name, method) for name in ("gemma3_text", "modernbert") for method in ("yarn", "ntk")],
)
def test_plain_transformers_runs_the_rule_on_the_old_base_and_width(model_type, method, spelling, source, out):
    model, ids = tiny.save(source, model_type), tiny.ids(LONGER)
    if spelling == "old":
        (source / "config.json").write_text(json.dumps(tiny.raw(model_type)))
    extend(source, out, length=LONGER, method=method, check=False)
    unscaled = model(ids)[0]
    rule = as_longrope(RULES[method]) if model_type == "phi3" and method != "ntk" else RULES[method]
    expected = patch(model, scaling=rule)(ids)[0]
    assert (expected - unscaled).abs().max() > 1e-3
    assert_close(tiny.reload(out)(ids)[0], expected, atol=1e-4, rtol=0)
    assert not [warning for warning in inspect(out).warnings if "ignores" in warning]
    assert ("rope_parameters" in tiny.read(out)) == (
        spelling == "new" or (model_type, method) == ("modernbert", "yarn")
    )


def test_an_existing_rule_is_replaced_only_on_request(source, out, tmp_path):
    rule = {
        "rope_type": "yarn",
        "factor": 2.0,
        "original_max_position_embeddings": 8,
        "beta_fast": 4,
        "rope_theta": 300,
    }
    tiny.save(source, "llama", rope_parameters=rule)
    with pytest.raises(ValueError, match="already scales its positions by YaRN.*replace_scaling=True"):
        extend(source, out, length=LONGER, method="yarn")
    done = extend(source, out, length=LONGER, method="linear", replace_scaling=True)
    assert repr(load(out)) == repr(posenc.Rotary(16, base=300, scaling=scaling.Linear(5)))
    assert done.notes[0] == "the model's own YaRN rule is replaced by one that scales from 8 tokens"
    extend(source, tmp_path / "kept", length=LONGER, method="extrapolate")
    assert repr(load(tmp_path / "kept")) == repr(load(source))


def test_a_default_rule_does_not_come_back(source, out):
    tiny.save(source, "gpt_oss")
    (source / "config.json").write_text(json.dumps(tiny.raw("gpt_oss")))
    extend(source, out, length=LONGER, method="ntk", replace_scaling=True, trained_length=tiny.LENGTH)
    assert load(out).scaling is None


def test_extrapolating_may_not_move_a_rule(source, out):
    tiny.save(source, "llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    with pytest.raises(ValueError, match="DynamicNTK rule depends on max_position_embeddings"):
        extend(source, out, length=LONGER, method="extrapolate")


def test_trained_length_overrules_the_config(source, out):
    tiny.save(source, "llama")
    extend(source, out, length=LONGER, method="yarn", trained_length=10)
    assert load(out).scaling == scaling.YaRN(4, 10)


def test_a_nested_language_model(source, out):
    tiny.save_gemma3(source)
    assert "Gemma3ForConditionalGeneration" in extend(source, out, length=LONGER, method="yarn").proof
    assert load(out, layer_type="full_attention").scaling == RULES["yarn"]
    assert load(out, layer_type="sliding_attention").scaling is None


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("t5", "T5EncoderModel"),
        ("bart", "BartForCausalLM"),
        ("bart", "BartForSequenceClassification"),
        ("whisper", "WhisperForCausalLM"),
        ("whisper", "WhisperForConditionalGeneration"),
        ("llama", "LlamaForSequenceClassification"),
        ("gpt2", "GPT2Model"),
        ("modernbert", "ModernBertForMaskedLM"),
    ],
)
def test_other_heads(model_type, name, source, out):
    getattr(transformers, name)(tiny.build(model_type).config).save_pretrained(source)
    done = extend(source, out, length=LONGER, method=plain_method(source))
    assert done.proof.startswith(f"reloaded as {name} and run on {LONGER} tokens; its")


def test_an_audio_encoder_can_be_inspected_but_not_extended(source, out):
    transformers.WhisperForAudioClassification(tiny.build("whisper").config).save_pretrained(source)
    assert [part.name for part in inspect(source).parts] == ["encoder"]
    with pytest.raises(ValueError, match="only an audio encoder"):
        extend(source, out, length=LONGER)


@pytest.mark.parametrize(("model_type", "reserved"), [("gpt2", 0), ("roberta", 2), ("opt", 2)])
def test_tables_are_stretched_with_their_reserved_rows_kept(model_type, reserved, source, out):
    tiny.save(source, model_type)
    extend(source, out, length=LONGER, method="interpolate", check=False)
    old, new = load(source).weight, load(out).weight
    assert torch.equal(new[:reserved], old[:reserved])
    assert_close(new[reserved:], F.interpolate(old[reserved:].T[None], LONGER, mode="linear", align_corners=True)[0].T)


def test_append_leaves_short_inputs_and_the_random_state_alone(source, out):
    model, ids = tiny.save(source, "gpt2"), tiny.ids(tiny.LENGTH)
    state = torch.get_rng_state()
    extend(source, out, length=LONGER, method="append", check=False)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(tiny.reload(out)(ids).logits, model(ids).logits)


def test_a_stored_sinusoid_is_continued(source, out):
    tiny.save(source, "distilbert", sinusoidal_pos_embds=True)
    assert extend(source, out, length=LONGER).method == "extrapolate"
    fresh = tiny.build("distilbert", sinusoidal_pos_embds=True, max_position_embeddings=LONGER)
    assert_close(*(model.embeddings.position_embeddings.weight for model in (tiny.reload(out), fresh)))


def test_only_the_shard_with_the_table_is_rewritten(source, out):
    tiny.save(source, "gpt2", shard="10KB")
    done = extend(source, out, length=LONGER, method="interpolate")
    index = tiny.read(out, "model.safetensors.index.json")
    assert [file for file in done.changed if file.endswith(".safetensors")] == [
        index["weight_map"]["transformer.wpe.weight"]
    ]
    assert index["metadata"]["total_size"] == sum(value.nbytes for value in weights(out).values())


def test_every_other_limit_moves(source, out):
    tiny.save(source, "bert")
    stored = weights(source) | {"embeddings.position_ids": torch.arange(tiny.LENGTH)[None]}
    save_file(stored, source / "model.safetensors", {"format": "pt"})
    words = Tokenizer.from_file(str(source / "tokenizer.json"))
    words.enable_truncation(8)
    words.enable_padding(length=8)
    words.save(str(source / "tokenizer.json"))
    tiny.edit(source, "sentence_bert_config.json", max_seq_length=8)
    tiny.edit(source, "generation_config.json", max_length=tiny.LENGTH)
    (source / "modules.json").write_text('[{"path": ""}, {"path": "1_Pooling"}]')
    for folder in ("1_Pooling", "checkpoint-500"):
        (source / folder).mkdir()
        tiny.edit(source / folder, size=1)

    assert extend(source, out, length=LONGER, method="interpolate").left_out == ["checkpoint-500/config.json"]
    assert len(transformers.AutoTokenizer.from_pretrained(out)(tiny.TEXT, truncation=True).input_ids) == LONGER
    batch = Tokenizer.from_file(str(out / "tokenizer.json")).encode_batch([tiny.TEXT, "w1"])
    assert [len(encoded) for encoded in batch] == [LONGER, LONGER]
    assert tiny.read(out, "sentence_bert_config.json") == {"max_seq_length": LONGER}
    assert tiny.read(out, "generation_config.json") == {"max_length": LONGER}
    assert tiny.read(out / "1_Pooling") == {"size": 1}
    assert torch.equal(weights(out)["embeddings.position_ids"], torch.arange(LONGER)[None])


@pytest.mark.parametrize("model_type", tiny.VISION)
def test_images_give_what_transformers_does_when_it_resamples_at_run_time(model_type, source, out):
    model, pixels = tiny.save(source, model_type), torch.randn(1, 3, 28, 28)
    assert "28 x 28 pixels from its own image processor" in extend(source, out, image_size=28).proof
    options = {} if "dinov2" in model_type else {"interpolate_pos_encoding": True}
    assert_close(tiny.reload(out)(pixels)[0], model(pixels, **options)[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"size": 16}, {"size": 32}),
        ({"size": {"shortest_edge": 16}}, {"size": {"shortest_edge": 32}}),
        (
            {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 20}, "crop_size": 16},
            {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}},
        ),
    ],
)
def test_image_processors_keep_their_share_of_the_picture(before, after, source, out):
    tiny.save(source, "vit")
    tiny.edit(source, "preprocessor_config.json", **before)
    extend(source, out, image_size=32)
    assert tiny.read(out, "preprocessor_config.json").items() >= after.items()


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("gpt2", {}, "either length="),
        ("gpt2", {"length": 32, "image_size": 32}, "either length="),
        ("gpt2", {"length": 0}, "length must be at least 1"),
        ("gpt2", {"length": 16}, "already takes 16 tokens"),
        ("gpt2", {"image_size": 32}, "takes text, so give length="),
        ("gpt2", {"length": 32, "method": "yarn"}, "does not apply to gpt2; choose from interpolate, append"),
        ("gpt2", {"length": 32, "trained_length": 8}, "leave trained_length= out"),
        ("gpt2", {"length": 32, "device": "abacus"}, "cannot use device=abacus"),
        ("gpt2", {"length": 10**9, "method": "append"}, "length must be at most 16,777,216"),
        ("vit", {"image_size": 2**20}, "a table of 68,719,476,736 x 48 is over the limit"),
        ("llama", {"length": 32, "replace_scaling": True}, "needs method= the rule"),
        ("gptj", {"length": 32, "method": "yarn"}, "choose from extrapolate"),
        ("vit", {"length": 32}, "takes images, so give image_size="),
        ("vit", {"image_size": 30}, "4-pixel patches; try 28 or 32"),
    ],
)
def test_bad_requests(model_type, options, message, source, out):
    tiny.save(source, model_type)
    with pytest.raises(ValueError, match=message):
        extend(source, out, **options)
    assert list(out.parent.iterdir()) == [source]


def test_a_table_over_the_limit_is_refused_at_once(source, out):
    tiny.save(source, "gpt2", n_embd=96)
    with pytest.raises(ValueError, match="a table of 16,000,000 x 96 is over the limit"):
        extend(source, out, length=16_000_000, method="interpolate")


def test_nothing_that_exists_is_changed(source, out):
    tiny.save(source, "gpt2")
    out.mkdir()
    for taken in (out, source):
        with pytest.raises(FileExistsError, match="already exists"):
            extend(source, taken, length=LONGER, method="interpolate")
    with pytest.raises(ValueError, match="inside the source"):
        extend(source, source / "longer", length=LONGER, method="interpolate")
    out.rmdir()
    with pytest.raises(FileExistsError):
        extend(source, out, length=LONGER, method="interpolate", report=lambda *_: out.mkdir(exist_ok=True))
    assert sorted(out.parent.iterdir()) == [out, source]
    assert not list(out.iterdir())


@pytest.mark.parametrize("stage", ["writing", "running the result"])
def test_an_interruption_leaves_nothing(stage, source, out):
    def report(task, done, total):
        if task == stage and done:
            raise KeyboardInterrupt

    tiny.save(source, "gpt2")
    with pytest.raises(KeyboardInterrupt):
        extend(source, out, length=LONGER, method="interpolate", report=report)
    assert list(out.parent.iterdir()) == [source]


def test_a_result_that_does_not_run_is_not_kept(source, out):
    tiny.save(source, "gpt2")
    save_file(weights(source) | {"transformer.ln_f.bias": torch.full((48,), torch.nan)}, source / "model.safetensors")
    with pytest.raises(ValueError, match="NaN or infinity on 40 tokens, so nothing was written"):
        extend(source, out, length=LONGER, method="interpolate")
    assert list(out.parent.iterdir()) == [source]


def test_the_proof_catches_a_rule_that_transformers_passes_over(source, out, monkeypatch):
    tiny.save(source, "llama")
    rules = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS
    monkeypatch.setitem(rules, "yarn", rules["linear"])
    with pytest.raises(ValueError, match="computes other frequencies"):
        extend(source, out, length=LONGER, method="yarn")


def test_the_proof_catches_a_table_that_transformers_passes_over(source, out, monkeypatch):
    tiny.save(source, "gpt2")
    monkeypatch.setattr(
        transformers.GPT2LMHeadModel, "tie_weights", lambda model, **_: model.transformer.wpe.weight.data.zero_()
    )
    with pytest.raises(ValueError, match="does not use the values of transformer.wpe.weight, so nothing was written"):
        extend(source, out, length=LONGER, method="interpolate")


def test_the_proof_catches_a_model_that_is_no_longer(source, out, monkeypatch):
    tiny.save(source, "roberta")
    monkeypatch.setattr(methods, "lengthen", lambda model, config, *_: Change(config))
    with pytest.raises(ValueError, match="cannot run the result on 17 tokens"):
        extend(source, out, length=tiny.LENGTH + 1, method="interpolate")


def test_a_truncated_file_is_not_copied(source, out):
    tiny.save(source, "llama", shard="10KB")
    shard = next(source.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-4])
    with pytest.raises(ValueError, match=f"{shard.name} of .* is truncated"):
        extend(source, out, length=LONGER, check=False)


def test_a_models_own_code_is_neither_run_nor_copied(source, out):
    tiny.save(source, "gpt2")
    (source / "custom.py").write_text("raise SystemExit('ran')")
    tiny.edit(source, auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"})
    assert extend(source, out, length=LONGER, method="interpolate").left_out == ["custom.py"]
    assert "auto_map" not in tiny.read(out)

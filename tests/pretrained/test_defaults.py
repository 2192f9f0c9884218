"""What `extend` does when no method is named, and what it says about short input."""

import json

import pytest
import torch
import transformers

from posenc.pretrained import extend, load_model
from posenc.pretrained.extension import plan
from tests.pretrained import tiny

LONGER = 40
POOLED = [{"path": "", "type": "sentence_transformers.models.Transformer"}, {"path": "1", "type": "st.models.Pooling"}]
COLBERT = [POOLED[0], {"path": "1", "type": "pylate.models.Dense.Dense"}]


def save(folder, model_type, head=None, modules=None, **changes):
    model = tiny.save(folder, model_type, **changes)
    if head:
        getattr(transformers, head)(model.config).save_pretrained(folder)
    if modules:
        (folder / "modules.json").write_text(json.dumps(modules))


@torch.no_grad()
def output(model, length):
    ids = tiny.ids(length)
    return model(input_ids=ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}))[0]


@pytest.mark.parametrize(
    ("model_type", "options", "method"),
    [
        *((name, {}, "rerope") for name in ("llama", "gpt_neox", "gptj", "phi3", "gemma3_text")),
        ("llama", {"head": "LlamaForSequenceClassification"}, "rerope"),
        ("mistral", {"sliding_window": 8}, "extrapolate"),
        *((name, {"modules": POOLED}, "repeat") for name in ("bert", "roberta", "distilbert")),
        ("bert", {"head": "BertForSequenceClassification"}, "repeat"),
        *((name, {}, "extrapolate") for name in ("marian", "bloom", "t5")),
    ],
)
def test_the_default_changes_nothing_that_the_source_could_do(model_type, options, method, source, out):
    save(source, model_type, **options)
    done = extend(source, out, length=LONGER)
    assert (done.method, done.difference.largest) == (method, 0)
    model, longer = load_model(source), load_model(out)
    for length in (9, tiny.LENGTH):
        assert torch.equal(output(longer, length), output(model, length))
    assert output(longer, LONGER).isfinite().all()
    assert any("chunks" in note for note in done.notes) == (method == "repeat")


TABLE, SCALED = "interpolate: .* append: .* repeat: ", "yarn, linear, ntk, llama3: short input changes"


@pytest.mark.parametrize(
    ("model_type", "options", "engine", "message"),
    [
        *((name, {}, None, f"not pooled.*{TABLE}") for name in ("gpt2", "whisper", "bert", "bart")),
        ("gpt2", {"modules": POOLED}, None, TABLE),
        ("bert", {"modules": COLBERT}, None, TABLE),
        *(("bert", {"head": f"BertFor{task}"}, None, TABLE) for task in ("MaskedLM", "TokenClassification")),
        ("modernbert", {"modules": POOLED}, None, f"looks both ways.*{SCALED}"),
        ("llama", {"is_causal": False}, None, f"looks both ways.*{SCALED}"),
        ("llama", {"modules": POOLED}, None, "sentence-transformers cannot run rerope"),
        ("llama", {}, "vllm", f"vllm cannot run rerope.*{SCALED}"),
        ("gpt_neox", {}, "mlx-lm", "one of these. ntk: "),
    ],
)
def test_elsewhere_it_lists_the_methods_and_writes_nothing(model_type, options, engine, message, source, out):
    save(source, model_type, **options)
    with pytest.raises(ValueError, match=f"no method is both harmless and useful.*{message}") as refusal:
        extend(source, out, length=LONGER, engine=engine)
    assert "Give method= " in str(refusal.value)
    assert list(out.parent.iterdir()) == [source]


@pytest.mark.parametrize(
    ("model_type", "method", "changes"),
    [("llama", "yarn", True), ("llama", "self-extend", True), ("gpt2", "interpolate", True), ("gpt2", "append", False)],
)
def test_a_named_method_reports_what_it_does_to_short_input(model_type, method, changes, source, out):
    tiny.save(source, model_type)
    found = extend(source, out, length=LONGER, method=method).difference
    assert (found.input, found.largest > 0.01, "differs by up to" in str(found)) == ("16 tokens", changes, changes)


def test_an_image_model_is_compared_on_one_picture(source, out):
    tiny.save(source, "vit")
    found = extend(source, out, image_size=32).difference
    assert 0 < found.largest < found.scale


def test_a_default_that_changed_short_input_is_not_written(source, out, monkeypatch):
    tiny.save(source, "llama")
    monkeypatch.setattr(plan, "default_method", lambda *_: ("yarn", ""))
    with pytest.raises(ValueError, match="nothing was written, since under yarn the output on 16 tokens differs"):
        extend(source, out, length=LONGER)
    assert not out.exists()


@pytest.mark.parametrize("method", [None, "yarn", "ntk", "self-extend"])
def test_no_limit_shrinks(method, source, out):
    tiny.save(source, "llama", max_position_embeddings=64)
    tiny.edit(source, "tokenizer_config.json", model_max_length=80)
    tiny.edit(source, "generation_config.json", max_length=64)
    done = extend(source, out, length=32, trained_length=8, method=method)
    assert (done.before, done.after, "the limits stay at 64 tokens" in done.notes) == (8, 32, True)
    assert tiny.read(out)["max_position_embeddings"] == load_model(out).config.max_position_embeddings == 64
    assert tiny.read(out, "tokenizer_config.json")["model_max_length"] == 80
    assert tiny.read(out, "generation_config.json")["max_length"] == 64


def test_a_rule_that_needs_a_lower_limit_and_a_recorded_length(source, out, tmp_path):
    tiny.save(source, "llama", max_position_embeddings=64)
    with pytest.raises(ValueError, match="dynamic would lower the model's limit of 64"):
        extend(source, out, length=32, trained_length=8, method="dynamic")
    tiny.save(tmp_path / "bloom", "bloom")
    extend(tmp_path / "bloom", out, length=8)
    assert tiny.read(out)["seq_length"] == tiny.LENGTH

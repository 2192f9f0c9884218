"""Loading proves that the weights were loaded."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from posenc import _extras
from posenc.pretrained import extend, patch
from posenc.pretrained.runtime import running
from posenc.pretrained.source.checkpoint import Checkpoint
from tests.pretrained import tiny
from tests.processes import ROOT


def rename(folder, change):
    """Weights for which `change` gives nothing are dropped."""
    stored = load_file(folder / "model.safetensors")
    save_file({change(name): value for name, value in stored.items() if change(name)}, folder / "model.safetensors")


def load_network(folder, class_name="AutoModel"):
    return running.load_network(folder, tiny.read(folder), class_name, torch.float32)


@pytest.mark.parametrize(
    ("model_type", "change", "message"),
    [
        ("llama", lambda name: f"_orig_mod.{name}", "'_orig_mod.' in their names.*torch.compile"),
        ("llama", lambda name: name.replace("layers.1.", "layers.1._orig_mod."), "save the uncompiled model"),
        ("llama", lambda name: name.replace("q_proj.", "q_proj.base_layer."), "merge_and_unload"),
        ("gpt2", lambda name: f"module.{name}", "'module.' in their names.*DistributedDataParallel"),
        ("gpt2", lambda name: name.replace("wpe.", "wpe._orig_mod."), "torch.compile"),
        ("t5", lambda name: name.replace("decoder.", "decoder._orig_mod."), "torch.compile"),
    ],
)
def test_weights_saved_from_inside_a_wrapper(model_type, change, message, tmp_path):
    source = tmp_path / "source"
    tiny.save(source, model_type)
    rename(source, change)
    with pytest.raises(ValueError, match=message):
        load_network(source)
    method = "append" if model_type == "gpt2" else None
    with pytest.raises(ValueError, match=message):
        extend(source, tmp_path / "out", length=32, check=False, method=method)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("name", ["encoder.stages.0.layers.0.module.attention_biases", "ema.module.wte.weight"])
def test_module_is_a_wrapper_only_at_the_start_of_a_name(name, tmp_path):
    tiny.edit(tmp_path, model_type="levit")
    save_file({name: torch.ones(1)}, tmp_path / "model.safetensors")
    assert Checkpoint(tmp_path).fetch() == tmp_path


@pytest.mark.parametrize("class_name", ["AutoModel", "LlamaForCausalLM"])
def test_names_that_transformers_does_not_know(class_name, tmp_path):
    tiny.save(tmp_path, "llama")
    rename(tmp_path, lambda name: f"backbone.{name}")
    with pytest.raises(ValueError, match=r"20 of the 20 weights of LlamaModel would be random: .* such as backbone\."):
        load_network(tmp_path, class_name)


@pytest.mark.parametrize(
    ("model_type", "change"),
    [
        ("llama", lambda name: None if name == "model.norm.weight" else name),
        ("gpt2", lambda name: name.replace("transformer.", "transformer.module.")),
        ("gpt2", lambda name: None if "wpe" in name else name),
        ("gpt2", lambda name: None if "wte" in name else name),
        ("t5", lambda name: None if "decoder.final_layer_norm" in name else name),
        ("t5", lambda name: name if name == "shared.weight" else None),
        ("t5", lambda name: name.replace("decoder.", "decoder.inner.")),
    ],
)
def test_a_base_model_that_is_not_whole(model_type, change, tmp_path):
    tiny.save(tmp_path, model_type)
    rename(tmp_path, change)
    with pytest.raises(ValueError, match="the checkpoint lacks .* would be random"):
        load_network(tmp_path, tiny.read(tmp_path)["architectures"][0])


@pytest.mark.parametrize(
    ("model_type", "dropped", "class_name"),
    [
        ("bert", "pooler", "AutoModel"),
        ("bert", "classifier", "BertForSequenceClassification"),
        ("dinov2", "mask_token", "AutoModel"),
        ("marian", "embed_positions", "AutoModel"),
        ("whisper", "encoder.embed_positions", "AutoModel"),
        ("t5", "decoder.", "AutoModel"),
        ("bart", "decoder.", "BartForConditionalGeneration"),
    ],
)
def test_what_may_be_absent_is_only_listed(model_type, dropped, class_name, tmp_path):
    tiny.save(tmp_path, model_type)
    rename(tmp_path, lambda name: None if dropped in name else name)
    _, missing = load_network(tmp_path, class_name)
    assert missing
    assert all(dropped in name for name in missing)


@pytest.mark.parametrize("release", ["4.57.6", "5.9.0", "5.18.2", "6.0.0.dev0"])
def test_a_release_of_transformers_outside_the_range_is_named(release, monkeypatch):
    monkeypatch.setattr(_extras, "version", lambda package: release)
    _extras._check_release.cache_clear()
    with pytest.raises(ImportError, match=f"but {release} is installed") as refusal:
        patch(tiny.build("llama"))
    assert str(refusal.value).partition("pip install ")[2] in (ROOT / "pyproject.toml").read_text(encoding="utf-8")

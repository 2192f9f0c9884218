import pytest
import torch
from safetensors.torch import load_file, save_file

import posenc
from posenc.pretrained import extend, inspect
from tests.pretrained import tiny

ORIGINAL = "original_max_position_embeddings"


OTHERS = "deepseek_v32", "llama4", "qwen3_vl", "smollm3", "swin", "swinv2", "parakeet_ctc", "inkling_text", "mistral4"


@pytest.mark.parametrize("model_type", [*tiny.SETTINGS, *OTHERS])
def test_the_line_of_python_builds_the_encoding(model_type, tmp_path):
    tiny.edit(tmp_path, model_type=model_type)
    for part in inspect(tmp_path).parts:
        with torch.device("meta"):
            built = eval(part.python, {"posenc": posenc})
        assert repr(built) == repr(part.encoding)


@pytest.mark.parametrize(
    ("limit", "rule", "length", "trained"),
    [
        (64, None, 64, 64),
        (64, {"type": "linear", "factor": 4}, 64, 16),
        (64, {"type": "dynamic", "factor": 4}, 256, 64),
        (64, {"type": "yarn", "factor": 4, ORIGINAL: 64}, 256, 64),
        (64, {"type": "llama3", "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4, ORIGINAL: 8}, 64, 8),
    ],
)
def test_usable_length(tmp_path, limit, rule, length, trained):
    tiny.edit(tmp_path, model_type="llama", max_position_embeddings=limit, rope_scaling=rule)
    (part,) = inspect(tmp_path).parts
    assert (part.length, part.trained_length, part.hard_limit) == (length, trained, False)
    assert eval(part.python, {"posenc": posenc}).scaling == part.encoding.scaling


def test_limits_that_disagree(tmp_path):
    tiny.save(tmp_path, "llama")
    assert inspect(tmp_path).warnings == []
    tiny.edit(tmp_path, "tokenizer_config.json", model_max_length=int(1e30))
    assert inspect(tmp_path).warnings == []
    tiny.edit(tmp_path, "tokenizer_config.json", model_max_length=8)
    tiny.edit(tmp_path, "sentence_bert_config.json", max_seq_length=4)
    tiny.edit(tmp_path, rotary_pct=0.5)
    ignored, tokenizer, sentences = inspect(tmp_path).warnings
    assert "ignores rotary_pct=0.5" in ignored
    assert tokenizer.startswith("the tokenizer allows 8 tokens")
    assert sentences.startswith("sentence-transformers allows 4 tokens")


def test_an_image_processor_that_disagrees(tmp_path):
    tiny.save(tmp_path, "vit")
    assert inspect(tmp_path).warnings == []
    tiny.edit(tmp_path, "preprocessor_config.json", size=32)
    assert inspect(tmp_path).warnings == ["the image processor gives 32 x 32 pixels, but the table is for 16 x 16"]


def test_appended_rows_look_untrained(tmp_path):
    tiny.save(source := tmp_path / "source", "roberta")
    weights = load_file(source / "model.safetensors")
    weights["embeddings.position_embeddings.weight"] = torch.randn(18, 48).cumsum(0)
    save_file(weights, source / "model.safetensors")
    assert inspect(source).warnings == []
    extend(source, tmp_path / "out", length=64, method="append", check=False)
    (warning,) = inspect(tmp_path / "out").warnings
    assert warning.startswith("positions 16 to 63 of embeddings.position_embeddings.weight look untrained")


def test_a_config_without_weights(tmp_path):
    tiny.edit(tmp_path, model_type="gpt2")
    found = inspect(tmp_path)
    assert found.parts[0].table is None
    assert "not examined" in found.warnings[0]

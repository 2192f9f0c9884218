"""The table of families as a whole, and a sample of it against the models that it was derived from."""

import json
import subprocess
import sys
from importlib import resources

import pytest
import torch
import transformers
from torch.testing import assert_close

from posenc.pretrained import extend, inspect, model_types, patch
from posenc.pretrained.describe import families
from posenc.pretrained.describe.description import describe
from tools.families import derive, tiny
from tools.families.subject import Subject

TABLE = json.loads(resources.files(families).joinpath("table.json").read_bytes())
#: One for each kind, and for each way in which a type differs from Llama.
SAMPLE = """cohere deepseek_v3 falcon gemma4_text llama4_text ministral3 phimoe qwen3_5_text qwen2_vl_vision
    gemma4_vision roberta marian mpnet beit clip qwen2_vl deberta-v2 roformer parakeet_encoder deepseek_v32
    dpt""".split()  # noqa: SIM905
GLM_SECTIONS = "glm46v", "glm4v", "glm4v_text", "glm4v_moe", "glm4v_moe_text", "glm_image", "glm_image_text", "glmga"
#: The types whose default config describes no working model, and why.
CANNOT_RUN_BY_DEFAULT = {
    **dict.fromkeys(("beit", "data2vec-vision"), "with no position encoding to describe"),
    **dict.fromkeys(("gemma3", "llava", "llava_next", "mistral3"), "config needs a text_config object"),
    **dict.fromkeys(GLM_SECTIONS, "mrope_section=[8, 12, 12] must add up to"),
    **dict.fromkeys(("qwen3_omni_moe_text", "qwen3_omni_moe_thinker"), "a rotated width of 73"),
    "esm": "pad_token_id must be an integer, but got None",
    "glm4_moe": "the rotated width is 21",
}


def test_every_type_of_transformers_is_listed_or_refused_once():
    assert TABLE["transformers"] == transformers.__version__, "run make families"
    named = [*TABLE["families"], *(name for names in TABLE["refused"].values() for name in names)]
    assert sorted(named) == sorted(transformers.CONFIG_MAPPING)
    assert len(model_types()) >= 500


def test_every_listed_type_has_rows_that_its_kinds_can_read():
    schemes, refused = set(), {}
    for model_type in model_types():
        family = families.family(model_type)
        assert family.rows or family.towers or family.variants
        try:
            schemes |= {part.scheme for part in describe({"model_type": model_type}).parts.values()}
        except (ValueError, TypeError) as error:
            refused[model_type] = str(error)
    assert refused.keys() == CANNOT_RUN_BY_DEFAULT.keys()
    for model_type, cause in CANNOT_RUN_BY_DEFAULT.items():
        assert cause in refused[model_type], model_type
    expected = {"rotary", "multi-axis rotary", "none", "temperature", "learned", "sinusoidal", "learned grid"}
    biases = {"alibi", "t5", "grid bias", "continuous grid bias", "shaw", "transformer-xl", "profile bias"}
    assert schemes == expected | biases


@pytest.mark.slow
@pytest.mark.parametrize("model_type", SAMPLE)
def test_running_the_model_gives_its_entry(model_type):
    assert derive(model_type) == TABLE["families"][model_type]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["longformer", "layoutlm"])
def test_running_the_model_gives_its_refusal(model_type):
    with pytest.raises(tiny.Refusal) as refusal:
        derive(model_type)
    assert model_type in TABLE["refused"][str(refusal.value)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "method"),
    [
        ("bamba", "yarn"),  # its config holds an infinity
        ("granite_swa", "ntk"),  # it repeats the base for each layer
        ("laguna", "yarn"),  # it has settings for a type of layer that it lacks
        ("ergo", "extrapolate"),  # its full layers have no settings
        ("clap_text_model", "append"),  # it stores a type for each row of its table
    ],
)
def test_what_transformers_saves_can_be_extended(model_type, method, tmp_path):
    Subject.of({"model_type": model_type}).changed(max_position_embeddings=32).model.save_pretrained(
        tmp_path / "source"
    )
    proof = extend(tmp_path / "source", tmp_path / "out", length=64, method=method).proof
    assert "run on 64 tokens; its weights loaded, with the intended" in proof


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "granite_swa", "layer_rope_theta": [1e4, 5e5]}, "gives some layers another base"),
        (
            {"model_type": "molmo2_text", "rope_scaling_layers": [1], "rope_scaling": {"type": "linear", "factor": 2}},
            "scales only some layers",
        ),
    ],
)
def test_layers_that_turn_otherwise_than_the_rest_are_refused(config, message):
    with pytest.raises(ValueError, match=message):
        describe(config)


def test_describing_a_table_does_not_load_the_compiler():
    types = "bert", "vit", "t5", "swin"
    lines = [f"describe(dict(model_type={model_type!r}))" for model_type in types]
    program = [
        "import sys",
        f"from {describe.__module__} import describe",
        *lines,
        "print('torch._dynamo' in sys.modules)",
    ]
    assert subprocess.check_output([sys.executable, "-c", "\n".join(program)], text=True) == "False\n"


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["deepseek_v3", "llama4_text", "phimoe", "qwen2_vl_text", "smollm3"])
def test_patching_a_rule_in_gives_what_writing_it_does(model_type, tmp_path):
    subject = Subject.of({"model_type": model_type}).changed(max_position_embeddings=8, initializer_range=0.2)
    model, inputs = subject.model, subject.inputs
    model.save_pretrained(tmp_path / "source")
    extend(tmp_path / "source", tmp_path / "out", length=32, method="linear")
    longer = type(model).from_pretrained(tmp_path / "out", attn_implementation="eager")
    with torch.no_grad():
        before, expected = model(**inputs)[0], longer(**inputs)[0]
        assert (before - expected).abs().max() > 0.01
        assert_close(patch(model)(**inputs)[0], before, atol=1e-3, rtol=0)
        rule = inspect(tmp_path / "out").parts[0].encoding.scaling
        assert_close(patch(model, scaling=rule)(**inputs)[0], expected, atol=1e-3, rtol=0)

"""The verdicts and the spellings behind them. tests/engines checks both against the engines themselves."""

import json

import pytest
import transformers
from torch.testing import assert_close

import posenc
from posenc.pretrained import extend, inspect, load
from posenc.pretrained.extension import engines
from tests.pretrained import tiny

LIMIT, ORIGINAL = "max_position_embeddings", "original_max_position_embeddings"
RULES = {
    "yarn": {"factor": 4.0, ORIGINAL: 2048},
    "llama3": {"factor": 4.0, ORIGINAL: 2048, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "longrope": {"short_factor": [1.0, 1.0], "long_factor": [1.0, 4.0]},
    "proportional": {},
}


def config(method, **options):
    """Of a model that was trained at 2,048 tokens and now takes 8,192."""
    if method == "ntk":
        return {LIMIT: 8192, "rope_theta": 40000.0}
    rule = {"rope_type": method} | RULES[method] | options
    return {LIMIT: 2048 if method == "dynamic" else 8192, "rope_theta": 10000.0, "rope_scaling": rule}


def judge(engine, model_type, config, length=8192):
    (found,) = (verdict for verdict in engines.verdicts(model_type, config, length) if verdict.engine == engine)
    return found.honoured, found.reason


@pytest.mark.parametrize("engine", [name for name, row in engines.ENGINES.items() if row.types])
def test_the_table_lists_real_types_once_each(engine):
    types = " ".join(engines.ENGINES[engine].types.values()).split()
    assert len(types) == len(set(types))
    assert [name for name in types if name not in transformers.CONFIG_MAPPING] == []
    assert set(" ".join(engines.ENGINES[engine].types).split()) <= {*RULES, "ntk", "plain", "?"}


@pytest.mark.parametrize(
    ("engine", "model_type", "method", "honoured", "reason"),
    [
        ("llama.cpp", "llama", "yarn", True, ""),
        ("llama.cpp", "llama", "dynamic", False, "does not apply dynamic to llama"),
        ("llama.cpp", "qwen3", "llama3", False, "does not apply llama3 to qwen3"),
        ("llama.cpp", "gemma2", "ntk", False, "ignores the base of gemma2"),
        ("llama.cpp", "phi", "ntk", False, "ignores the base of phi unless it is run with --rope-freq-base 40000"),
        ("llama.cpp", "phi3", "longrope", True, "gives short inputs the long factors too"),
        ("mlx-lm", "qwen3_moe", "yarn", False, "does not apply yarn to qwen3_moe"),
        ("mlx-lm", "qwen3_moe", "ntk", True, ""),
        ("sglang", "mixtral", "yarn", False, "does not apply yarn to mixtral"),
        ("sglang", "gemma3_text", "linear", True, ""),
        ("vllm", "gemma3_text", "linear", True, ""),
        ("vllm", "llama", "dynamic", True, "runs it without torch.compile"),
        ("vllm", "qwen3", "dynamic", False, "does not apply dynamic to qwen3"),
        ("vllm", "gpt_oss", "ntk", False, "runs gpt_oss only with yarn"),
        ("vllm", "phi3", "longrope", True, "needs --max-model-len 8192, and gives short inputs the long factors too"),
        ("transformers-4", "olmo2", "yarn", False, "does not apply yarn to olmo2"),
        ("transformers", "my_own", "yarn", True, ""),
        ("vllm", "my_own", "ntk", None, "my_own was not checked there"),
        ("vllm", "qwen3_5_text", "linear", None, "linear was not checked there for qwen3_5_text"),
        ("vllm", "llama", "proportional", None, "proportional was not checked there for llama"),
    ],
)
def test_verdict(engine, model_type, method, honoured, reason):
    assert judge(engine, model_type, config(method)) == (honoured, reason)


def test_llama_cpp_takes_as_flags_what_its_converter_drops():
    _, reason = judge("llama.cpp", "gpt_neox", config("yarn") | {"rope_theta": None, "rotary_emb_base": 500})
    assert reason.endswith("with --rope-freq-base 500 --rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 2048")


@pytest.mark.parametrize(
    ("model_type", "options", "refused_by"),
    [
        ("llama", {"beta_fast": 32.0, "truncate": True}, []),
        ("llama", {"beta_fast": 16.0}, ["llama.cpp"]),
        ("llama", {"truncate": False}, ["llama.cpp", "mlx-lm"]),
        ("llama", {"attention_factor": 1.0}, ["sglang", "llama.cpp", "mlx-lm"]),
        ("llama", {"mscale": 1.0, "mscale_all_dim": 1.0}, ["llama.cpp"]),
        ("deepseek_v3", {"mscale": 1.0, "mscale_all_dim": 1.0}, []),
        ("deepseek_v3", {}, ["llama.cpp"]),
    ],
)
def test_options_of_yarn(model_type, options, refused_by):
    found = engines.verdicts(model_type, config("yarn", **options), 8192)
    assert [verdict.engine for verdict in found if not verdict.honoured] == refused_by


def test_the_rule_of_the_full_attention_layers_counts():
    layers = {"sliding_attention": {"rope_type": "default"}, "full_attention": config("yarn")["rope_scaling"]}
    assert judge("transformers-4", "modernbert", {LIMIT: 8192, "rope_parameters": layers})[0] is False


def test_vllm_reads_past_its_table_where_only_the_limit_of_a_yarn_model_moves():
    longer = config("yarn") | {LIMIT: 9000}
    assert judge("vllm", "qwen3", longer, 9000) == (False, "reads past its table of 8,192 positions")
    assert judge("vllm", "llama", longer, 9000) == judge("sglang", "qwen3", longer, 9000) == (True, "")
    with pytest.raises(ValueError, match="use method='yarn'"):
        engines.prepare("vllm", "qwen3", "extrapolate", longer, 9000)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_linear_is_counted_once_where_it_is_written_for_the_engine(engine):
    linear = config("linear")
    assert "counts the factor twice and takes 32,768 tokens" in judge(engine, "llama", linear)[1]
    engines.prepare(engine, "llama", "linear", linear, 8192)
    assert linear == config("linear") | {LIMIT: 2048, "posenc_unscaled_limit": True}
    assert judge(engine, "llama", linear) == (True, "")
    assert "stops at 2,048 tokens" in judge("llama.cpp", "llama", linear)[1]


def test_dynamic_keeps_the_length_where_it_starts():
    dynamic = config("dynamic")
    assert engines.prepare("vllm", "llama", "dynamic", dynamic, 8192) == []
    assert dynamic == config("dynamic")


@pytest.mark.parametrize(
    ("model_type", "before", "after"),
    [
        ("cohere", {LIMIT: 8192, "model_max_length": 2048}, {LIMIT: 8192, "model_max_length": 8192}),
        ("gpt2", {"n_positions": 8192, "seq_length": 1024}, {"n_positions": 8192, "seq_length": 8192}),
        ("roberta", {LIMIT: 8194, "max_seq_len": 512}, {LIMIT: 8194, "max_seq_len": 8192}),
        ("bloom", {}, {"seq_length": 8192}),
    ],
)
def test_other_limits_that_vllm_reads_are_raised(model_type, before, after):
    assert judge("vllm", model_type, before)[0] is False
    engines.prepare("vllm", model_type, "extrapolate", before, 8192)
    assert before == after


def test_yarn_is_not_advised_where_its_options_are_the_fault():
    with pytest.raises(ValueError, match="ignores YaRN's truncate=False, as it does in the source; use method='ntk'"):
        engines.prepare("mlx-lm", "gpt_oss", "extrapolate", config("yarn", truncate=False), 8192)


def test_a_model_written_for_vllm_is_the_same_in_transformers(source, out, tmp_path):
    tiny.save(source, "llama")
    plain = extend(source, tmp_path / "plain", length=40, method="linear", check=False)
    done = extend(source, out, length=40, method="linear", engine="vllm")
    assert [verdict.engine for verdict in plain.engines if not verdict.honoured] == ["vllm", "sglang"]
    assert [verdict.engine for verdict in done.engines if not verdict.honoured] == ["llama.cpp"]
    assert (tiny.read(out)[LIMIT], tiny.read(out, "tokenizer_config.json")["model_max_length"]) == (16, 40)
    assert done.notes[1:2] == ["max_position_embeddings is written as 16, since vllm multiplies it by the factor"]
    assert_close(tiny.reload(out)(tiny.ids(40))[0], tiny.reload(plain.output)(tiny.ids(40))[0], atol=0, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "engine", "message"),
    [
        ("gpt_neox", "mlx-lm", "would not honour yarn: it does not apply yarn to gpt_neox; use --method ntk"),
        ("gpt_neox", "LLaMA.cpp", "--yarn-orig-ctx 16; no other method works there, so leave --for out"),
        ("opt", "mlx-lm", "it is not known whether mlx-lm would honour this"),
        ("llama", "ollama", "unknown engine 'ollama'; choose from transformers, transformers-4, vllm"),
    ],
)
def test_a_refusal_writes_nothing(model_type, engine, message, cli, source, out, tmp_path):
    tiny.save(source, model_type)
    method = "append" if model_type == "opt" else "yarn"
    status, _, error = cli("extend", source, "--length", 40, "-o", out, "--for", engine, "--method", method)
    assert status == 1
    assert message in error
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("model_type", [name for name in tiny.ROTARY if name != "gptj"])
def test_the_method_that_a_refusal_names_is_accepted(model_type, source, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 2.0, ORIGINAL: 8, "truncate": False}
    tiny.save(source, model_type, **({"rope_parameters": yarn} if model_type == "gpt_oss" else {}))
    options = {"length": 40, "trained_length": tiny.LENGTH, "replace_scaling": True, "check": False}
    for engine in engines.ENGINES:
        try:
            done = extend(source, tmp_path / engine, method="dynamic", engine=engine, **options)
        except ValueError as error:
            if "leave engine= out" in str(error):
                continue
            done = extend(source, tmp_path / engine, method=str(error).split("'")[-2], engine=engine, **options)
        assert engine in [verdict.engine for verdict in done.engines if verdict.honoured]


def test_the_command_reports_each_engine(cli, source, out, tmp_path):
    tiny.save(source, "gpt_neox")
    extend_by_yarn = "extend", source, "--length", 40, "--method", "yarn"
    lines = [" ".join(line.split()) for line in cli(*extend_by_yarn, "-o", out)[1].splitlines()]
    assert "vllm 0.35.0 yes" in lines
    assert "sglang 1.0.1 not known gpt_neox was not checked there" in lines
    assert "mlx-lm 0.32.2 no does not apply yarn to gpt_neox" in lines
    done = json.loads(cli(*extend_by_yarn, "-o", tmp_path / "again", "--json", "--no-check")[1])
    assert [verdict["honoured"] for verdict in done["engines"]] == [True, True, True, None, False, False]


@pytest.mark.parametrize("method", ["yarn", "ntk", "extrapolate"])
@pytest.mark.parametrize("model_type", ["llama", "gpt_neox", "phi3", "gemma3_text"])
def test_a_reader_that_lacks_rope_parameters_gets_the_same(model_type, method, source, out):
    bases = {"gpt_neox": {"rotary_emb_base": 300}, "gemma3_text": {"rope_theta": 300, "rope_local_base_freq": 70}}
    tiny.save(source, model_type, **bases.get(model_type, {"rope_theta": 300}))
    extend(source, out, length=40, method=method, check=False)
    layers = ["full_attention", "sliding_attention"] if model_type == "gemma3_text" else [None]
    meant = [repr(load(out, layer_type=layer)) for layer in layers]
    old = tiny.read(out)
    del old["rope_parameters"]
    (out / "config.json").write_text(json.dumps(old))
    assert [repr(load(out, layer_type=layer)) for layer in layers] == meant


@pytest.mark.parametrize(
    ("model_type", "keys"), [("phi3", {"type", "short_factor", "long_factor"}), ("olmo2", {"type", "factor"})]
)
def test_the_keys_that_transformers_4_counts(model_type, keys, source, out):
    tiny.save(source, model_type)
    extend(source, out, length=40, method="linear", check=False)
    assert tiny.read(out)["rope_scaling"].keys() == keys


def test_a_new_factor_for_gpt_oss_keeps_the_shape_of_its_yarn(source, out):
    rule = {"rope_type": "yarn", "factor": 2.0, ORIGINAL: 8, "truncate": False, "beta_fast": 4.0}
    tiny.save(source, "gpt_oss", rope_parameters=rule)
    extend(source, out, length=40, method="yarn", replace_scaling=True, check=False)
    assert tiny.read(out)["rope_scaling"] == rule | {"factor": 5.0, "beta_slow": 1.0}


def test_a_null_rope_scaling_stays(source, out):
    tiny.save(source, "llama")
    tiny.edit(source, rope_scaling=None)
    extend(source, out, length=40, method="ntk")
    assert tiny.read(out)["rope_scaling"] is None


def test_a_limit_written_for_vllm_is_read_back_as_it_was_meant(tmp_path):
    tiny.save(tmp_path / "source", "llama")
    extend(tmp_path / "source", tmp_path / "linear", length=64, method="linear", engine="vllm", check=False)
    found = inspect(tmp_path / "linear")
    assert (found.parts[0].length, found.parts[0].trained_length, found.warnings) == (64, 16, [])
    extend(tmp_path / "linear", tmp_path / "yarn", length=128, method="yarn", replace_scaling=True, check=False)
    assert inspect(tmp_path / "yarn").parts[0].encoding.scaling == posenc.scaling.YaRN(8, 16)

"""What other programs make of a config that `extend` wrote. Many drop a rule that they lack, and say nothing.

Everything here takes the type and the config of the text model, as plain values. `make test-engines` checks the table
against the engines that run on a CPU.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from posenc import checks
from posenc.pretrained.source.keys import UNSCALED_LIMIT

_ORIGINAL = "original_max_position_embeddings"
_LIMIT = "max_position_embeddings"
_USUAL_BASE = 10000
_METHODS = ("yarn", "ntk", "linear", "llama3", "dynamic")
_EVERY_RULE = " ".join(_METHODS)


@dataclass(frozen=True)
class Verdict:
    """Whether an engine that runs the source will also run the result as it was meant.

    Attributes:
        version: the release that this was established for.
        honoured: None if that is not known.
        reason: what goes wrong, or what to mind; empty if there is nothing to say.
    """

    engine: str
    version: str
    honoured: bool | None
    reason: str


@dataclass(frozen=True)
class EngineFacts:
    """`types` maps the rules that an engine applies to the model types for which it applies them.

    Beside the rope types, `ntk` is any base without a rule, `plain` is base 10000 or no rotation at all, and `?` says
    that nothing is known of the other rules. A refusal advises the first that is left, so `yarn` comes last for
    gpt-oss where its `truncate` is ignored.
    """

    version: str
    types: Mapping[str, str]
    length_keys: tuple[str, ...] = ()  # where it looks for the longest input, if it enforces one
    fixed_yarn: Mapping[str, Any] = field(default_factory=dict)  # it uses these values whatever the config says

    def rules(self, model_type: str) -> list[str]:
        """Empty for a type that is not listed."""
        rules = next((rules.split() for rules, types in self.types.items() if model_type in types.split()), [])
        return [*rules, "plain"] if "ntk" in rules else rules


#: vLLM runs these with transformers' own position code, and the rest from a table that it computes once.
_VLLM_WITHOUT_TABLE = """arcee cwm ernie4_5 flex_olmo gemma glm gpt_neox hunyuan_v1_dense hunyuan_v1_moe jais2 llama
    olmo olmo2 olmo3 olmoe phi qwen2 qwen2_moe seed_oss smollm3 stablelm starcoder2 vaultgemma youtu"""

ENGINES = {
    "transformers": EngineFacts("5.27.1", {}),  # `extend` writes for it, and checks the result in it
    "transformers-4": EngineFacts(
        "4.57.6",
        {
            _EVERY_RULE: """arcee bitnet cohere cohere2 deepseek_v3 dots1 ernie4_5 ernie4_5_moe exaone4 falcon gemma
                gemma2 gemma3_text glm glm4 glm4_moe gpt_neox gpt_oss granite granitemoe granitemoeshared helium lfm2
                llama ministral mistral mixtral olmoe persimmon phi qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next seed_oss
                smollm3 stablelm starcoder2 vaultgemma""",
            "ntk linear dynamic": "olmo olmo2",
            "ntk longrope": "phi3",
            "ntk": "modernbert nemotron",
            "plain": """bart bert bloom deit dinov2 dinov2_with_registers distilbert gpt2 gptj marian mpt opt roberta
                t5 vit whisper xlm-roberta""",
        },
    ),
    "vllm": EngineFacts(
        "0.35.0",
        {
            _EVERY_RULE: _VLLM_WITHOUT_TABLE,
            "yarn ntk linear llama3": """afmoe apertus cohere cohere2 cohere2_moe ernie4_5_moe exaone4 exaone_moe falcon
                falcon_h1 gemma2 gemma3_text gemma3n_text glm4 glm4_moe granite granitemoe granitemoeshared lfm2
                lfm2_moe llama4_text minimax_m2 mistral mixtral modernbert nemotron qwen3 qwen3_moe qwen3_next""",
            "yarn ntk": "deepseek_v2 deepseek_v3",
            "yarn ntk ?": "qwen3_5_moe_text qwen3_5_text",
            "yarn": "gpt_oss",
            "ntk longrope": "phi3",
            "plain": "bert bloom gpt2 gpt_bigcode gptj opt roberta xlm-roberta",
        },
        length_keys=("model_max_length", _LIMIT, "n_positions", "max_seq_len", "seq_length", "max_sequence_length"),
    ),
    "sglang": EngineFacts(
        "1.0.1",
        {
            "yarn ntk linear llama3": """apertus arcee cohere cohere2 cohere2_moe gemma3n_text glm4 glm4_moe gpt_oss
                granite lfm2 lfm2_moe llama llama4_text minimax_m2 mistral olmo2 olmoe qwen2 qwen2_moe qwen3
                qwen3_moe""",
            "yarn ntk linear llama3 ?": "gemma3_text",
            "yarn ntk": "deepseek_v2 deepseek_v3",
            "yarn ntk ?": "qwen3_5_moe_text qwen3_5_text",
            "ntk longrope": "phi3",
            "ntk": "gemma gemma2 granitemoe granitemoeshared mixtral olmo persimmon phi stablelm starcoder2",
            "plain": "bert gpt2 gpt_bigcode gptj opt xlm-roberta",
        },
        length_keys=("max_sequence_length", "seq_length", "max_seq_len", "model_max_length", _LIMIT, "n_positions"),
        fixed_yarn={"attention_factor": None},
    ),
    "llama.cpp": EngineFacts(
        "f5e6915c2",
        {
            "yarn ntk linear llama3": "apertus arcee exaone4 llama llama4_text mistral mixtral",
            "yarn ntk linear": """dots1 ernie4_5 ernie4_5_moe gemma3_text glm4 glm4_moe granite granitemoe
                granitemoeshared lfm2 lfm2_moe minimax_m2 olmo olmo2 olmoe qwen2 qwen2_moe qwen3 qwen3_5_moe_text
                qwen3_5_text qwen3_moe qwen3_next seed_oss smollm3 starcoder2""",
            "yarn ntk": "deepseek_v2 deepseek_v3",
            "ntk linear yarn": "gpt_oss",
            "ntk linear": "nemotron",
            "ntk longrope": "phi3",
            "ntk": "cohere cohere2 modernbert",
            "plain": "bert bloom gemma gemma2 gpt2 gpt_bigcode gpt_neox phi roberta stablelm xlm-roberta",
        },
        length_keys=(_LIMIT, "n_ctx", "n_positions", "seq_length"),
        fixed_yarn={"truncate": True, "beta_fast": 32, "beta_slow": 1, "attention_factor": None},
    ),
    "mlx-lm": EngineFacts(
        "0.32.2",
        {
            _EVERY_RULE: """afmoe apertus deepseek_v3 dots1 exaone4 gemma3_text granite granitemoe llama mistral olmo2
                olmoe qwen2 qwen3 qwen3_5_moe_text qwen3_5_text qwen3_next seed_oss smollm3""",
            "ntk linear llama3 yarn": "gpt_oss",
            "yarn": "deepseek_v2",
            "ntk longrope": "phi3",
            "ntk": """cohere cohere2 ernie4_5 ernie4_5_moe gemma gemma2 glm4 glm4_moe gpt_neox helium lfm2 lfm2_moe
                minimax_m2 mixtral nemotron phi qwen2_moe qwen3_moe stablelm starcoder2""",
            "plain": "gpt2 gpt_bigcode gptj",
        },
        fixed_yarn={"truncate": True, "attention_factor": None},
    ),
}


def verdicts(model_type: str, config: Mapping[str, Any], length: int, *, is_native: bool = True) -> list[Verdict]:
    """One for each engine, on a config that is meant to take `length` tokens."""
    found = {name: _judge(name, model_type, config, length) for name in ENGINES}
    if not is_native:
        found["transformers"] = None, f"{model_type} is not one of its own types"
    return [Verdict(name, row.version, *found[name]) for name, row in ENGINES.items()]


def prepare(engine: str, model_type: str, method: str, config: dict[str, Any], length: int) -> list[str]:
    """Change `config` as the engine needs and return notes on that, or raise if it still would not be honoured."""
    row = ENGINES[checks.choice("engine", engine, ENGINES)]
    rule, notes = _rule(config), []
    if row.length_keys and rule["rope_type"] != "dynamic":  # which starts to scale at the limit, so that must stay
        factor = _length_factor(engine, model_type, config)
        limit = math.ceil(round(length / factor, 6))
        for key in [key for key in row.length_keys if config.get(key)] or ["seq_length"]:
            if factor != 1 or (config.get(key) or 0) < limit:
                config[key] = limit
        if factor != 1:
            config[UNSCALED_LIMIT] = True
            notes.append(f"{_LIMIT} is written as {limit:,}, since {engine} multiplies it by the factor")
    honoured, reason = _judge(engine, model_type, config, length)
    if honoured is None:
        raise ValueError(f"it is not known whether {engine} would honour this: {reason}; leave engine= out")
    if not honoured:
        # A new YaRN keeps the options of the old one.
        fails = {method, "yarn"} if _yarn_fault(engine, model_type, rule) else {method}
        others = [name for name in row.rules(model_type) if name in _METHODS and name not in fails]
        remedy = f"use method={others[0]!r}" if others else "no other method works there, so leave engine= out"
        if others and method == "extrapolate" and rule["rope_type"] not in ("plain", "ntk"):
            remedy += " with replace_scaling=True"
        raise ValueError(f"{engine} {row.version} would not honour {method}: it {reason}; {remedy}")
    return notes


def verdicts_on_recorded() -> list[Verdict]:
    """For a method that only posenc applies."""
    ours = True, "needs posenc installed, and trust_remote_code=True or posenc.pretrained.register_models()"
    return [
        Verdict(name, row.version, *(ours if name == "transformers" else (False, "cannot load it")))
        for name, row in ENGINES.items()
    ]


def refuse_recorded(engine: str, model_type: str, method: str) -> NoReturn:
    rules = ENGINES[checks.choice("engine", engine, ENGINES)].rules(model_type)
    others = [name for name in rules if name in _METHODS]
    remedy = f"use method={others[0]!r}" if others else "leave engine= out"
    raise ValueError(f"{engine} would not honour {method}, which only posenc applies; {remedy}")


def _judge(engine: str, model_type: str, config: Mapping[str, Any], length: int) -> tuple[bool | None, str]:
    if engine == "transformers":
        return True, ""
    rules, rule = ENGINES[engine].rules(model_type), _rule(config)
    kind = rule["rope_type"]
    if not rules:
        return None, f"{model_type} was not checked there"
    if kind not in rules:
        if "?" in rules or kind not in (*_METHODS, "plain"):
            return None, f"{kind} was not checked there for {model_type}"
        return False, _dropped(engine, model_type, rule)
    if kind == "longrope" and (rule.get("factor") or rule.get("attention_factor")):
        return None, "longrope with an attention factor of its own was not checked there"
    if fault := _yarn_fault(engine, model_type, rule) or _length_fault(engine, model_type, config, length):
        return False, fault
    if engine == "vllm" and kind == "yarn" and model_type not in _VLLM_WITHOUT_TABLE.split():
        rows = round(rule.get(_ORIGINAL, length) * (rule.get("factor") or 1))
        if rows < length and "mrope_section" in rule:
            return None, "its table for several axes was not checked past YaRN's own length"
        if rows < length:
            return False, f"reads past its table of {rows:,} positions"
    cautions = {
        f"needs --max-model-len {length}": kind == "longrope" and engine == "vllm",
        "gives short inputs the long factors too": engine in ("vllm", "llama.cpp", "mlx-lm")
        and rule.get("short_factor") != rule.get("long_factor"),
        "runs it without torch.compile": kind == "dynamic" and engine == "vllm",
    }
    return True, ", and ".join(caution for caution, applies in cautions.items() if applies)


def _rule(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of the layers that see the whole input, with a `rope_type` as `EngineFacts.types` names it."""
    new = config.get("rope_parameters") or {}
    rule = {**(new.get("full_attention", new) or {}), **(config.get("rope_scaling") or {})}
    bases = (config.get(key) for key in ("rope_theta", "rotary_emb_base", "global_rope_theta"))
    base = rule.get("rope_theta") or next(filter(None, bases), _USUAL_BASE)
    kind = rule.get("rope_type", rule.get("type", "default"))
    if kind == "default":
        kind = "plain" if base == _USUAL_BASE else "ntk"
    return rule | {"rope_type": kind, "rope_theta": base}


def _dropped(engine: str, model_type: str, rule: Mapping[str, Any]) -> str:
    kind, base = rule["rope_type"], rule["rope_theta"]
    if "plain" not in ENGINES[engine].rules(model_type):
        return f"runs {model_type} only with yarn"
    reason = f"ignores the base of {model_type}" if kind == "ntk" else f"does not apply {kind} to {model_type}"
    # Flags do not reach the sliding-window layers of Gemma 2.
    takes_flags = engine == "llama.cpp" and model_type in ("gemma", "gpt_neox", "phi", "stablelm")
    if not takes_flags or kind not in ("yarn", "linear", "ntk"):
        return reason
    flags = [f"--rope-freq-base {base:.9g}"] * (base != _USUAL_BASE)
    if kind != "ntk":
        flags.append(f"--rope-scaling {kind} --rope-scale {rule['factor']:.9g}")
    if kind == "yarn":
        flags.append(f"--yarn-orig-ctx {rule[_ORIGINAL]}")
    return f"{reason} unless it is run with {' '.join(flags)}"


def _yarn_fault(engine: str, model_type: str, rule: Mapping[str, Any]) -> str | None:
    if rule["rope_type"] != "yarn":
        return None
    for key, value in ENGINES[engine].fixed_yarn.items():
        if rule.get(key) not in (None, value):
            return f"ignores YaRN's {key}={rule[key]!r}, as it does in the source"
    if engine == "llama.cpp":  # it reads one of the two, and only for DeepSeek, where it needs it
        mscale, all_dim = rule.get("mscale"), rule.get("mscale_all_dim")
        if mscale != all_dim or bool(all_dim) != model_type.startswith("deepseek"):
            return "derives another attention factor from YaRN's mscale and mscale_all_dim"
    return None


def _length_factor(engine: str, model_type: str, config: Mapping[str, Any]) -> float:
    """vLLM and SGLang take the limit in the config to be the one before these rules."""
    rule = _rule(config)
    multiplies = engine in ("vllm", "sglang") and not model_type.startswith("gemma3")
    return float(rule["factor"]) if multiplies and rule["rope_type"] in ("linear", "dynamic") else 1.0


def _length_fault(engine: str, model_type: str, config: Mapping[str, Any], length: int) -> str | None:
    keys = ENGINES[engine].length_keys
    if not keys:
        return None
    found = [key for key in keys if config.get(key)]
    if not found:
        return f"finds no length in the config, unless that is written for {engine}"
    key = min(found, key=config.__getitem__) if engine == "vllm" and found[0] != "model_max_length" else found[0]
    factor = _length_factor(engine, model_type, config)
    takes = round(config[key] * factor)
    if takes < length:
        return f"stops at {takes:,} tokens, by {key}, unless the config is written for {engine}"
    if factor != 1 and takes >= length + factor:
        return f"counts the factor twice and takes {takes:,} tokens, unless the config is written for {engine}"
    return None

"""Rotary settings in a config, in every spelling: reading them as transformers does, and writing them back."""

import re
from dataclasses import dataclass
from typing import Any

from posenc import Rotary, checks, scaling
from posenc.pretrained.families import Config, Rope

ORIGINAL = "original_max_position_embeddings"
FRACTION = "partial_rotary_factor"
LAYER_TYPES = ("full_attention", "sliding_attention")
_COMMON = {"rope_type", "type", "rope_theta", FRACTION}
_YARN_OPTIONS = ("beta_fast", "beta_slow", "attention_factor", "mscale", "mscale_all_dim")
#: For each rule, the keys that it needs and those that it may have.
_RULES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "dynamic": (("factor",), ()),
    "yarn": (("factor",), (ORIGINAL, "truncate", *_YARN_OPTIONS)),
    "longrope": (("short_factor", "long_factor"), (ORIGINAL, "factor", "attention_factor")),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), (ORIGINAL,)),
    "proportional": ((), ("factor",)),
}
_KNOWN = _COMMON.union(*(needed + optional for needed, optional in _RULES.values()))
#: In transformers 4, yarn and dynamic fail for these unless the config spells out head_dim.
_NEED_HEAD_DIM = ("mistral", "ministral", "minimax", "hunyuan_v1_dense", "hunyuan_v1_moe")
#: In transformers 4 these, like Phi-3, count the keys of rope_scaling and want `type` in place of `rope_type`.
_COUNT_KEYS = ("olmo", "olmo2")


@dataclass(frozen=True)
class Reading:
    rotary: Rotary
    length: int  # the longest input that the config provides for
    trained_length: int  # what it was before any scaling
    settings: dict[str, Any]  # the same rotation, as one complete entry of `rope_parameters`
    warnings: list[str]


def top_level_keys(row: Rope) -> set[str]:
    """The keys that `read` accounts for."""
    if row.rotary_dim is not None:
        return {row.rotary_dim.name}
    return {"rope_parameters", "rope_scaling", row.base_key, row.fraction_key}


def is_position_key(key: str) -> bool:
    return re.search(r"(^|_)(rope|rotary|alibi)(_|$)", key) is not None


def read(config: Config, row: Rope) -> Reading:
    limit, head_dim = row.length.read(config), _head_dim(config, row)
    if row.rotary_dim is not None:
        rotary = Rotary(head_dim, base=row.base, layout=row.layout, rotary_dim=row.rotary_dim.read(config))
        return Reading(rotary, limit, limit, {}, [])

    warnings: list[str] = []
    settings = _settings(config, row, warnings)
    kind = settings["rope_type"]
    fraction = checks.number(FRACTION, settings.get(FRACTION, 1.0), above=0)
    if fraction != 1 and row.fraction is None and kind != "proportional":
        if kind != "default":
            raise ValueError(f"this model type turns whole heads and cannot run with {FRACTION}={fraction}; remove it")
        warnings.append(f"transformers ignores {FRACTION}={settings.pop(FRACTION)}: this model type turns whole heads")
        fraction = 1.0
    rule = rule_of(settings, limit, fraction)
    rotary = Rotary(
        head_dim,
        base=checks.number(row.base_key, settings["rope_theta"], above=0),
        layout=row.layout,
        rotary_dim=head_dim if kind == "proportional" else int(head_dim * fraction),
        scaling=rule,
    )
    trained = (
        round(limit / rule.factor) if isinstance(rule, scaling.Linear) else getattr(rule, "original_length", limit)
    )
    if isinstance(rule, (scaling.YaRN, scaling.DynamicNTK)):  # these reach past max_position_embeddings by design
        limit = max(limit, round(trained * rule.factor))
    return Reading(rotary, limit, max(trained, 1), settings, warnings)


def write(config: dict[str, Any], rows: list[Rope], entries: list[dict[str, Any]]) -> None:
    """Store a complete entry for each row.

    transformers 4 and mlx-lm read only the top-level keys and `rope_scaling`, so those are always written.
    `rope_parameters` says the same beside them, where the config had it or where they cannot say everything.
    """
    first, model_type = rows[0], config.get("model_type")
    rules = [{key: v for key, v in entry.items() if key not in ("rope_theta", FRACTION)} for entry in entries]
    # There is one rope_scaling, and every row that takes it gets it.
    shared = all(rule == rules[0] for row, rule in zip(rows, rules, strict=True) if row.takes_rope_scaling)
    keeps_parameters = config.get("rope_parameters") or not shared
    for key in ("rope_parameters", FRACTION):
        config.pop(key, None)
    if "rope_scaling" in config:
        config["rope_scaling"] = None  # mlx-lm needs the key for some models, even without a rule
    if first.needs_head_dim or model_type in _NEED_HEAD_DIM:
        config["head_dim"] = _head_dim(config, first)
    if ORIGINAL in entries[0] and (ORIGINAL in config or first.original_length):
        config[ORIGINAL] = entries[0][ORIGINAL]  # it would overrule the entry
    for row, entry in zip(rows, entries, strict=True):
        config[row.base_key] = entry["rope_theta"]
        if FRACTION in entry:
            config[row.fraction_key] = entry[FRACTION]
    if keeps_parameters:
        by_layer = {row.layer_type: entry for row, entry in zip(rows, entries, strict=True)}
        config["rope_parameters"] = by_layer.get(None, by_layer)
    if shared and (rules[0]["rope_type"] != "default" or first.default_rule):
        config["rope_scaling"] = _as_rope_scaling(rules[0], first, model_type)


def _as_rope_scaling(rule: dict[str, Any], row: Rope, model_type: str | None) -> dict[str, Any]:
    if row.default_rule and rule["rope_type"] == "yarn":
        return {"beta_fast": 32.0, "beta_slow": 1.0} | rule  # vLLM's gpt-oss has no defaults for these
    if row.longrope_only or model_type in _COUNT_KEYS:
        rest = {key: v for key, v in rule.items() if key != "rope_type" and not (key == ORIGINAL and row.longrope_only)}
        return {"type": rule["rope_type"]} | rest
    return rule


def _head_dim(config: Config, row: Rope) -> int:
    if (given := config.get("head_dim", row.head_dim)) is not None:
        return checks.width("head_dim", given)
    return row.width.read(config) // row.heads.read(config)


def _mapping(name: str, value: Any) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise TypeError(f"{name} must be a JSON object or null, but got {checks.describe(value)}")
    return dict(value or {})


def _given(config: Config, row: Rope, warnings: list[str]) -> dict[str, Any]:
    """What `rope_parameters` and `rope_scaling` together say for this row."""
    new, old = (_mapping(key, config.get(key)) for key in ("rope_parameters", "rope_scaling"))
    if row.layer_type is None:
        outer = {"rope_theta": row.base_key, FRACTION: row.fraction_key, ORIGINAL: ORIGINAL}
        used = {inner: config.get(key) for inner, key in outer.items()} | {"rope_type": old.get("type")} | old
        if old and any(used.get(key) != value for key, value in new.items()):
            warnings.append("transformers ignores all of rope_parameters, base included, since rope_scaling is set")
        return old or (dict(row.default_rule) if config.get("rope_parameters") is None else new)
    if unknown := sorted(new.keys() - LAYER_TYPES):
        raise ValueError(
            f"rope_parameters has the key {unknown[0]!r}; this model type needs {' and '.join(LAYER_TYPES)}"
        )
    entry = _mapping(f"rope_parameters.{row.layer_type}", new.get(row.layer_type)) or {"rope_type": "default"}
    return entry | old if row.takes_rope_scaling else entry


def _settings(config: Config, row: Rope, warnings: list[str]) -> dict[str, Any]:
    given = _given(config, row, warnings)
    kind = given.get("rope_type", given.get("type", "default"))
    if given.get("type", kind) != kind and not (row.longrope_only and given["type"] in ("su", "yarn")):
        warnings.append(f"transformers ignores type={given['type']!r} and uses {kind!r}; spell it rope_type")
    if row.longrope_only:
        kind = checks.choice("rope_type", "longrope" if kind in ("su", "yarn") else kind, ("default", "longrope"))
    needed, optional = _RULES[checks.choice("rope_type", kind, _RULES)]
    if unknown := sorted(given.keys() - _KNOWN):
        takes = ", ".join(("rope_theta", FRACTION, *needed, *optional))
        raise ValueError(f"unknown scaling key {unknown[0]!r}; rope_type {kind!r} takes {takes}")
    if missing := [key for key in needed if key not in given]:
        raise ValueError(f"rope_type {kind!r} needs {' and '.join(missing)}; add that to the config")
    for key in sorted(given.keys() - _COMMON - {*needed, *optional}):
        warnings.append(f"transformers ignores {key}={given.pop(key)!r} under rope_type {kind!r}")
    given.pop("type", None)

    for inner, outer, default in ("rope_theta", row.base_key, row.base), (FRACTION, row.fraction_key, row.fraction):
        value = default if config.get(outer) is None else config[outer]
        if value is not None and given.setdefault(inner, value) != value and config.get(outer) is not None:
            warnings.append(f"transformers ignores the top-level {outer}={value!r} and uses {given[inner]!r}")
    if ORIGINAL in optional:
        top = config.get(ORIGINAL, row.original_length) if row.layer_type is None else None
        if top is not None and given.get(ORIGINAL, top) != top:
            warnings.append(f"transformers ignores {ORIGINAL}={given[ORIGINAL]!r} and uses the top-level {top!r}")
        given[ORIGINAL] = checks.integer(ORIGINAL, top or given.get(ORIGINAL, row.length.read(config)), 1)
    if row.layer_type is not None and not given.pop("truncate", True):
        warnings.append(f"transformers ignores truncate=false for {row.layer_type}")
    if bool(given.get("mscale")) != bool(given.get("mscale_all_dim")):
        warnings.append("transformers ignores mscale and mscale_all_dim unless both are set")
        given = {key: value for key, value in given.items() if not key.startswith("mscale")}
    return given | {"rope_type": kind}


def rule_of(settings: Config, limit: int, fraction: float) -> scaling.Scaling | None:
    factor: Any = settings.get("factor")
    original = settings.get(ORIGINAL, limit)
    implied = limit / original if factor is None else factor
    match settings["rope_type"]:
        case "linear":
            return scaling.Linear(factor)
        case "dynamic":
            return scaling.DynamicNTK(factor, limit)
        case "yarn":
            options = {key: settings[key] for key in _YARN_OPTIONS if settings.get(key)}  # 0 means the default too
            return scaling.YaRN(implied, original, truncate=bool(settings.get("truncate", True)), **options)
        case "longrope":
            short, long, gain = settings["short_factor"], settings["long_factor"], settings.get("attention_factor")
            return scaling.LongRoPE(short, long, original, factor=implied, attention_factor=gain)
        case "llama3":
            low, high = settings["low_freq_factor"], settings["high_freq_factor"]
            return scaling.Llama3(factor, original, low_freq_factor=low, high_freq_factor=high)
        case "proportional":
            return scaling.Proportional(fraction, settings.get("factor", 1.0))
    return None

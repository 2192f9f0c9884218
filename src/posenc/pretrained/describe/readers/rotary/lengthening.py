"""A scaling rule for a longer input, and the spellings that store it."""

from collections.abc import Sequence
from typing import Any

from posenc import Rotary
from posenc.pretrained.describe.readers.base import EXTRAPOLATE, Change, Part, Request, raise_limit
from posenc.pretrained.describe.readers.rotary import settings
from posenc.pretrained.describe.readers.rotary.settings import MSCALES, RotarySettings
from posenc.pretrained.describe.readers.rotary.spec import FRACTION, ORIGINAL, RotarySpec, is_local
from posenc.pretrained.source.keys import UNSCALED_LIMIT, Config

SCALINGS = ("yarn", "linear", "ntk", "dynamic", "llama3")
#: The options of a model's own YaRN that do not depend on its factor, and so hold for a new one.
_YARN_SHAPE = ("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim")
#: In transformers 4, yarn and dynamic fail for these unless the config spells out head_dim.
_NEED_HEAD_DIM = ("mistral", "ministral", "minimax", "hunyuan_v1_dense", "hunyuan_v1_moe")
#: In transformers 4 these, like Phi-3, count the keys of rope_scaling and want `type` in place of `rope_type`.
_COUNT_KEYS = ("olmo", "olmo2")


def methods(reader: RotarySpec, part: Part) -> tuple[str, ...]:
    if reader.rotary_dim is not None or part.scheme == "none" or is_local(part.name):
        return (EXTRAPOLATE,)
    if part.rule == "Proportional":  # it rotates only some pairs, and any other rule would rotate them all
        return (EXTRAPOLATE,)
    unusable = {*(() if reader.longrope_only else reader.unchecked), *(("dynamic",) if reader.sections else ())}
    unusable |= {"ntk"} if "default" in unusable else set()  # which is another base, under no rule
    return (*(method for method in SCALINGS if method not in unusable), EXTRAPOLATE)


def lengthen(parts: Sequence[Part], request: Request, change: Change) -> None:
    config = change.config
    rows: list[Any] = [part.reader for part in parts]
    readings = [None if part.scheme == "none" else settings.read(config, part.reader) for part in parts]  # type: ignore[arg-type]
    raise_limit(rows[0].length, config, request.size)
    config.pop(UNSCALED_LIMIT, None)
    if rows[0].rotary_dim is not None or not any(readings):
        return
    entries: list[dict[str, Any] | None] = []
    for reader, part, old in zip(rows, parts, readings, strict=True):
        if old is not None and request.method != EXTRAPOLATE and not is_local(part.name):
            entries.append(_scaled(reader, part, old, request, change))
            continue
        if (
            old is not None
            and not is_local(part.name)
            and repr(settings.read(config, reader).rotary) != repr(old.rotary)
        ):
            raise ValueError(
                f"this model's {part.rule} rule depends on max_position_embeddings, so raising that alone would "
                "change it; choose another method, with replace_scaling=True"
            )
        entries.append(None if old is None else old.settings)
    write(config, rows, entries)


def write(config: dict[str, Any], rows: list[RotarySpec], entries: list[dict[str, Any] | None]) -> None:
    """Store a complete entry for each reader.

    transformers 4 and mlx-lm read only the top-level keys and `rope_scaling`, so those are written wherever the model
    type takes them. `rope_parameters` says the same beside them, where the config had it or they cannot say everything.
    """
    model_type = config.get("model_type")
    stored = [(reader, entry) for reader, entry in zip(rows, entries, strict=True) if entry is not None]
    rules = [{key: v for key, v in entry.items() if key not in ("rope_theta", FRACTION)} for _, entry in stored]
    first, lead = stored[0]
    # There is one rope_scaling, and every row that takes it gets it.
    fits = all(
        rule == (rules[0] if reader.takes_rope_scaling else {"rope_type": "default"})
        and reader.base_key not in (None, *reader.unchecked)
        and "rope_scaling" not in reader.unchecked
        and (reader.fraction_key not in (None, *reader.unchecked) or entry.get(FRACTION) == reader.fraction)
        for (reader, entry), rule in zip(stored, rules, strict=True)
    )
    outer_values: dict[str, set[Any]] = {}
    for reader, entry in stored:
        for inner, outer in ("rope_theta", reader.base_key), (FRACTION, reader.fraction_key):
            if inner in entry and outer is not None and outer not in reader.unchecked:
                outer_values.setdefault(outer, set()).add(entry[inner])
    agreed = {outer: min(values) for outer, values in outer_values.items() if len(values) == 1}
    fits = fits and len(agreed) == len(outer_values)  # types of layer may share a key, and differ
    keeps_parameters = config.get("rope_parameters") or not fits
    for key in ("rope_parameters", FRACTION, *outer_values.keys() - agreed.keys()):
        config.pop(key, None)
    if "rope_scaling" in config:
        config["rope_scaling"] = None  # mlx-lm needs the key for some models, even without a rule
    if first.layer_bases and config.get(first.layer_bases):
        config[first.layer_bases] = [base and lead["rope_theta"] for base in config[first.layer_bases]]
    if first.scaled_layers:
        config.pop(first.scaled_layers, None)  # without it, every layer is scaled
    if first.needs_head_dim or model_type in _NEED_HEAD_DIM:
        config["head_dim"] = first.head_width(config)
    if ORIGINAL in lead and (ORIGINAL in config or first.original_length):
        config[ORIGINAL] = lead[ORIGINAL]  # it would overrule the entry
    config |= agreed
    if keeps_parameters:
        by_layer = {reader.layer_type: entry for reader, entry in zip(rows, entries, strict=True)}
        config["rope_parameters"] = by_layer.get(None, by_layer)
    if fits and (rules[0] != {"rope_type": "default"} or first.default_rule):
        config["rope_scaling"] = _as_rope_scaling(rules[0], first, model_type)


def _as_rope_scaling(rule: dict[str, Any], reader: RotarySpec, model_type: str | None) -> dict[str, Any]:
    if reader.default_rule and rule["rope_type"] == "yarn":
        return {"beta_fast": 32.0, "beta_slow": 1.0} | rule  # vLLM's gpt-oss has no defaults for these
    if reader.longrope_only or model_type in _COUNT_KEYS:
        rest = {
            key: v for key, v in rule.items() if key != "rope_type" and not (key == ORIGINAL and reader.longrope_only)
        }
        return {"type": rule["rope_type"]} | rest
    return rule


def _scaled(reader: RotarySpec, part: Part, old: RotarySettings, request: Request, change: Change) -> dict[str, Any]:
    method, length = request.method, request.size
    trained = request.trained_length or old.trained_length
    factor, width = length / trained, old.rotary.rotary_dim
    plain = {
        key: old.settings[key] for key in ("rope_theta", FRACTION, *settings.own_keys(reader)) if key in old.settings
    }
    if "alpha" in old.settings:
        plain["rope_theta"] = old.rotary.base
    # Latent attention has its factor on the scores, so that the channels which do not turn get it too.
    shape = {"mscale": 1.0, "mscale_all_dim": 1.0} if reader.scales_scores else dict(reader.yarn_defaults)
    shape |= {key: old.settings[key] for key in _YARN_SHAPE if key in old.settings}
    rules: dict[str, dict[str, Any]] = {
        "yarn": {"factor": factor, ORIGINAL: trained} | shape,
        "linear": {"factor": factor},
        "ntk": {"rope_type": "default", "rope_theta": old.rotary.base * factor ** (width / max(width - 2, 2))},
        "dynamic": {"factor": factor},
        "llama3": {"factor": factor, ORIGINAL: trained, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    }
    entry = {"rope_type": method} | plain | rules[method]
    if reader.longrope_only and method != "ntk":
        entry = plain | _as_longrope(old, entry, trained, length)
        change.notes.append(
            f"this model type takes no rule but longrope, so {method} is written as its factors, "
            "with longrope's own attention factor"
        )
    elif method == "dynamic":
        if length < old.length:
            raise ValueError(f"dynamic would lower the model's limit of {old.length:,} tokens; use another method")
        reader.length.write(change.config, trained)  # transformers starts to scale at this length
    if reader.mscales and (rule := settings.rule_of(entry, trained, 1.0)):
        entry |= dict.fromkeys(MSCALES, float(rule.gain)) | {ORIGINAL: trained}
    if part.rule:
        change.notes.append(f"the model's own {part.rule} rule is replaced by one that scales from {trained:,} tokens")
    return entry


def _as_longrope(old: RotarySettings, entry: Config, trained: int, length: int) -> dict[str, Any]:
    """A rule as one divisor for each pair. Dynamic scaling becomes a single step, at the trained length.

    The rule's attention factor is not kept: transformers 4 refuses that key here, and other engines pass over it.
    """
    rule = settings.rule_of(entry, trained, 1.0)
    plain, scaled = (Rotary(old.rotary.rotary_dim, base=old.rotary.base, scaling=scaling) for scaling in (None, rule))
    return {
        "rope_type": "longrope",
        "short_factor": (plain.frequencies() / scaled.frequencies(trained)).tolist(),
        "long_factor": (plain.frequencies() / scaled.frequencies(length)).tolist(),
        ORIGINAL: trained,
    }

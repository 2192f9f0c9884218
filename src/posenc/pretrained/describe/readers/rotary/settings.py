"""Rotary settings in a config, in every spelling, read as transformers reads them."""

import math
from dataclasses import dataclass
from typing import Any

from posenc import MultiAxisRotary, Rotary, checks, scaling
from posenc.pretrained.describe.readers.rotary.spec import FRACTION, ORIGINAL, SECTIONS, RotarySpec
from posenc.pretrained.source.keys import UNSCALED_LIMIT, Config, mapping

MSCALES = ("short_mscale", "long_mscale")
_COMMON = {"rope_type", "type", "rope_theta", FRACTION}
_YARN_OPTIONS = ("beta_fast", "beta_slow", "attention_factor", "mscale", "mscale_all_dim")
#: For each rule, the keys that it needs and those that it may have.
RULES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "dynamic": (("factor",), ()),
    "yarn": (("factor",), (ORIGINAL, "truncate", *_YARN_OPTIONS)),
    "longrope": (("short_factor", "long_factor"), (ORIGINAL, "factor", "attention_factor")),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), (ORIGINAL,)),
    "proportional": ((), ("factor",)),
}
_KNOWN = _COMMON.union(*(needed + optional for needed, optional in RULES.values()))


@dataclass(frozen=True)
class RotarySettings:
    rotary: Rotary | MultiAxisRotary
    length: int  # the longest input that the config provides for
    trained_length: int  # what it was before any scaling
    settings: dict[str, Any]  # the same rotation, as one complete entry of `rope_parameters`
    warnings: list[str]
    score_factor: float = 1.0


def read(config: Config, reader: RotarySpec) -> RotarySettings:
    limit, width = reader.length.read(config), reader.head_width(config)
    if reader.rotary_dim is not None:
        fixed = Rotary(width, base=reader.base, layout=reader.layout, rotary_dim=reader.rotary_dim.read(config))
        return RotarySettings(fixed, limit, limit, {}, [])

    warnings: list[str] = []
    settings = _settings(config, reader, warnings)
    kind = settings["rope_type"]
    fraction = 1.0 if FRACTION in reader.kept else checks.number(FRACTION, settings.get(FRACTION, 1.0), above=0)
    if fraction != 1 and reader.fraction is None and kind != "proportional":
        if kind != "default":
            raise ValueError(f"this model type turns whole heads and cannot run with {FRACTION}={fraction}; remove it")
        warnings.append(f"transformers ignores {FRACTION}={settings.pop(FRACTION)}: this model type turns whole heads")
        fraction = 1.0
    _refuse_unchecked(reader, kind, f"rope_type {kind!r}")
    if fraction != (reader.fraction or 1) and kind != "proportional":
        _refuse_unchecked(reader, "fraction", f"{FRACTION}={fraction}")

    base = checks.number(reader.base_key or "rope_theta", settings["rope_theta"], above=0)
    if settings.get("alpha") and kind == "dynamic":
        base *= checks.number("alpha", settings["alpha"], above=0) ** (width / (width - 2))
        rule = None
    else:
        rule = rule_of(settings, limit, fraction)
    _check_layers(config, reader, base, rule)
    rotary = build(
        reader,
        width + (reader.unrotated.read(config, 0) if reader.unrotated else 0),
        settings.get(SECTIONS, reader.sections),
        base=base,
        rotary_dim=width if kind == "proportional" else int(width * fraction),
        scaling=rule,
        attention_factor=settings.get(MSCALES[0]) if rule is not None else None,
    )
    if isinstance(rule, scaling.Linear) and config.get(UNSCALED_LIMIT):
        limit = round(limit * rule.factor)
    trained = (
        round(limit / rule.factor) if isinstance(rule, scaling.Linear) else getattr(rule, "original_length", limit)
    )
    if isinstance(rule, (scaling.YaRN, scaling.DynamicNTK)):  # these reach past max_position_embeddings by design
        limit = max(limit, round(trained * rule.factor))
    return RotarySettings(rotary, limit, max(trained, 1), settings, warnings, _score_factor(settings, reader, rule))


def _check_layers(config: Config, reader: RotarySpec, base: float, rule: scaling.Scaling | None) -> None:
    """Refuse a config in which single layers turn otherwise than the rest."""
    bases, scaled = (config.get(key) if key else None for key in (reader.layer_bases, reader.scaled_layers))
    if bases is not None and any(each not in (0, base) for each in checks.sequence(str(reader.layer_bases), bases)):
        raise ValueError(
            f"{reader.layer_bases} gives some layers another base than {base}; posenc has not checked that"
        )
    if scaled is not None and rule is not None and scaled != list(range(config.get("num_hidden_layers", 0))):
        raise ValueError(f"{reader.scaled_layers} scales only some layers; posenc has not checked that")


def build(reader: RotarySpec, head_dim: int, sections: Any, **options: Any) -> Rotary | MultiAxisRotary:
    channels = reader.channels if options["rotary_dim"] != head_dim else "first"
    options |= {"layout": reader.layout, "channels": channels, "direction": reader.direction}
    if reader.sections is None:
        return Rotary(head_dim, **options)
    counts = [checks.width(f"each of {SECTIONS}", count) for count in checks.sequence(SECTIONS, sections)]
    if len(counts) != len(reader.sections):
        raise ValueError(
            f"{SECTIONS} must be {len(reader.sections)} numbers, for time, height and width, but is {counts}"
        )
    pairs, axes = options["rotary_dim"] // 2, len(counts)
    if reader.assignment == "interleaved":  # the pairs are dealt in turn, and the first axis takes whatever is left
        later = [len(range(axis, min(axes * counts[axis], pairs), axes)) for axis in range(1, axes)]
        counts = [pairs - sum(later), *later]
    elif sum(counts) != pairs:
        raise ValueError(f"{SECTIONS}={counts} must add up to the {pairs} pairs that turn; see head_dim and {FRACTION}")
    return MultiAxisRotary(head_dim, counts, assignment=reader.assignment, **options)


def entry(config: Config, reader: RotarySpec) -> dict[str, Any] | None:
    """What `rope_parameters` and `rope_scaling` together say for this row; None if it has no entry."""
    new, old = (mapping(key, config.get(key)) for key in ("rope_parameters", "rope_scaling"))
    is_absent = config.get("rope_parameters") is None
    if reader.layer_type is None:
        return old or (dict(reader.default_rule or {}) if is_absent else new)
    unknown = sorted(new.keys() - {*reader.layer_types, "rope_type"})
    is_stray = bool(new.keys() & set(reader.layer_types)) and not any(isinstance(new[key], dict) for key in unknown)
    if unknown and not is_stray:
        raise ValueError(
            f"rope_parameters has the key {unknown[0]!r}; this model type needs {' and '.join(reader.layer_types)}"
        )
    own = reader.default_rule if is_absent else new.get(reader.layer_type)
    if own is None and not reader.fills_entry:
        return None
    found = mapping(f"rope_parameters.{reader.layer_type}", own)
    if old.get("rope_type", old.get("type")) == "yarn":
        old = dict(reader.yarn_defaults) | old
    if not found and not reader.yarn_defaults:
        found = {"rope_type": "default"}  # which overrules a `type` in rope_scaling
    return found | old if reader.takes_rope_scaling else found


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
            if not ("mscale" in options and "mscale_all_dim" in options):
                options = {key: value for key, value in options.items() if not key.startswith("mscale")}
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


def own_keys(reader: RotarySpec) -> tuple[str, ...]:
    """The keys of an entry that only some model types have, and that hold under any rule."""
    return (*reader.kept, *((SECTIONS, "mrope_interleaved", "interleaved") if reader.sections else ()))


def _refuse_unchecked(reader: RotarySpec, tag: str, what: str) -> None:
    if tag in reader.unchecked:
        raise ValueError(
            f"with {what}, transformers fails for this model type or does something that posenc has not checked"
        )


def _settings(config: Config, reader: RotarySpec, warnings: list[str]) -> dict[str, Any]:
    for key in filter(config.get, reader.unchecked):
        _refuse_unchecked(reader, key, f"a top-level {key}")
    given = entry(config, reader) or {}
    if reader.layer_type is None and (old := config.get("rope_scaling")):
        outer = {"rope_theta": reader.base_key, FRACTION: reader.fraction_key, ORIGINAL: ORIGINAL}
        used = {inner: config.get(str(key)) for inner, key in outer.items()} | {"rope_type": old.get("type")} | old
        if any(used.get(key) != value for key, value in (config.get("rope_parameters") or {}).items()):
            warnings.append("transformers ignores all of rope_parameters, base included, since rope_scaling is set")
    if reader.layer_type is not None:
        warnings += _beside_the_entries(config, reader)
    kind = _rule_name(given, reader, warnings)
    _check_keys(given, kind, reader, warnings)
    _fill_from_top(given, config, reader, warnings)

    if ORIGINAL in RULES[kind][1]:
        top = config.get(ORIGINAL, reader.original_length) if reader.layer_type is None else None
        if top is not None and given.get(ORIGINAL, top) != top:
            warnings.append(f"transformers ignores {ORIGINAL}={given[ORIGINAL]!r} and uses the top-level {top!r}")
        given[ORIGINAL] = checks.integer(ORIGINAL, top or given.get(ORIGINAL, reader.length.read(config)), 1)
    if reader.layer_type is not None and not given.pop("truncate", True):
        warnings.append(f"transformers ignores truncate=false for {reader.layer_type}")
    if bool(given.get("mscale")) != bool(given.get("mscale_all_dim")) and not reader.scales_scores:
        warnings.append("transformers ignores mscale and mscale_all_dim unless both are set")
        given = {key: value for key, value in given.items() if not key.startswith("mscale")}
    return given | {"rope_type": kind}


def _beside_the_entries(config: Config, reader: RotarySpec) -> list[str]:
    """A warning for each other key of `rope_parameters`, unless the entry of a type of layer says the same."""
    given = mapping("rope_parameters", config.get("rope_parameters"))
    entries = [mapping(f"rope_parameters.{name}", given.get(name)) for name in reader.layer_types]
    return [
        f"transformers ignores rope_parameters.{key}={value!r}, which is outside {' and '.join(reader.layer_types)}"
        for key, value in given.items()
        if key not in (*reader.layer_types, "rope_type") and all(each.get(key) != value for each in entries)
    ]


def _rule_name(given: dict[str, Any], reader: RotarySpec, warnings: list[str]) -> str:
    aliases = {"mrope": "default"} if reader.sections else {}
    if reader.longrope_only:
        aliases = {"su": "longrope", "yarn": "longrope"}
    old = given.pop("type", None)
    new = given.get("rope_type", "default" if old is None else old)
    kind, old_kind = (aliases.get(str(name), name) for name in (new, old))
    if old is not None and old_kind != kind:
        warnings.append(f"transformers ignores type={old!r} and uses {kind!r}; spell it rope_type")
    if new == "mrope":
        _refuse_unchecked(reader, "mrope", "rope_type 'mrope'")
    return checks.choice("rope_type", kind, ("default", "longrope") if reader.longrope_only else RULES)


def _check_keys(given: dict[str, Any], kind: str, reader: RotarySpec, warnings: list[str]) -> None:
    needed, optional = RULES[kind]
    optional += own_keys(reader)
    if reader.mscales and kind != "default":
        needed, optional = (*needed, *MSCALES), (*optional, ORIGINAL)
    if reader.alpha and kind == "dynamic":
        optional += ("alpha",)
    if unknown := sorted(given.keys() - _KNOWN - {*needed, *optional}):
        takes = ", ".join(("rope_theta", FRACTION, *needed, *optional))
        raise ValueError(f"unknown scaling key {unknown[0]!r}; rope_type {kind!r} takes {takes}")
    if missing := [key for key in needed if key not in given]:
        raise ValueError(f"rope_type {kind!r} needs {' and '.join(missing)}; add that to the config")
    if given.get(MSCALES[0]) != given.get(MSCALES[1]):
        raise ValueError(f"{' and '.join(MSCALES)} differ, and posenc has no attention factor that depends on length")
    for key in sorted(given.keys() - _COMMON - {*needed, *optional}):
        warnings.append(f"transformers ignores {key}={given.pop(key)!r} under rope_type {kind!r}")


def _fill_from_top(given: dict[str, Any], config: Config, reader: RotarySpec, warnings: list[str]) -> None:
    fraction = reader.fraction
    if reader.rotated and reader.rotated.get(config) is not None:
        fraction = reader.rotated.read(config) / reader.head_width(config)
    if "rope_theta" not in given and config.get(str(reader.base_key), reader.base) is None:
        raise ValueError(
            f"{reader.base_key} is null, and transformers cannot run that; give the base, or remove the key"
        )
    for inner, outer, default in (
        ("rope_theta", reader.base_key, reader.base),
        (FRACTION, reader.fraction_key, fraction),
    ):
        top = config.get(str(outer))
        value = default if top is None else top
        if value is not None and given.setdefault(inner, value) != value and top is not None:
            warnings.append(f"transformers ignores the top-level {outer}={value!r} and uses {given[inner]!r}")


def _score_factor(settings: Config, reader: RotarySpec, rule: Any) -> float:
    if not (reader.scales_scores and settings.get("mscale_all_dim") and rule.factor > 1):
        return 1.0
    return float(1 + 0.1 * settings["mscale_all_dim"] * math.log(rule.factor)) ** 2

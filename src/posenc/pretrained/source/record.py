"""What config.json says of a model that only posenc can run, under the key `posenc`.

The record holds the arguments of `patch`. On disk the config is also *sealed*: the keys that would let another program
load the source's model in its place are replaced, and the record keeps their values under `replaced`. A config of
release 0.2.0 has a record and no seal.
"""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields
from typing import Any

from posenc import scaling
from posenc.pretrained.source.capping import REROPE, WINDOW, Capping
from posenc.pretrained.source.keys import Config, mapping

KEY, REPLACED, SCALING = "posenc", "replaced", "scaling"
MODEL_TYPE = "posenc"
#: The file that `auto_map` names, and all that is in it.
CODE_FILE = "modeling_posenc.py"
CODE = '''"""This model's positions come from posenc, which must be installed. transformers finds its loaders here."""

from posenc.pretrained.auto import (  # noqa: F401
    PosencConfig,
    PosencForCausalLM,
    PosencForImageTextToText,
    PosencForSequenceClassification,
)
'''
_SEAL = {
    "model_type": MODEL_TYPE,
    "architectures": ["PosencForCausalLM"],
    # With AutoModel here, vLLM and SGLang would run the source's attention in its place.
    "auto_map": {
        "AutoConfig": "modeling_posenc.PosencConfig",
        "AutoModelForCausalLM": "modeling_posenc.PosencForCausalLM",
        "AutoModelForImageTextToText": "modeling_posenc.PosencForImageTextToText",
        "AutoModelForSequenceClassification": "modeling_posenc.PosencForSequenceClassification",
    },
}
#: In place of hidden_size. A model's own class ignores the keys above, but needs that one, and its error shows this.
_ADVICE = "load this model with posenc.pretrained.load_model, or with AutoModelForCausalLM and trust_remote_code=True"
#: What a record means where it lacks a setting, as those of release 0.2.0 do.
_EARLIER: dict[str, dict[str, Any]] = {
    REROPE: {"capped_from": 0, "far_temperature": 1.0, "log_scale": True},
    WINDOW: {"sinks": 0},
}


def of(method: Capping | None, rule: scaling.Scaling | None = None, length: int | None = None) -> dict[str, Any]:
    """The record of these arguments. It is empty where they leave the model as its config describes it."""
    record = {} if method is None else method.settings()
    if rule is not None:
        is_ours = getattr(scaling, type(rule).__name__, None) is type(rule) and type(rule) is not scaling.Scaling
        settings: dict[str, Any] = {"settings": asdict(rule)} if is_ours else {}  # type: ignore[call-overload]
        record |= {SCALING: {"rule": type(rule).__name__, **settings}} | ({"length": length} if length else {})
    return record


def method_in(config: Config) -> Capping | None:
    settings = {key: value for key, value in _record(config).items() if key not in (REPLACED, SCALING)}
    if not settings or (SCALING in config[KEY] and "method" not in settings):
        return None
    if unknown := sorted(settings.keys() - {each.name for each in fields(Capping)}):
        raise ValueError(f"{KEY} in the config has the unknown key {unknown[0]!r}; upgrade posenc")
    method = settings.pop("method", None)
    return Capping(method, **_EARLIER.get(str(method), {}) | settings)


def rule_in(config: Config) -> scaling.Scaling | None:
    given = mapping(SCALING, _record(config).get(SCALING))
    if not given:
        return None
    kind = getattr(scaling, str(given.get("rule")), None)
    if "settings" not in given or not (isinstance(kind, type) and issubclass(kind, scaling.Scaling)):
        raise ValueError(f"this model was saved under the rule {given.get('rule')!r}; give load_model scaling= that")
    return kind(**mapping("settings", given["settings"]))


def arguments(config: Config, rule: scaling.Scaling | None = None) -> dict[str, Any]:
    """Those that the config records for `patch`, with `rule` in place of its own; empty if there are none."""
    method, rule = method_in(config), rule or rule_in(config)
    found = {"length": _record(config).get("length"), SCALING: rule} if rule else {}
    return found if method is None else found | method.settings()


def summary(config: Config) -> str:
    """The method and the rule that it records, by name; empty if there are none."""
    record = _record(config)
    names = record.get("method"), mapping(SCALING, record.get(SCALING)).get("rule")
    return " with ".join(str(name) for name in names if name)


def without(config: Config) -> dict[str, Any]:
    """The source's config."""
    return {key: value for key, value in opened(config).items() if key != KEY}


def replacing(config: Config, changes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with new values at these dotted keys. Its record keeps the old ones."""
    new = copy.deepcopy(dict(config))
    replaced = new[KEY].setdefault(REPLACED, {})
    for dotted, value in changes.items():
        holder, key = _holder(new, dotted)
        replaced.setdefault(dotted, holder.get(key))
        holder[key] = value
    return new


def sealed(config: Config) -> dict[str, Any]:
    """A config with a record, as it is written to disk."""
    changes: dict[str, Any] = {"hidden_size": _ADVICE, **_SEAL}
    for path, inner in _nested(config):  # a loader may take the text model out of a larger one
        if "hidden_size" in inner or path.endswith("text_config"):
            changes[f"{path}.hidden_size"] = _ADVICE
        if inner.get("architectures"):
            changes[f"{path}.architectures"] = _SEAL["architectures"]
    return replacing(config, changes)


def opened(config: Config) -> dict[str, Any]:
    """The source's config with the record beside it. Any other config stays as it is."""
    if REPLACED not in _record(config):
        return dict(config)
    new = copy.deepcopy(dict(config))
    for dotted, value in mapping(REPLACED, new[KEY].pop(REPLACED)).items():
        holder, key = _holder(new, dotted)
        if value is None:
            holder.pop(key, None)
        else:
            holder[key] = value
    return new


def _record(config: Config) -> dict[str, Any]:
    return mapping(KEY, config.get(KEY))


def _holder(config: dict[str, Any], dotted: str) -> tuple[dict[str, Any], str]:
    *path, key = dotted.split(".")
    for name in path:
        config = config.setdefault(name, {})
        if not isinstance(config, dict):
            raise ValueError(f"{KEY}.{REPLACED} names {dotted}, but {name} is no object; put the config back as it was")
    return config, key


def _nested(config: Config, prefix: str = "") -> Iterator[tuple[str, Config]]:
    for key, value in config.items():
        if isinstance(value, Mapping) and key != KEY:
            yield f"{prefix}{key}", value
            yield from _nested(value, f"{prefix}{key}.")

"""What each model type does about positions.

`table.json` is written by `make families`, which runs each type of transformers. `exceptions` holds what running
cannot show. The defaults in both are those of transformers' configs.
"""

import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache
from importlib import resources
from typing import Any

from posenc import checks
from posenc.pretrained.describe.families import exceptions
from posenc.pretrained.describe.readers import ConfigReader, reader_from
from posenc.pretrained.source.keys import Config, Key, mapping


@dataclass(frozen=True)
class Nested:
    """A model inside another, with a config of its own."""

    key: str
    name: str
    model_type: str
    any_type: bool = False  # the model_type in its config overrules that
    absent: Config | None = field(default_factory=dict)  # its config where the key is missing; None for no model
    flat: bool = False  # where the key is missing, its settings stand among the outer ones
    within: str | None = None  # a word in the names of its tensors, and in no others


@dataclass(frozen=True)
class Family:
    rows: tuple[ConfigReader, ...] = ()
    causal: bool = False
    towers: tuple[Nested, ...] = ()  # the one that reads text comes first
    switches: Config = field(default_factory=dict)  # dotted keys that choose the scheme, and their values for `rows`
    variants: tuple[tuple[Config, tuple[ConfigReader, ...] | str], ...] = ()  # other values, and their rows or why not
    ignores: Config = field(default_factory=dict)  # transformers uses these values whatever the config says
    harmless: tuple[str, ...] = ()  # keys named like those of positions, which leave `rows` as they are
    undescribed: tuple[str, ...] = ()  # position tensors and modules of its own, outside its towers
    text_first: bool = False  # its text model's parts have no prefix, and are the default
    main_is_default: bool = False  # its text model's parts are the default, and keep their prefix
    flat_is_old: bool = False  # only transformers 4 reads its flat config
    native: bool = True  # transformers has a class for it

    def rows_for(self, config: Config) -> tuple[ConfigReader, ...]:
        values = {key: _switch(config, key, usual) for key, usual in self.switches.items()}
        changed = {key: value for key, value in values.items() if not _is_same(value, self.switches[key])}
        if not changed:
            return self.rows
        rows = next((rows for when, rows in self.variants if when == changed), "posenc has not checked it")
        if isinstance(rows, str):
            given = " with ".join(f"{key}={value!r}" for key, value in changed.items())
            raise ValueError(f"{given} asks for another scheme than usual: {rows}")
        return rows


_REGISTERED: dict[str, Family] = {}


def model_types() -> list[str]:
    """The values of `model_type` that `from_config` knows, with those of `register_family`.

    Examples:
        >>> {"llama", "deepseek_v3", "qwen3_vl", "clip"} <= set(model_types())
        True
    """
    return sorted({*_table()["families"], *exceptions.LIKE, *_REGISTERED})


def register_family(model_type: str, like: str = "llama", **differences: Any) -> None:
    """Have a model type of your own read like one that posenc knows, in this process.

    Args:
        differences: `causal`, or fields of that type's kind of encoding; a wrong name lists them. For a size, such as
            `width` or `length`, a string gives its key in the config and a number its default.

    Examples:
        >>> from posenc.pretrained import from_config
        >>> register_family("my_model", like="llama", layout="interleaved", base=5e5, width="d_model")
        >>> from_config({"model_type": "my_model", "d_model": 256, "num_attention_heads": 4})
        Rotary(head_dim=64, base=500000.0, layout='interleaved')
    """
    if not isinstance(model_type, str) or not model_type:
        raise TypeError(f"model_type must be a name, but got {checks.describe(model_type)}")
    if model_type in _table()["families"]:
        raise ValueError(f"posenc already knows {model_type}; give your own type another name")
    old = family(like, "like")
    causal = checks.flag("causal", differences.pop("causal", old.causal))
    known = {each.name for row in old.rows for each in fields(row)}
    if unknown := sorted(differences.keys() - known):
        raise TypeError(f"{like} has no {unknown[0]!r} to differ in; it has {', '.join(sorted(known | {'causal'}))}")

    def changed(rows: Any) -> Any:
        return rows if isinstance(rows, str) else tuple(_differing(row, differences) for row in rows)

    if all(_reads_defaults(row) for row in old.rows):
        for row in changed(old.rows):
            row.read({})  # so that a wrong value is refused now
    variants = tuple((when, changed(rows)) for when, rows in old.variants)
    _REGISTERED[model_type] = replace(old, rows=changed(old.rows), variants=variants, causal=causal, native=False)


def family(model_type: Any, name: str = "model_type") -> Family:
    if not isinstance(model_type, str):
        raise TypeError(f"{name} must be a name, but got {checks.describe(model_type)}")
    if model_type in _REGISTERED:
        return _REGISTERED[model_type]
    if model_type in _table()["families"]:
        return _listed(model_type)
    if model_type in exceptions.LIKE:
        return replace(family(exceptions.LIKE[model_type]), native=False)
    fix = f"if it works like a type that posenc knows, call posenc.pretrained.register_family({model_type!r}, like=...)"
    for reason, refused in _table()["refused"].items():
        if model_type in refused:
            raise ValueError(f"{name} {model_type!r} is not supported: {reason}; {fix}")
    close = difflib.get_close_matches(model_type, model_types(), 1, 0.8)
    raise ValueError(f"unknown {name} {model_type!r}{f' (did you mean {close[0]!r}?)' if close else ''}; {fix}")


def is_known(model_type: Any) -> bool:
    return any(model_type in types for types in (_table()["families"], exceptions.LIKE, _REGISTERED))


def family_from(data: Mapping[str, Any]) -> Family:
    """An entry of the table."""

    def rows(given: Any) -> Any:
        return given if isinstance(given, str) else tuple(map(reader_from, given))

    built: dict[str, Any] = {
        "rows": rows(data.get("rows", ())),
        "towers": tuple(Nested(**tower) for tower in data.get("towers", ())),
        "variants": tuple((when, rows(given)) for when, given in data.get("variants", ())),
    }
    given: dict[str, Any] = {key: tuple(value) if isinstance(value, list) else value for key, value in data.items()}
    return Family(**given | built)


@cache
def _table() -> dict[str, Any]:
    return json.loads(resources.files(__name__).joinpath("table.json").read_bytes())  # type: ignore[no-any-return]


@cache
def _listed(model_type: str) -> Family:
    return family_from(exceptions.applied(model_type, _table()["families"][model_type]))


def _switch(config: Config, dotted: str, usual: Any) -> Any:
    *outer, key = dotted.split(".")
    for name in outer:
        config = mapping(name, config.get(name))
    return config.get(key, usual)


def _is_same(value: Any, usual: Any) -> bool:
    return bool(value) == usual if isinstance(usual, bool) else (value or None) == (usual or None)


def _reads_defaults(row: ConfigReader) -> bool:
    try:
        row.read({})
    except (ValueError, TypeError):
        return False
    return True


def _differing(row: ConfigReader, differences: Config) -> ConfigReader:
    changes: dict[str, Any] = {}
    for each in fields(row):
        if each.name in differences:
            value, old = differences[each.name], getattr(row, each.name) or Key(None, None)
            if "Key" in str(each.type) and value is not None:
                value = Key(value, old.default) if isinstance(value, str) else old._replace(default=value)
            changes[each.name] = _of_type(each.name, value, each.type)
    return replace(row, **changes)


def _of_type(name: str, value: Any, kind: Any) -> Any:
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise ValueError(f"{name} cannot be {checks.describe(value)}: {error.errors()[0]['msg'].lower()}") from None

"""From a config to its encodings: one for each tower, stack or type of layer that has its own."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from posenc import checks
from posenc.pretrained.describe import families, stray_keys
from posenc.pretrained.describe.families import Family, Nested
from posenc.pretrained.describe.readers import Part, RotaryReader
from posenc.pretrained.describe.readers.base import part_name
from posenc.pretrained.source import record
from posenc.pretrained.source.keys import Config, is_position_key, lookup


@dataclass(frozen=True)
class Tower:
    """A model with encodings of its own: the whole of a plain one, or the text or vision model of another."""

    name: str
    model_type: str
    family: Family
    config: Config
    parts: list[Part]
    warnings: list[str]
    path: tuple[str, ...] = ()  # the keys that lead to its config
    within: tuple[str, ...] = ()  # words in the names of its tensors

    @property
    def causal(self) -> bool:
        """A config can make a causal type look both ways."""
        looks_ahead = self.config.get("use_bidirectional_attention") in (True, "all")
        return self.family.causal and self.config.get("is_causal") is not False and not looks_ahead

    @property
    def rotary_parts(self) -> list[Part]:
        """Those that rotate by the position of a token, which are what `patch` replaces."""
        parts = [part for part in self.parts if isinstance(part.reader, RotaryReader) and not part.is_auxiliary]
        return [part for part in parts if part.scheme != "none"]


@dataclass(frozen=True)
class Model:
    model_type: str
    family: Family
    towers: list[Tower]
    undescribed: list[str] = field(default_factory=list)  # what else it does about positions, and why that is left out

    @property
    def main(self) -> Tower:
        """The tower that the tasks work on: the one that reads text, if any does."""
        return self.towers[0]

    @property
    def parts(self) -> dict[str, Part]:
        return {part.name: part for tower in self.towers for part in tower.parts}

    @property
    def warnings(self) -> list[str]:
        return [warning for tower in self.towers for warning in warnings_of(tower)]

    @property
    def text_parts(self) -> list[Part]:
        """Those of the main tower whose positions are tokens. One that knows the length comes first."""
        parts = [part for part in self.main.parts if part.unit == "tokens" and not part.is_auxiliary]
        return sorted(parts, key=lambda part: part.length is None and part.trained_length is None)

    @property
    def image_size(self) -> tuple[int, int] | None:
        return next((part.image_size for part in self.main.parts if part.image_size), None)


def describe(config: Config) -> Model:
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a dict, but got {checks.describe(config)}; pass config.to_dict()")
    config = record.opened(config)
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise ValueError("the config has no model_type, and the meaning of its other keys depends on that; add it")
    return describe_as(model_type, families.family(model_type), config)


def describe_as(model_type: str, family: Family, config: Config) -> Model:
    towers, undescribed = [], [f"{name} is not described" for name in family.undescribed]
    if family.rows or not family.towers:
        towers.append(own_tower(model_type, family, config))
    for nested in family.towers:
        try:
            inner = _inner(model_type, family, nested, config)
        except (ValueError, TypeError) as error:
            if not towers:
                raise
            undescribed.append(f"the {nested.name} model is not described: {str(error).partition('; if it works')[0]}")
            continue
        if inner is not None:
            is_bare = family.text_first and not towers
            towers += [_inside(tower, nested, is_bare) for tower in inner.towers]
            undescribed += inner.undescribed
    if not towers:
        raise ValueError(f"this {model_type} config has no {family.towers[0].key}; add it")
    if not family.rows and towers[0].path:
        ignored = [key for key in _position_keys(config) if config[key] != towers[0].config.get(key)]
        where = ".".join(towers[0].path)
        towers[0].warnings.extend(f"transformers ignores {key}={config[key]!r} outside {where}" for key in ignored)
    return Model(towers[0].model_type if family.text_first else model_type, family, towers, undescribed)


def own_tower(model_type: str, family: Family, config: Config) -> Tower:
    rows = family.rows_for(config)
    warnings = [
        f"transformers ignores {key}={found!r} and uses {value!r}"
        for key, value in family.ignores.items()
        if (found := lookup(config, key, value)) != value
    ]
    parts = [_with_remark(part) for row in rows for part in row.read(config)]
    if not parts:
        raise ValueError(f"this config leaves {model_type} with no position encoding to describe")
    read = {*family.ignores, *family.switches, *family.harmless}.union(*(row.keys() for row in rows))
    warnings += [
        f"transformers ignores {key}={config[key]!r}, which {model_type} does not read"
        for key in _position_keys(config)
        if key not in read and not stray_keys.is_in_force(key, config, parts)
    ]
    warnings += stray_keys.unfollowed_base(config, parts) if "rope_theta" in read else []
    if sum(not part.is_auxiliary for part in parts) == 1:
        parts = [part if part.is_auxiliary else replace(part, name="") for part in parts]
    return Tower("", model_type, family, config, parts, warnings)


def _with_remark(part: Part) -> Part:
    remark = part.reader.remark
    return part if remark is None or part.is_auxiliary else replace(part, remarks=(*part.remarks, remark))


def warnings_of(tower: Tower) -> list[str]:
    return list(dict.fromkeys([*tower.warnings, *(warning for part in tower.parts for warning in part.warnings)]))


def settings_of(tower: Tower, config: dict[str, Any]) -> dict[str, Any]:
    """The object inside a deep copy of the whole config that holds this tower's settings, ready to be edited."""
    for key in tower.path:
        if config.get(key) is None:
            config[key] = copy.deepcopy(dict(tower.config)) if key == tower.path[-1] else {}
        config = config[key]
    return config


def _position_keys(config: Config) -> Iterator[str]:
    return (key for key, value in config.items() if value and is_position_key(str(key)))


def _inner(outer_type: str, family: Family, nested: Nested, config: Config) -> Model | None:
    if config.get(f"{nested.key}_dict") is not None:  # CLIP's older spelling, which overrules the other
        nested = replace(nested, key=f"{nested.key}_dict")
    given, is_first = config.get(nested.key), nested.name == family.towers[0].name
    is_flat = given is None and (nested.flat or (family.flat_is_old and is_first))
    if not isinstance(given, Mapping) and (given is not None or (family.text_first and is_first)):
        raise ValueError(f"a {outer_type} config needs a {nested.key} object, but has {checks.describe(given)}")
    inner = config if is_flat else nested.absent if given is None else given
    if inner is None:
        return None
    model_type = inner.get("model_type", nested.model_type) if nested.any_type and not is_flat else nested.model_type
    found = describe_as(model_type, families.family(model_type, f"{nested.name} model_type"), inner)
    if is_flat and not nested.flat and "hidden_size" in config:
        found.main.warnings.append(
            f"transformers 5 ignores the settings outside {nested.key}; these are read as transformers 4 reads them"
        )
    path = () if is_flat else (nested.key,)
    return replace(found, towers=[replace(tower, path=(*path, *tower.path)) for tower in found.towers])


def _inside(tower: Tower, nested: Nested, is_bare: bool) -> Tower:
    parts = tower.parts if is_bare else [replace(part, name=part_name(nested.name, part.name)) for part in tower.parts]
    within = (*filter(None, [nested.within]), *tower.within)
    return replace(tower, name=part_name(nested.name, tower.name), parts=parts, within=within)

"""Keeping a patched model's config true, so that what runs is what `save_pretrained` and peft write."""

import copy
import functools
import gc
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from posenc.pretrained.runtime.interface import LayerConfig
from posenc.pretrained.source import record

_ORIGIN = "_posenc_origin"
_CHANGED = " (changed by posenc.pretrained.patch: load it, patch it, and pass the model itself)"
_NOT_BUILT = (
    "a model built from this config would lack the method that posenc recorded in it; "
    "use copy.deepcopy(model) or posenc.pretrained.load_model"
)


class _Sealing:
    """Mixed into the class of a config that has a record."""

    def to_json_file(self: Any, json_file_path: Any, use_diff: bool = True) -> None:
        path, settings = Path(json_file_path), record.sealed(json.loads(self.to_json_string(use_diff=use_diff)))
        path.with_name(record.CODE_FILE).write_text(record.CODE, encoding="utf-8")
        path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n", encoding="utf-8")

    @classmethod
    def get_config_dict(cls, *args: Any, **kwargs: Any) -> Any:
        """peft reads the folder's config again through this class."""
        settings, unused = super().get_config_dict(*args, **kwargs)  # type: ignore[misc]
        return record.opened(settings), unused

    @property
    def name_or_path(self) -> Any:
        """Every model reads this as it is built, and transformers has no hook for that moment."""
        caller = sys._getframe(1)
        while caller.f_back and caller.f_code.co_name == "__getattribute__":
            caller = caller.f_back
        if caller.f_code.co_name == "__init__" and caller.f_globals["__name__"] == "transformers.modeling_utils":
            raise ValueError(_NOT_BUILT)
        return super().name_or_path  # type: ignore[misc]

    @name_or_path.setter
    def name_or_path(self, value: Any) -> None:
        self._name_or_path = str(value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (type(self).__bases__[1],), vars(self)


def recorded(model: Any) -> dict[str, Any]:
    """The record of a model with a config, as the config that holds only that."""
    return {record.KEY: copy.deepcopy(vars(model.config).get(record.KEY))}


def holder(model: nn.Module) -> Any:
    """The larger model of transformers that this base model is a part of, and would be saved with; or None."""
    if getattr(model, "base_model", None) is not model:
        return None
    # A module does not know its parent.
    modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    parents = (each for each in modules if any(child is model for child in vars(each).get("_modules", {}).values()))
    return next((parent for parent in parents if _is_config(vars(parent).get("config"))), None)


def write(model: Any, settings: Mapping[str, Any], limits: list[tuple[Any, str]]) -> None:
    """Give a model without a record this one. Each of `limits` is a module and a key of its config, to be raised."""
    if not settings:
        return
    _copy_configs(model)
    paths = {id(config): path for path, config in _configs(model.config)}
    replaced = {}
    for module, key in limits:
        if settings.get("length", 0) > getattr(module.config, key) and id(module.config) in paths:
            replaced[paths[id(module.config)] + key] = getattr(module.config, key)
            setattr(module.config, key, settings["length"])
    setattr(model.config, record.KEY, {**settings, record.REPLACED: replaced})
    original: type = type(model.config)
    model.config.__class__ = _sealing_class(original)


def erase(model: Any) -> None:
    """Put the config back as the source's."""
    config = model.config
    _swap_limits(config)
    vars(config).pop(record.KEY, None)
    if isinstance(config, _Sealing):
        config.__class__ = type(config).__bases__[1]


@contextmanager
def as_source(model: Any) -> Iterator[None]:
    """Meanwhile the config has the source's limits, from which its frequencies may follow."""
    _swap_limits(model.config)
    try:
        yield
    finally:
        _swap_limits(model.config)


def set_origin(model: Any, name: str) -> None:
    """Say that loading `name` gives the model as it is now."""
    vars(model)[_ORIGIN] = name, _settings(model)
    model.name_or_path = name


def rename(model: Any) -> None:
    """peft saves a model's name as that of an adapter's base. It stays a real name only while that loads this model."""
    named = next((module for module in model.modules() if "name_or_path" in vars(module)), None)
    if named is None or not named.name_or_path:
        return
    origin, settings = vars(named).setdefault(_ORIGIN, (named.name_or_path, {}))
    named.name_or_path = origin if _settings(model) == settings else origin + _CHANGED
    for adapter in getattr(model, "peft_config", {}).values():
        adapter.base_model_name_or_path = named.name_or_path


def _swap_limits(config: Any) -> None:
    replaced = (vars(config).get(record.KEY) or {}).get(record.REPLACED, {})
    for dotted, value in replaced.items():
        *path, key = dotted.split(".")
        holder = functools.reduce(getattr, path, config)
        replaced[dotted] = getattr(holder, key)
        setattr(holder, key, value)


def _settings(model: Any) -> dict[str, Any]:
    return dict(recorded(model)[record.KEY] or {})


def _copy_configs(model: nn.Module) -> None:
    """Models that were built from one config share it."""
    copies: dict[int, Any] = {}
    originals = []  # kept alive, since the copies are found by address
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if _is_config(value) or isinstance(value, LayerConfig):
                originals.append(value)
                vars(module)[name] = copy.deepcopy(value, copies)


def _configs(config: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    yield path, config
    for name, value in vars(config).items():
        if _is_config(value):
            yield from _configs(value, f"{path}{name}.")


def _is_config(value: Any) -> bool:
    return hasattr(type(value), "get_text_config")


@functools.cache
def _sealing_class(original: type) -> type:
    return type(original.__name__, (_Sealing, original), {"__module__": original.__module__})


def _blank(original: type) -> Any:
    return object.__new__(_sealing_class(original))

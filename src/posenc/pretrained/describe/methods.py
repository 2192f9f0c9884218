"""The ways to make a model take more, each as a change to its config and tables. `evaluate` and `extend` share them."""

import copy
from dataclasses import replace
from typing import Any

from posenc import checks
from posenc.pretrained.describe.description import Model, settings_of
from posenc.pretrained.describe.readers import EXTRAPOLATE, Change, Part, Request, RotaryReader
from posenc.pretrained.source import capping, record
from posenc.pretrained.source.capping import Capping
from posenc.pretrained.source.keys import Config


def growing_parts(model: Model) -> list[Part]:
    """Those that a longer text or a larger image concerns."""
    return model.text_parts or [part for part in model.main.parts if part.unit == "pixels"]


def methods_for(model: Model) -> tuple[str, ...]:
    """A part that cannot just run further decides, and the others then do that."""
    offers = [part.reader.methods(part) for part in growing_parts(model)]
    needy = [offer for offer in offers if EXTRAPOLATE not in offer]
    if not needy:
        return max(offers, key=len, default=())
    return tuple(method for method in needy[0] if all(method in offer for offer in needy))


def capping_methods(model: Model) -> tuple[str, ...]:
    """Those that change the attention, and which only posenc applies."""
    applies = model.main.causal and any(part.can_cap for part in model.text_parts)
    return capping.METHODS if applies else ()


def check_method(model: Model, method: str | None) -> str:
    methods = (*methods_for(model), *capping_methods(model))
    if method in capping.METHODS and method not in methods:
        need = "whose layers rotate at every distance" if model.main.causal else "that is causal"
        choices = f"; choose from {', '.join(methods)}" if methods else ""
        raise ValueError(f"{method} needs a rotary model {need}, and {model.model_type} is not one{choices}")
    if not methods:
        schemes = " and ".join(dict.fromkeys(part.scheme for part in growing_parts(model)))
        raise ValueError(f"there is no method to enlarge the {schemes} encoding of {model.model_type}")
    if method is not None and method not in methods:
        raise ValueError(
            f"the method {method!r} does not apply to {model.model_type}; choose from {', '.join(methods)}"
        )
    return method or methods[0]


def check_trained_length(model: Model, trained_length: int | None) -> None:
    if trained_length is None:
        return
    checks.integer("trained_length", trained_length, 2)
    if not model.text_parts or any(part.reader.gives_trained_size for part in model.text_parts):
        raise ValueError(f"the table of {model.model_type} gives its trained size; leave trained_length= out")


def lengthen(model: Model, config: Config, request: Request) -> Change:
    """`config` is the whole of the one that `model` describes, and is left as it is."""
    whole = copy.deepcopy(record.without(config))
    if request.method in capping.METHODS:
        method, old = Capping(request.method, request.size, request.trained_length), record.method_in(config)
        is_same = old is not None and old.method == method.method and request.trained_length is None
        if old is not None and is_same and record.summary(config) == old.method:
            method = old.for_length(request.size)  # so that the input which the source took gives what it gave
        return Change(whole | {record.KEY: record.of(method.completed(model.text_parts[0].length or 0))})
    change = Change(settings_of(model.main, whole))
    is_untyped = "model_type" not in change.config
    change.config.setdefault("model_type", model.main.model_type)
    for kind in dict.fromkeys(type(part.reader) for part in growing_parts(model)):
        parts = [part for part in growing_parts(model) if type(part.reader) is kind]
        applies = any(request.method in part.reader.methods(part) for part in parts)
        kind.lengthen(parts, request if applies else replace(request, method=EXTRAPOLATE), change)
    if is_untyped:
        del change.config["model_type"]
    return replace(change, config=whole)


def length_of(model: Model, config: Config) -> int | None:
    """The longest text that the config provides for, with any method that it records."""
    own, method = model.text_parts[0].length, record.method_in(config)
    return own if method is None or own is None else max(own, method.length or 0)


def for_disk(model: Model, config: Config) -> dict[str, Any]:
    """The result of `lengthen`. With a record, it gets its new limit and its seal."""
    settings = {key: value for key, value in config.items() if key != "auto_map"}  # the code is not copied
    if record.KEY not in settings:
        return settings
    limits = {}
    for key in (part.reader.length for part in model.text_parts if isinstance(part.reader, RotaryReader)):
        dotted = ".".join((*model.main.path, key.spelling(model.main.config)))
        limits[dotted] = max(key.read(model.main.config), settings[record.KEY]["length"])
    return record.sealed(record.replacing(settings, limits))

"""One encoding of a model, from its config or with the weights of its checkpoint."""

import os
import warnings
from dataclasses import replace
from functools import cache

import torch

from posenc import Encoding, checks
from posenc.pretrained.describe.description import Model, Tower, describe, warnings_of
from posenc.pretrained.describe.readers import Part
from posenc.pretrained.source import record
from posenc.pretrained.source.checkpoint import CONFIG, Checkpoint
from posenc.pretrained.source.keys import Config

#: Types of layer that may be named even where a model treats them alike.
_ALIKE = ("full_attention", "sliding_attention", "chunked_attention")


def from_config(config: Config, *, part: str | None = None, layer_type: str | None = None) -> Encoding:
    """The encoding that transformers builds from this config. A learned one has new, random weights.

    A key that transformers would ignore is ignored here too, with a warning. An unknown model type or scaling key is
    an error.

    Args:
        config: the content of `config.json`, or `model.config.to_dict()`.
        part: which one, in a model that has several: a name that `inspect` shows, such as `"decoder"`, `"vision"` or
            `"text.full_attention"`. Without it, the error lists the choices.
        layer_type: the last word of such a name.

    Examples:
        >>> from_config({"model_type": "gpt_neox", "hidden_size": 512, "num_attention_heads": 8, "rotary_pct": 0.25})
        Rotary(head_dim=64, rotary_dim=16)
        >>> from_config({"model_type": "clip"}, part="text")
        Learned(max_length=77, dim=512)
    """
    encoding = _as_recorded(_only(_chosen(describe(config), part, layer_type)), config)
    if any(weight.is_meta for weight in encoding.parameters()):
        encoding.to_empty(device=torch.get_default_device()).reset_parameters()
    return encoding


def load(
    model: str | os.PathLike[str],
    *,
    part: str | None = None,
    layer_type: str | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> Encoding:
    """The encoding of a model on the hub or in a folder, with its learned weights in the dtype that they were saved in.

    Only the tensors needed are read. A stored sinusoid comes back as the exact formula, or as `Learned` if training has
    changed it. `part` and `layer_type` are as in `from_config`.

    Args:
        revision: a branch, tag or commit on the hub.
        subfolder: the folder inside `model` that holds config.json.

    Examples:
        >>> load("distilbert/distilgpt2")  # doctest: +SKIP
        Learned(max_length=1024, dim=768)
    """
    checkpoint = Checkpoint(model, revision=revision, subfolder=subfolder)
    chosen = _chosen(describe_checkpoint(checkpoint), part, layer_type)
    if checkpoint.has_weights and sum(bool(each.weights) for each in chosen.parts.values()) > 1:
        _only(chosen)  # it raises, before the weights of every layer are fetched
    found = _only(with_weights(chosen, checkpoint))
    return _as_recorded(found, checkpoint.config)


def describe_checkpoint(checkpoint: Checkpoint) -> Model:
    try:
        return describe(checkpoint.config)
    except (ValueError, TypeError) as error:
        raise type(error)(f"{CONFIG} of {checkpoint.name}: {error}") from None


def with_weights(model: Model, checkpoint: Checkpoint) -> Model:
    """Read each part's table. A part whose table was not saved, as an encoder's decoder, is dropped."""
    towers, undescribed = [], list(model.undescribed)
    for tower in model.towers:
        try:
            towers.append(_filled(tower, checkpoint))
        except ValueError as error:
            if not towers:
                raise
            undescribed.append(f"the {tower.name} model is not described: {error}")
    return replace(model, towers=towers, undescribed=undescribed)


def _as_recorded(part: Part, config: Config) -> Encoding:
    recorded, method = record.summary(config), record.method_in(config)
    if not recorded or not part.can_cap:
        return part.encoding
    if method is not None and recorded == method.method and (capped := method.around(part.encoding)):
        return capped
    warnings.warn(f"this is the model's rotation without the {recorded} that its config records", stacklevel=3)
    return part.encoding


def _filled(tower: Tower, checkpoint: Checkpoint) -> Tower:
    parts, absent = [], None
    read = cache(lambda name: checks.floats(name, checkpoint.tensor(name)))  # parts may share one
    for part in tower.parts:
        endings = part.endings if part.needs_weights or checkpoint.has_weights else []
        found = {ending: name for ending in endings if (name := checkpoint.find(ending, tower.within))}
        if missing := [ending for ending in endings if ending not in found]:
            absent = missing[0]
            parts += [] if part.needs_weights else [part]
        elif not endings:
            parts.append(part)
        elif part.ending is not None:
            parts.append(part.reader.filled(replace(part, tensor=found[part.ending]), read(found[part.ending])))
        else:
            tensors = {name: read(found[ending]) for name, ending in part.weights.items()}
            parts.append(part.reader.with_tensors(part, tensors))
    if not parts:
        raise ValueError(f"{checkpoint.name} has no tensor {absent}; are these the weights of a {tower.model_type}?")
    return replace(tower, parts=parts)


def _chosen(model: Model, part: str | None, layer_type: str | None) -> Model:
    """The model with only the parts that match."""
    has_default = model.family.text_first or model.family.main_is_default
    towers = [model.main] if part is None and has_default else model.towers
    if part is not None:
        matching = [_with(tower, [p for p in tower.parts if _is_named(p, tower, part)]) for tower in towers]
        towers = _left(matching, model, "part", part)
    if layer_type is not None:
        matching = [_with(tower, [p for p in tower.parts if _has_type(p, tower, layer_type)]) for tower in towers]
        towers = _left(matching, model, "layer_type", layer_type)
    return replace(model, towers=towers)


def _with(tower: Tower, parts: list[Part]) -> Tower:
    return replace(tower, parts=parts)


def _is_named(part: Part, tower: Tower, name: str) -> bool:
    return bool(name) and (tower.name == name or f"{_label(part, tower)}.".startswith(f"{name}."))


def _label(part: Part, tower: Tower) -> str:
    """What selects it. A model's own encoding may have no name, beside those of its towers."""
    return part.name or tower.name or "main"


def _has_type(part: Part, tower: Tower, layer_type: str) -> bool:
    if part.name in ("", tower.name):
        return layer_type in _ALIKE and layer_type in (tower.config.get("layer_types") or ())
    return part.name.rpartition(".")[2] == layer_type


def _left(towers: list[Tower], model: Model, option: str, value: str) -> list[Tower]:
    if towers := [tower for tower in towers if tower.parts]:
        return towers
    for reason in model.undescribed:
        if reason.startswith(f"the {value} model"):
            raise ValueError(reason)
    names = [_label(part, tower) for tower in model.towers for part in tower.parts]
    if option == "part" and names != ["main"]:
        raise ValueError(f"unknown part {value!r}; choose from {', '.join(names)}")
    choices = f", and pass part= one of {', '.join(names)}" if len(names) > 1 else ""
    raise ValueError(f"this {model.model_type} has no {option} {value!r}; leave {option} out{choices}")


def _only(model: Model) -> Part:
    found, *others = [part for part in model.parts.values() if not part.is_auxiliary] or model.parts.values()
    if others:
        names = [_label(part, tower) for tower in model.towers for part in tower.parts]
        choices = " or ".join(f"part={name!r}" for name in names)
        raise ValueError(f"{model.model_type} has several encodings; pass {choices}")
    for message in warnings_of(model.main):
        warnings.warn(message, stacklevel=3)
    return found

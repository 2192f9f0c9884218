"""From a config to its encodings: one for each part of the model, or each type of layer, that has its own."""

import math
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from posenc import ALiBi, Encoding, Learned, LearnedGrid, Sinusoidal, T5Bias, checks
from posenc.pretrained import rope
from posenc.pretrained.checkpoint import CONFIG, Checkpoint
from posenc.pretrained.families import (
    FAMILIES,
    WRAPPERS,
    Buckets,
    Config,
    Family,
    Grid,
    Key,
    Rope,
    Scheme,
    Slopes,
    Table,
)
from posenc.pretrained.tables import identify


@dataclass(frozen=True)
class Part:
    row: Scheme
    encoding: Encoding  # any weight is on the meta device until `with_weights`
    length: int | None = None  # the longest input that the config provides for
    trained_length: int | None = None
    image_size: tuple[int, int] | None = None
    tensor: str | None = None  # the name of its table in the checkpoint
    stored: Tensor | None = None  # and that table, as (rows, columns)

    @property
    def has_hard_limit(self) -> bool:
        """Whether transformers fails on an input past `length`."""
        return self.length is not None and not (isinstance(self.row, Rope) and self.row.rotary_dim is None)


@dataclass(frozen=True)
class Model:
    model_type: str
    family: Family
    config: Config  # the text model's, where that is nested
    parts: dict[str, Part]
    warnings: list[str]

    @property
    def image_size(self) -> tuple[int, int] | None:
        return next(iter(self.parts.values())).image_size

    @property
    def text_parts(self) -> list[Part]:
        """Those whose positions are tokens."""
        return [p for p in self.parts.values() if not isinstance(p.row, Grid) and not getattr(p.row, "audio", False)]


def from_config(config: Config, *, part: str | None = None, layer_type: str | None = None) -> Encoding:
    """The encoding that transformers builds from this config. A learned one has new, random weights.

    A key that transformers would ignore is ignored here too, with a warning. An unknown model type or scaling key is
    an error.

    Args:
        config: the content of `config.json`, or `model.config.to_dict()`.
        part: `"encoder"` or `"decoder"`, for a model that has both.
        layer_type: `"full_attention"` or `"sliding_attention"`, for a model that gives each its own base.

    Examples:
        >>> from_config({"model_type": "gpt_neox", "hidden_size": 512, "num_attention_heads": 8, "rotary_pct": 0.25})
        Rotary(head_dim=64, rotary_dim=16)
    """
    encoding = _choose(describe(config), part, layer_type).encoding
    if any(weight.is_meta for weight in encoding.parameters()):
        encoding.to_empty(device=torch.get_default_device()).reset_parameters()
    return encoding


def load(model: str | os.PathLike[str], *, part: str | None = None, layer_type: str | None = None) -> Encoding:
    """The encoding of a model on the hub or in a folder, with its learned weights in the dtype that they were saved in.

    Only the tensors needed are read. A stored sinusoid comes back as the exact formula, or as `Learned` if training has
    changed it. `part` and `layer_type` are as in `from_config`.

    Examples:
        >>> load("distilbert/distilgpt2")  # doctest: +SKIP
        Learned(max_length=1024, dim=768)
    """
    checkpoint = Checkpoint(model)
    return _choose(with_weights(describe_checkpoint(checkpoint), checkpoint), part, layer_type).encoding


def describe(config: Config) -> Model:
    model_type, config = text_config(config)
    family = FAMILIES[model_type]
    for key, value in family.requires.items():
        if (found := _lookup(config, key, value)) != value:
            raise ValueError(f"{key}={found!r} is another scheme than transformers runs for {model_type}: {value!r}")
    notes = [
        f"transformers ignores {key}={found!r} and uses {value!r}"
        for key, value in family.ignores.items()
        if (found := _lookup(config, key, value)) != value
    ]
    read = set(family.ignores).union(*(rope.top_level_keys(r) for r in family.parts.values() if isinstance(r, Rope)))
    notes += [
        f"transformers ignores {key}={value!r}, which {model_type} does not read"
        for key, value in config.items()
        if value and key not in read and rope.is_position_key(str(key))
    ]
    parts = {name: _part(config, family, row, notes) for name, row in family.parts.items()}
    return Model(model_type, family, config, parts, list(dict.fromkeys(notes)))


def describe_checkpoint(checkpoint: Checkpoint) -> Model:
    try:
        return describe(checkpoint.config)
    except (ValueError, TypeError) as error:
        raise type(error)(f"{CONFIG} of {checkpoint.name}: {error}") from None


def text_config(config: Config) -> tuple[str, Any]:
    """The type of the model that has the positions, and its own config."""
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a dict, but got {checks.describe(config)}; pass config.to_dict()")
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise ValueError("the config has no model_type, and the meaning of its other keys depends on that; add it")
    if model_type not in WRAPPERS:
        return checks.choice("model_type", model_type, sorted({*FAMILIES, *WRAPPERS})), config
    inner = config.get("text_config")
    if not isinstance(inner, Mapping):
        raise ValueError(f"a {model_type} config needs a text_config object, but has {checks.describe(inner)}")
    return checks.choice("text model_type", inner.get("model_type", WRAPPERS[model_type]), sorted(FAMILIES)), inner


def with_weights(model: Model, checkpoint: Checkpoint) -> Model:
    """Read each part's table. A part whose table was not saved, as an encoder's decoder, is dropped."""
    parts, notes, absent = {}, list(model.warnings), ""
    for name, part in model.parts.items():
        formula = isinstance(part.encoding, Sinusoidal)
        if isinstance(part.row, (Rope, Slopes)) or (formula and not checkpoint.has_weights):
            parts[name] = part
        elif tensor := checkpoint.find(part.row.tensor):
            parts[name] = _filled(part, tensor, checkpoint)
            if formula and isinstance(parts[name].encoding, Learned):
                notes.append(f"the config describes a sinusoid, but {tensor} holds other numbers, which are used")
        elif formula:
            parts[name] = part
        else:
            absent = part.row.tensor
    if not parts:
        raise ValueError(f"{checkpoint.name} has no tensor {absent}; are these the weights of a {model.model_type}?")
    return replace(model, parts=parts, warnings=notes)


def pair(config: Config, key: str, default: int) -> tuple[int, int]:
    """A size in pixels, given as one number or as height and width."""
    value = config.get(key, default)
    height, width = value if isinstance(value, (list, tuple)) and len(value) == 2 else (value, value)
    return checks.integer(key, height, 1), checks.integer(key, width, 1)


def _part(config: Config, family: Family, row: Scheme, notes: list[str]) -> Part:
    key = family.trained_key
    trained = Key(key, None).read(config) if key and config.get(key) else None
    match row:
        case Rope():
            found = rope.read(config, row)
            notes += found.warnings
            return Part(row, found.rotary, found.length, found.trained_length)
        case Table():
            reserved = row.pad.read(config, 0) + 1 if row.pad else 0
            length, dim = row.length.read(config, reserved + 1) - reserved, row.width.read(config)
            if row.sinusoid and (row.sinusoid_key is None or config.get(row.sinusoid_key)):
                return Part(row, Sinusoidal.preset(row.sinusoid, dim), length, length)
            return Part(row, Learned(length, dim, start=reserved + row.extra_rows, device="meta"), length, length)
        case Grid():
            size, patch = pair(config, "image_size", 224), pair(config, "patch_size", row.patch)
            shape = size[0] // patch[0], size[1] // patch[1]
            grid = LearnedGrid(shape, row.width.read(config), prefix_tokens=row.prefix_tokens, device="meta")
            return Part(row, grid, image_size=size)
        case Slopes():
            limit = row.length.read(config) if row.length else None
            return Part(row, ALiBi(row.heads.read(config)), limit, limit or trained)
        case Buckets():
            bias = T5Bias(
                row.heads.read(config),
                num_buckets=Key("relative_attention_num_buckets", 32).read(config),
                max_distance=Key("relative_attention_max_distance", 128).read(config),
                bidirectional=row.bidirectional,
                device="meta",
            )
            return Part(row, bias, None, trained)


def _filled(part: Part, name: str, checkpoint: Checkpoint) -> Part:
    encoding: Any = part.encoding
    stored = checks.floats(name, checkpoint.tensor(name))
    shape = (part.length, encoding.dim) if isinstance(encoding, Sinusoidal) else tuple(encoding.weight.shape)
    if tuple(stored.shape) not in (shape, (1, *shape)):
        raise ValueError(
            f"{name} of {checkpoint.name} has shape {tuple(stored.shape)}, but its config asks for {shape}; "
            "put the config back as it was, and use posenc extend to change the size"
        )
    stored = stored.reshape(-1, stored.shape[-1])
    if not isinstance(encoding, Sinusoidal):
        encoding.weight = nn.Parameter(stored)
    elif min(stored.shape) < 4 or not _holds(stored, encoding):
        encoding = Learned.from_weight(stored)
    return replace(part, encoding=encoding, tensor=name, stored=stored)


def _holds(table: Tensor, waves: Sinusoidal) -> bool:
    found = identify(table)
    distance = float((waves.table(len(table), dtype=torch.float64, device="cpu") - table).abs().max())
    return found.is_sinusoid and math.isclose(distance, found.residual)


def _choose(model: Model, part: str | None, layer_type: str | None) -> Part:
    for message in model.warnings:
        warnings.warn(message, stacklevel=3)
    names = [name for name in model.parts if name]
    given = {"part": part, "layer_type": layer_type}
    option = "layer_type" if rope.LAYER_TYPES[0] in names else "part"
    chosen = given.pop(option) if names else None
    if layer_type in (model.config.get("layer_types") or ()):  # its types of layer rotate alike
        given.pop("layer_type", None)
    for name, value in given.items():
        if value is not None:
            raise ValueError(f"this {model.model_type} has no {name} {value!r}; leave {name} out")
    if chosen is None and len(names) > 1:
        raise ValueError(
            f"{model.model_type} has several encodings; pass {' or '.join(f'{option}={n!r}' for n in names)}"
        )
    return next(iter(model.parts.values())) if chosen is None else model.parts[checks.choice(option, chosen, names)]


def _lookup(config: Config, dotted: str, default: Any) -> Any:
    found: Any = config
    for key in dotted.split("."):
        found = found.get(key) if isinstance(found, Mapping) else None
    return default if found is None else found

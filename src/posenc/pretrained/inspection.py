"""What a checkpoint does about positions, and what in it disagrees."""

import dataclasses
import inspect as signatures
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from posenc import ALiBi, Encoding, Learned, LearnedGrid, Rotary, Sinusoidal, T5Bias
from posenc._progress import ProgressCallback, silent
from posenc.pretrained import limits
from posenc.pretrained.checkpoint import Checkpoint
from posenc.pretrained.families import Table
from posenc.pretrained.parts import Model, Part, describe_checkpoint, with_weights
from posenc.pretrained.tables import Identity, first_untrained, identify

#: The name of each scheme, and the attributes that describe it.
_SCHEMES: dict[type, tuple[str, tuple[str, ...]]] = {
    Rotary: ("rotary", ("head_dim", "rotary_dim", "base", "layout", "scaling", "attention_factor")),
    Learned: ("learned", ("max_length", "dim", "start")),
    LearnedGrid: ("learned grid", ("shape", "dim", "prefix_tokens")),
    Sinusoidal: ("sinusoidal", ("dim", "base", "layout", "freq_shift")),
    ALiBi: ("alibi", ("num_heads",)),
    T5Bias: ("t5", ("num_heads", "num_buckets", "max_distance", "bidirectional")),
}


@dataclass(frozen=True)
class Finding:
    """One encoding of a model.

    Attributes:
        name: the part or type of layer, or `""` for a model with one encoding.
        length: the longest input that the config provides for; None for images, and where there is no limit.
        hard_limit: whether a longer input fails, and does not just score worse.
        trained_length: the length before any scaling, where the config tells.
        python: an expression that builds the encoding, with random weights if it has any.
        table: what the stored table is, for models that add one to their tokens.
    """

    name: str
    scheme: str
    settings: dict[str, Any]
    length: int | None
    hard_limit: bool
    trained_length: int | None
    image_size: tuple[int, int] | None
    python: str
    table: Identity | None
    encoding: Encoding


@dataclass(frozen=True)
class Inspection:
    """What `inspect` found."""

    model: str
    model_type: str
    parts: list[Finding]
    warnings: list[str]


def inspect(model: str | os.PathLike[str], *, report: ProgressCallback = silent) -> Inspection:
    """Describe each of a model's encodings, and warn of what would mislead whoever runs it.

    It reads the configs and the position tables, and builds no model.

    Examples:
        >>> [str(part.table) for part in inspect("openai/whisper-tiny").parts]  # doctest: +SKIP
        ['whisper, rounded to float16 (residual 2.4e-04)', 'learned']
    """
    checkpoint = Checkpoint(model, report)
    found, warnings = describe_checkpoint(checkpoint), []
    if checkpoint.has_weights:
        found = with_weights(found, checkpoint)
    elif any(hasattr(part.row, "tensor") for part in found.parts.values()):
        warnings.append("there are no safetensors weights, so the table was not examined")
    if checkpoint.config.get("auto_map"):
        warnings.append("the config names code of its own in auto_map; this describes what transformers itself runs")
    warnings += [*found.warnings, *_disagreements(found, checkpoint), *_untrained(found)]
    parts = [_finding(name, part) for name, part in found.parts.items()]
    return Inspection(checkpoint.name, found.model_type, parts, warnings)


def python_for(encoding: Encoding) -> str:
    rule = encoding.scaling if isinstance(encoding, Rotary) else None
    if rule is None:
        return f"posenc.{encoding!r}"
    return f"posenc.{encoding!r}".replace(repr(rule), f"posenc.scaling.{_brief(rule)}")


def _brief(rule: Any) -> str:
    """The rule's repr without its defaults."""
    parameters = signatures.signature(type(rule)).parameters
    changed = {name: value for name, value in dataclasses.asdict(rule).items() if value != parameters[name].default}
    return f"{type(rule).__name__}({', '.join(f'{name}={value!r}' for name, value in changed.items())})"


def _finding(name: str, part: Part) -> Finding:
    scheme, attributes = _SCHEMES[type(part.encoding)]
    settings = {attribute: getattr(part.encoding, attribute) for attribute in attributes}
    if settings.get("scaling") is not None:
        settings["scaling"] = type(settings["scaling"]).__name__
    table = None
    if isinstance(part.row, Table) and part.stored is not None and min(part.stored.shape) >= 4:
        table = identify(part.stored)
    return Finding(
        name, scheme, settings, part.length, part.has_hard_limit, part.trained_length, part.image_size,
        python_for(part.encoding), table, part.encoding,
    )  # fmt: skip


def _disagreements(model: Model, checkpoint: Checkpoint) -> Iterator[str]:
    if model.text_parts:
        length = model.text_parts[0].length
        for who, where, limit in limits.text_limits(checkpoint):
            if length is not None and limit != length:
                yield f"{who} allows {limit:,} tokens ({where}), but the model has {length:,} positions"
    elif (own := model.image_size) and (given := limits.processed_size(checkpoint)) and own != given:
        yield f"the image processor gives {given[0]} x {given[1]} pixels, but the table is for {own[0]} x {own[1]}"


def _untrained(model: Model) -> Iterator[str]:
    for part in model.parts.values():
        table = part.encoding
        if isinstance(table, Learned) and part.stored is not None:
            first = first_untrained(part.stored[table.start :])
            if first is not None:
                yield (
                    f"positions {first:,} to {table.max_length - 1:,} of {part.tensor} look untrained: "
                    "neighbouring rows are no more alike than random ones"
                )

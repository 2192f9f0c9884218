"""What a checkpoint does about positions, and what in it disagrees."""

import dataclasses
import inspect as signatures
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from posenc import Encoding
from posenc._progress import ProgressCallback, silent
from posenc.pretrained.describe import methods
from posenc.pretrained.describe.description import Model
from posenc.pretrained.describe.parts import describe_checkpoint, with_weights
from posenc.pretrained.describe.readers import Part
from posenc.pretrained.describe.tables import Identity
from posenc.pretrained.source import capping, limits, record
from posenc.pretrained.source.checkpoint import Checkpoint


@dataclass(frozen=True)
class Finding:
    """One encoding of a model.

    Attributes:
        name: the part or type of layer, or `""` for a model with one encoding.
        length: the longest input that the config provides for; None for a grid, and where there is no limit.
        hard_limit: whether a longer input fails, and does not just score worse.
        trained_length: the length before any scaling, where the config tells.
        python: an expression that builds the encoding, with random weights if it has any.
        table: what the stored table is, for models that add one to their tokens.
        unit: what it counts: `"tokens"`, `"pixels"` or `"frames"`.
        remarks: what else a port of the model must do.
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
    unit: str = "tokens"
    remarks: tuple[str, ...] = ()


@dataclass(frozen=True)
class Inspection:
    """What `inspect` found. `commit` is that of a model on the hub."""

    model: str
    model_type: str
    parts: list[Finding]
    warnings: list[str]
    commit: str | None = None


def inspect(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    report: ProgressCallback = silent,
) -> Inspection:
    """Describe each of a model's encodings, and warn of what would mislead whoever runs it.

    It reads the configs and the weights of the encodings, and builds no model. `revision` and `subfolder` are as in
    `load`.

    Examples:
        >>> [str(part.table) for part in inspect("openai/whisper-tiny").parts]  # doctest: +SKIP
        ['whisper, rounded to float16 (residual 2.4e-04)', 'learned']
    """
    checkpoint = Checkpoint(model, report, revision=revision, subfolder=subfolder)
    found, warnings = describe_checkpoint(checkpoint), []
    if checkpoint.has_weights:
        found = with_weights(found, checkpoint)
    elif any(part.endings for part in found.parts.values()):
        warnings.append("there are no safetensors weights, so the table was not examined")
    if checkpoint.config.get("auto_map"):
        warnings.append("the config names code of its own in auto_map; this describes what transformers itself runs")
    method = record.method_in(checkpoint.config)
    if (recorded := record.summary(checkpoint.config)) and not checkpoint.is_sealed:
        warnings.append(f"only pretrained.load_model applies the {recorded} in this config; load it so and save it")
    if recorded and recorded != (method and method.method):
        warnings.append(f"the config records {recorded}, in place of the scaling that is shown")
    warnings += [*found.warnings, *found.undescribed, *_disagreements(found, checkpoint)]
    capped = {part.name for part in found.text_parts if method and part.can_cap}
    parts = [_finding(part, method if name in capped else None, warnings) for name, part in found.parts.items()]
    return Inspection(checkpoint.name, found.model_type, parts, warnings, checkpoint.commit)


def python_for(encoding: Encoding, method: capping.Capping | None = None) -> str:
    """With a method round it, where an encoding can express that."""
    python, rule = f"posenc.{type(encoding).__name__}({encoding.extra_repr()})", getattr(encoding, "scaling", None)
    if rule is not None:
        python = python.replace(repr(rule), f"posenc.scaling.{_brief(rule)}")
    if method is not None and (capped := method.around(encoding)) is not None:
        return f"posenc.{type(capped).__name__}({python}, {capped.extra_repr()})"
    return python


def _brief(rule: Any) -> str:
    """The rule's repr without its defaults."""
    parameters = signatures.signature(type(rule)).parameters
    changed = {name: value for name, value in dataclasses.asdict(rule).items() if value != parameters[name].default}
    return f"{type(rule).__name__}({', '.join(f'{name}={value!r}' for name, value in changed.items())})"


def _finding(part: Part, method: capping.Capping | None, warnings: list[str]) -> Finding:
    settings = {attribute: getattr(part.encoding, attribute) for attribute in part.shown}
    if part.rule is not None:
        settings["scaling"] = part.rule
    table, faults = part.reader.examined(part)
    warnings += faults
    finding = Finding(
        part.name, part.scheme, settings, part.length, part.hard_limit, part.trained_length, part.image_size,
        python_for(part.encoding, method), table, part.encoding, part.unit, part.remarks,
    )  # fmt: skip
    if method is None:
        return finding
    given = ", ".join(f"{name}={value}" for name, value in method.settings().items() if name != "method")
    return dataclasses.replace(
        finding,
        length=max(part.length or 0, method.length or 0),
        hard_limit=False,
        encoding=method.around(part.encoding) or part.encoding,
        remarks=(*part.remarks, f"its attention is {method.method} ({given})"),
    )


def _disagreements(model: Model, checkpoint: Checkpoint) -> Iterator[str]:
    if model.text_parts:
        length = methods.length_of(model, checkpoint.config)
        for who, where, limit in limits.text_limits(checkpoint):
            if length is not None and limit != length:
                yield f"{who} allows {limit:,} tokens ({where}), but the model has {length:,} positions"
    elif (own := model.image_size) and (given := limits.processed_size(checkpoint)) and own != given:
        yield f"the image processor gives {given[0]} x {given[1]} pixels, but the table is for {own[0]} x {own[1]}"

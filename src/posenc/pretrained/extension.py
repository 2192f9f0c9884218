"""Writing a checkpoint that takes longer text or larger images, and proving that it does."""

import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from posenc import _extras, _files, checks
from posenc._progress import ProgressCallback, silent
from posenc.pretrained import engines, limits, methods, verification
from posenc.pretrained.checkpoint import CONFIG, INDEX, Checkpoint
from posenc.pretrained.description import Model, describe, settings_of, warnings_of
from posenc.pretrained.engines import Verdict
from posenc.pretrained.inspection import python_for
from posenc.pretrained.kinds import EXTRAPOLATE, Change, Request
from posenc.pretrained.parts import describe_checkpoint, with_weights

_CAUTIONS = {
    "extrapolate": "only the limits have moved, and the model has never seen the new positions; measure the result",
    "interpolate": "every position has moved, so short inputs change too; measure the result, and fine-tune it",
    "append": "the new rows are untrained, so inputs past the old length need fine-tuning; shorter ones are unchanged",
}


@dataclass(frozen=True)
class Extension:
    """What `extend` wrote.

    Attributes:
        before: the old length in tokens, or image height in pixels; None if the model had no limit.
        after: the new one.
        encodings: for each part, the Python that builds its new encoding.
        changed: the files that differ from the source's.
        left_out: the source's files that were not copied, such as weights in other formats.
        proof: how the result was run; None if `check` was off.
        commit: that of a source on the hub.
        engines: whether each program that serves models will honour the result.
    """

    model: str
    output: Path
    method: str
    before: int | None
    after: int
    encodings: dict[str, str]
    changed: list[str]
    left_out: list[str]
    proof: str | None
    notes: list[str]
    commit: str | None = None
    engines: list[Verdict] = field(default_factory=list)


def extend(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    length: int | None = None,
    image_size: int | None = None,
    method: str | None = None,
    replace_scaling: bool = False,
    trained_length: int | None = None,
    check: bool = True,
    device: str | torch.device = "cpu",
    engine: str | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    report: ProgressCallback = silent,
) -> Extension:
    """Write a copy of a model that takes `length` tokens or `image_size` pixels, and that plain transformers loads.

    The folder `output` must not exist. It appears only once the copy has been reloaded and run at the new size.

    Args:
        method: `"yarn"` (the default), `"linear"`, `"ntk"`, `"dynamic"` or `"llama3"` for a rotary model;
            `"interpolate"` (the default) or `"append"` for a learned table; `"extrapolate"` only raises the limits.
        replace_scaling: allow a rule that the model already has to be replaced.
        trained_length: the length to scale from, where the config does not tell the truth about it.
        check: run the result. Turn it off only for a model too large to run here.
        device: where to run it.
        engine: write what `"vllm"`, `"sglang"`, `"llama.cpp"`, `"mlx-lm"`, `"transformers"` or `"transformers-4"`
            needs, and refuse unless it is known to honour the result.
        revision: as in `load`, and so is `subfolder`.

    Examples:
        >>> extend("distilbert/distilgpt2", "distilgpt2-2k", length=2048).proof  # doctest: +SKIP
        'reloaded as GPT2LMHeadModel and run on 2,048 tokens; its weights loaded, with the intended table'
    """
    if (length is None) == (image_size is None):
        raise ValueError("give either length=, in tokens, or image_size=, in pixels")
    size = checks.integer("length" if image_size is None else "image_size", length or image_size or 0, 1, 2**31)
    output = Path(output).expanduser()
    _files.check_new_folder(output)
    if check:
        _extras.require("transformers")
        device = checks.device(device)
    source = Checkpoint(model, report, revision=revision, subfolder=subfolder)
    if source.folder is not None and source.folder.resolve() in output.resolve().parents:
        raise ValueError(f"{output} is inside the source, which must stay as it is; choose a folder outside it")
    found = with_weights(describe_checkpoint(source), source)
    _check_input(found, source, takes_text=image_size is None)
    method = methods.check_method(found, method)
    methods.check_trained_length(found, trained_length)

    if found.text_parts:
        before = found.text_parts[0].length
        _check_length(found, size, method, replace_scaling, trained_length)
        documents = limits.with_length(source, before, size)
    else:
        before = found.image_size and found.image_size[0]
        documents = limits.with_image_size(source, size)
    change = methods.lengthen(found, source.config, Request(method, size, trained_length))
    notes = [*warnings_of(found.main), *change.notes, *_notes(found, source, method)]
    settings = settings_of(found.main, change.config)
    if engine is not None:
        notes += engines.prepare(engine, found.main.model_type, method, settings, size)
    verdicts = engines.verdicts(found.main.model_type, settings, size, is_native=check or found.family.native)
    # The code that auto_map names is not copied.
    documents[CONFIG] = {key: value for key, value in change.config.items() if key != "auto_map"}

    source.fetch()
    with _files.atomic_folder(output) as partial:
        changed = _write(source, partial, documents, change, report)
        ran = verification.run(partial, size, torch.device(device), report) if check else None
    names = {part.name for part in found.main.parts}
    encodings = {p.name: python_for(p.encoding) for p in describe(change.config).main.parts if p.name in names}
    left_out = sorted(set(source.files) - set(source.standard_files()))
    return Extension(
        source.name, output, method, before, size, encodings, changed, left_out, ran, notes, source.commit, verdicts
    )


def _check_input(model: Model, source: Checkpoint, takes_text: bool) -> None:
    if not methods.growing_parts(model):
        raise ValueError(f"{source.name} is only an audio encoder, and extend takes models of text or images")
    if bool(model.text_parts) != takes_text:
        wanted = "text, so give length=" if model.text_parts else "images, so give image_size="
        raise ValueError(f"{source.name} takes {wanted}")
    if not takes_text and model.family.towers:
        raise ValueError(
            f"{source.name} has more than its image encoder, and the rest may depend on the size of images"
        )
    if model.family.flat_is_old and not model.main.path:
        raise ValueError(f"transformers 5 ignores the settings of {source.name}; move them into a text_config object")
    if not model.family.native and source.config.get("auto_map"):
        raise ValueError(
            f"{source.name} needs the code that auto_map names, which extend neither copies nor runs; "
            "use a copy with a model_type that transformers has"
        )


def _check_length(model: Model, length: int, method: str, replace_scaling: bool, trained_length: int | None) -> None:
    part = model.text_parts[0]
    rule, scales = part.rule, method != EXTRAPOLATE and EXTRAPOLATE in methods.methods_for(model)
    least = (trained_length or part.trained_length) if scales and (replace_scaling or not rule) else part.length
    if least is not None and length <= least:
        raise ValueError(f"the model already takes {least:,} tokens; give length= a larger number")
    if rule and scales and not replace_scaling:
        raise ValueError(
            f"the model already scales its positions by {rule}, and was probably trained so; pass replace_scaling=True "
            f"to put {method} in its place, or method='extrapolate' to keep it"
        )


def _notes(model: Model, source: Checkpoint, method: str) -> Iterator[str]:
    if method in _CAUTIONS and model.text_parts:
        yield _CAUTIONS[method]
    if 0 < len(model.text_parts) < len(model.main.parts):
        yield "only the decoder is longer: the encoder takes as much audio as before"
    if len(model.towers) > 1:
        yield f"only the {model.main.name or 'outer'} model is longer"
    if source.config.get("auto_map"):
        yield "auto_map is dropped from the config, since the code that it names is not copied"
    if source.cached_only:
        yield "the hub was out of reach, so only the files in its cache were copied"


def _write(
    source: Checkpoint, folder: Path, documents: limits.Files, change: Change, report: ProgressCallback
) -> list[str]:
    """Return the names of the files that are not plain copies."""
    tensors, growth = _replacements(source, change)
    rewritten = {source.tensors[name] for name in tensors}
    files = source.standard_files()
    index = source.read_json(INDEX) if INDEX in files else {}
    totals = index.get("metadata")
    if isinstance(totals, dict):
        totals |= {key: totals[key] + extra for key, extra in growth.items() if isinstance(totals.get(key), int)}
        documents = documents | {INDEX: index}
    documents = {file: content for file, content in documents.items() if content != source.read_json(file)}
    changed = sorted({*documents, *rewritten})
    documents.setdefault(CONFIG, source.config)  # written afresh, since transformers fails at a byte order mark

    for done, file in enumerate(files):
        report("writing", done, len(files))
        target = folder / file
        target.parent.mkdir(parents=True, exist_ok=True)
        if file in documents:
            target.write_text(json.dumps(documents[file], indent=2) + "\n", encoding="utf-8")
        elif file in rewritten:
            _write_weights(source, file, target, tensors)
        else:
            shutil.copyfile(source.path(file), target)
    report("writing", len(files), len(files))
    return changed


def _replacements(source: Checkpoint, change: Change) -> tuple[dict[str, Tensor], dict[str, int]]:
    """The new tensors in their stored shapes, and what they add to the totals of an index of shards."""
    tensors, growth = {}, {"total_size": 0, "total_parameters": 0}
    for name, table in change.tables.items():
        new: dict[str, Any] = {name: table}
        # Some checkpoints store an id and a type for each row beside the table, and loaders insist that they agree.
        prefix = name.rpartition("position_embedding")[0]
        beside = {"position_ids": torch.arange(len(table)), "token_type_ids": torch.zeros(len(table))}
        new |= {prefix + key: values for key, values in beside.items() if prefix + key in source.tensors}
        for key, values in new.items():
            old = source.tensor(key)
            tensors[key] = values.reshape((1,) * (old.ndim - values.ndim) + values.shape).to(old.dtype).contiguous()
            growth["total_size"] += tensors[key].nbytes - old.nbytes
            growth["total_parameters"] += values.numel() - old.numel() if key == name else 0
    return tensors, growth


def _write_weights(source: Checkpoint, file: str, target: Path, tensors: dict[str, Tensor]) -> None:
    with source.open(file) as weights:
        names, metadata = weights.keys(), weights.metadata()
        content = {name: tensors[name] if name in tensors else weights.get_tensor(name) for name in names}
    target.touch()
    usual = target.stat().st_mode
    try:
        save_file(content, target, metadata)
    except SafetensorError as error:
        raise OSError(f"cannot write {file}: {error}") from None
    target.chmod(usual)  # safetensors leaves a file that only its owner can read

"""Copying a checkpoint into a new folder, with the files and tensors that a plan changes."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from posenc._progress import ProgressCallback
from posenc.pretrained.describe.readers import Change
from posenc.pretrained.runtime import running
from posenc.pretrained.source import limits, record
from posenc.pretrained.source.checkpoint import CONFIG, INDEX, Checkpoint


def name_tokenizer(source: Checkpoint, documents: limits.Files) -> None:
    """AutoTokenizer also goes by the model's type, which a sealed config hides."""
    if limits.has_tokenizer(source):
        with suppress(ValueError):  # one that cannot be loaded here keeps the class that it names
            name = type(running.load_tokenizer(source.fetch())).__name__
            documents.setdefault(limits.TOKENIZER_CONFIG, {})["tokenizer_class"] = name


def write(
    source: Checkpoint, folder: Path, documents: limits.Files, change: Change, report: ProgressCallback
) -> list[str]:
    """Return the names of the files that are not plain copies."""
    tensors, growth = _replacements(source, change)
    rewritten = {source.tensors[name] for name in tensors}
    files, config = list(dict.fromkeys([*source.standard_files(), *documents])), documents[CONFIG]
    index = source.read_json(INDEX) if INDEX in files else {}
    totals = index.get("metadata")
    if isinstance(totals, dict):
        totals |= {key: totals[key] + extra for key, extra in growth.items() if isinstance(totals.get(key), int)}
        documents = documents | {INDEX: index}
    documents = {file: content for file, content in documents.items() if content != source.read_json(file)}
    changed = [*documents, *rewritten]
    documents[CONFIG] = config  # written afresh, since transformers fails at a byte order mark
    if record.KEY in config:
        (folder / record.CODE_FILE).write_text(record.CODE, encoding="utf-8")
        changed.append(record.CODE_FILE)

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
    return sorted(changed)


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

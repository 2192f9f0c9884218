"""Rows for what a model adds to its embeddings: the operands of a sum that stay the same when the input changes."""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from posenc import Sinusoidal
from posenc.pretrained.describe.readers import Part
from tools.families import patches, tiny
from tools.families.subject import Row, Subject
from tools.families.tiny import Raw, Refusal
from tools.families.tracing import MASKED, close

_UNKNOWN = "it adds something to its tokens that is none of our tables, grids or sinusoids"


def derive(subject: Subject) -> tuple[list[Row], Raw, list[str]]:
    """The rows, the other keys that would change them, and what they leave out."""
    rows, pinned, undescribed = [], {}, []
    found = list(_addends(subject))
    for path, added, is_fixed in found:
        if "input_ids" in subject.inputs or added.shape[0] == tiny.DECODER_TOKENS or not subject.takes_images:
            row = _table(subject, path, added, pinned)
        elif "pixel_position_ids" in subject.inputs:
            row = _axis_tables(subject, added)
        else:
            row = _grid(subject, added, is_fixed, pinned, undescribed)
        if len(found) > 1:
            row["name"] = next(iter(re.findall("encoder|decoder", path)), "")
        if row not in rows:  # some add the same table in every layer
            rows.append(row)
    if len({row.get("name") for row in rows}) < len(rows):
        raise Refusal("it adds several tables to the same tokens")
    return rows, pinned, undescribed


def _addends(subject: Subject) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Where, what as (tokens, width), and which of those tokens are the same for any input."""
    first, second = subject.traces
    attending = {attention.path for attention in first.attentions}
    counts = {attention.q.shape[-2] for attention in first.attentions}
    for (path, turn), operands in first.sums.items():
        others = second.sums.get((path, turn))
        if (
            path in attending
            or others is None
            or any(a.shape != b.shape for a, b in zip(operands, others, strict=True))
        ):
            continue
        same = [torch.equal(a, b) for a, b in zip(operands, others, strict=True)]
        if same.count(True) != 1:
            continue
        added, varying = operands[same.index(True)], same.index(False)
        if added.shape[-1] == 1 or added.min() < MASKED:
            continue
        added = added.flatten(0, -2)
        if "input_ids" in subject.inputs and re.search(r"\.\d+\.", path) and len(added) not in counts:
            continue  # a constant of some layer, with no row for each token
        if not close(added, added[:1].expand_as(added), 1e-6):
            yield path, added, (operands[varying] == others[varying]).flatten(0, -2).all(-1)


def _same_steps(ours: Tensor, theirs: Tensor) -> bool:
    """Up to a row that is added to all, such as that of a token type."""
    return ours.shape == theirs.shape and close(ours - ours[0], theirs - theirs[0], 2e-4)


def _tensors(model: Any) -> dict[str, Tensor]:
    named = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    return {name: tensor for name, tensor in named.items() if tensor.ndim > 1 and tensor.is_floating_point()}


def _source(subject: Subject, path: str, added: Tensor) -> tuple[str, int] | None:
    """The tensor that holds these rows, and where they start in it."""
    tensors = _tensors(subject.model)
    for name in sorted(tensors, key=lambda name: not name.startswith(path)):
        rows = tensors[name].flatten(0, -2)
        for start in range(6):
            if _same_steps(rows[start : start + len(added)], added):
                return name, start
    return None


def _size_keys(subject: Subject, tensor: str) -> tuple[list[str], list[str]]:
    """The keys that change how many rows a tensor has, and those that change its width."""
    before = _tensors(subject.model)[tensor].flatten(0, -2).shape
    found: tuple[list[str], list[str]] = [], []
    for key, value in subject.model.config.to_dict().items():
        is_pair = isinstance(value, (list, tuple)) and "size" in key and all(map(tiny.is_count, value))
        if (tiny.is_count(value) or is_pair) and not re.search("layers?$|_id$|vocab|intermediate|ffn", key):
            with suppress(Exception):  # not every size can be changed alone
                larger = tiny.build(subject.raw | {key: [2 * v for v in value] if is_pair else 2 * value}, "meta")
                after = _tensors(larger)[tensor].flatten(0, -2).shape
                for axis in 0, 1:
                    found[axis].extend([key] * (after[axis] != before[axis]))
    return found


def _width(subject: Subject, keys: list[str], width: int) -> Any:
    keys = [key for key in keys if getattr(subject.model.config, key) == width]
    if len(keys) != 1:
        raise Refusal("no single key of its config gives the width of its table")
    return subject.key(*keys)


def _table(subject: Subject, path: str, added: Tensor, pinned: Raw) -> Row:
    count, width = added.shape
    source = _source(subject, path, added)
    is_text = count in (tiny.TOKENS, tiny.DECODER_TOKENS)
    row: Row = {"kind": "table", "unit": "tokens" if is_text else "frames"}
    presets = ((name, start) for start in range(4) for name in Sinusoidal.PRESETS)
    waves = next(
        (p for p in presets if _same_steps(Sinusoidal.preset(p[0], width, start=p[1]).table(count), added)), None
    )
    if waves is None and source is None:
        raise Refusal(_UNKNOWN)
    start = (waves or source)[1]
    row["sinusoid"] = waves and waves[0]
    if source is None:
        row |= {"width": subject.key("hidden_size", "d_model"), "start": start}
    else:
        tensor = source[0]
        lengths, widths = _size_keys(subject, tensor)
        rows = len(_tensors(subject.model)[tensor].flatten(0, -2))
        fitting = [key for key in lengths if rows - getattr(subject.model.config, key) in (0, start)]
        if len(fitting) != 1:
            raise Refusal("no single key of its config gives the length of its table")
        pinned |= {key: getattr(subject.defaults, key) for key in lengths if key not in fitting}
        row |= {"width": _width(subject, widths, width), "length": subject.key(*fitting)}
        row["tensor"] = subject.ending(tensor) if tensor in subject.saved else None
        row |= _reserved(subject, path, added, start, rows == getattr(subject.model.config, fitting[0]), pinned)
        if waves and is_text:
            with suppress(Exception):
                row["grows"] = bool(subject.changed(**{fitting[0]: 8}).traces)
    (part,) = subject.parts(row)
    if not _same_steps(part.encoding.table(count), added):
        raise Refusal(_UNKNOWN)
    return row


def _reserved(subject: Subject, path: str, added: Tensor, start: int, is_within_length: bool, pinned: Raw) -> Row:
    pad = getattr(subject.model.config, "pad_token_id", None)
    follows_pad = False
    if pad is not None and start == pad + 1:
        other = subject.changed(pad_token_id=pad + 1)
        moved = next(rows for where, rows, _ in _addends(other) if where == path)
        follows_pad = (_source(other, path, moved) or ("", start))[1] != start
    if start and is_within_length:
        return {"pad": subject.key("pad_token_id") if follows_pad else [None, start - 1]}
    if follows_pad:
        pinned["pad_token_id"] = pad
    return {"start": start}


def _axis_tables(subject: Subject, added: Tensor) -> Row:
    columns, rows = subject.inputs["pixel_position_ids"][0].T
    for tensor, stored in _tensors(subject.model).items():
        if stored.ndim != 3 or tensor not in subject.saved:
            continue
        lengths, widths = _size_keys(subject, tensor)
        row: Row = {"kind": "axis_table", "tensor": subject.ending(tensor), "length": subject.key(*lengths)}
        row["width"] = _width(subject, widths, added.shape[1])
        with suppress(ValueError):
            by_column, by_row = (part.stored for part in subject.parts(row))
            if len(lengths) == 1 and _same_steps(by_column[columns] + by_row[rows], added):
                return row
    raise Refusal(_UNKNOWN)


def _grid(subject: Subject, added: Tensor, is_fixed: Tensor, pinned: Raw, undescribed: list[str]) -> Row:
    added = _row_by_row(subject, added)
    source = _source(subject, "", added)
    if source is None or source[0] not in subject.saved:
        raise Refusal(_UNKNOWN)
    tensor, skipped = source
    stored = _tensors(subject.model)[tensor].flatten(0, -2)
    if abs(float(stored.abs().max()) - 1) < 1e-6:
        raise Refusal("it stores a fixed sinusoid for a grid, which no kind reads yet")
    lengths, widths = _size_keys(subject, tensor)
    row: Row = {"kind": "grid", "tensor": subject.ending(tensor), "width": _width(subject, widths, added.shape[1])}
    own = int(is_fixed.sum())
    row["suffix_tokens" if own and not is_fixed[0] else "prefix_tokens"] = own + skipped
    sizes = [
        {key: key for key in ("image_size", "patch_size")},
        *({field: key} for key in lengths for field in ("cells", "side")),
    ]
    for size in sizes:
        tried = row | {field: subject.key(key) for field, key in size.items()}
        with suppress(ValueError, TypeError, AssertionError):
            (part,) = subject.parts(tried)
            if set(size.values()) <= set(lengths) and _same_steps(part.stored[skipped:], added):
                pinned |= {key: getattr(subject.defaults, key) for key in lengths if key not in size.values()}
                return tried | {"block": patches.block_of(subject)} | _resizing(subject, part, skipped, undescribed)
    raise Refusal("its table is not one row for each patch of an image")


def _row_by_row(subject: Subject, added: Tensor) -> Tensor:
    """The patches may come in blocks that are merged later."""
    if "grid_thw" not in subject.inputs or not subject.on_identical_tokens.angles:
        return added
    cells = subject.on_identical_tokens.angles[0].arguments["position_ids"].reshape(len(added), -1)[:, -2:]
    return added[(cells[:, 0] * len(added) + cells[:, 1]).argsort()]


def _resizing(subject: Subject, part: Part, skipped: int, undescribed: list[str]) -> Row:
    """How the model resamples its table, on images that are smaller and larger. Some take only squares."""
    seen = {}
    side = min(getattr(part.encoding, "shape", (8,))) // 4 * 4
    fewer, more = max(side // 2, 2), side + 4  # both even, since patches may come in blocks
    for cells in (fewer, more), (fewer, fewer), (more, more):
        with suppress(Exception):  # it takes no other size
            other = replace(subject, cells=cells)
            seen[cells] = [_row_by_row(other, added) for _, added, _ in _addends(other)]
    if not seen:
        return {}
    for mode, antialias, align_corners in itertools.product(("bicubic", "bilinear"), (False, True), (False, True)):
        options = {"mode": mode, "antialias": antialias, "align_corners": align_corners}
        with suppress(TypeError):  # it is no LearnedGrid
            ours = {cells: part.encoding.resized(cells, **options).weight[skipped:] for cells in seen}
            if all(any(_same_steps(ours[cells], added) for added in seen[cells]) for cells in seen):
                changed = {name: value for name, value in options.items() if value not in ("bicubic", False)}
                return {"resizes": True, "resampling": changed}
    undescribed.append("how it resamples its table for another size of image")
    return {}

"""The row for a rotation by the coordinates of an image's patches."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor

import posenc
from tools.families import tiny
from tools.families.subject import Row, Subject
from tools.families.tiny import Refusal
from tools.families.tracing import turns_like


def derive(subject: Subject) -> Row | None:
    for row in _candidates(subject):
        with suppress(ValueError, TypeError):
            if _matches(subject, row):
                break
    else:
        return None
    if row.get("coordinates") == "grid" and (block := block_of(subject)):
        row |= {"coordinates": "in_blocks", "block": block}
    elif row.get("coordinates") == "dinov3":
        row["registers"] = subject.key("num_register_tokens")
    # Its own module must be seen to follow each key that we read.
    row["base_keys"] = [
        key
        for key, value in {"rope_parameters": {"rope_theta": 777.0}, "rope_theta": 777.0}.items()
        if _follows(subject, row, {key: value})
    ]
    with suppress(Exception):
        row["base"] = float(tiny.config_of(subject.start | {"rope_parameters": {}}).rope_parameters["rope_theta"])
    return row | {"default_base": row["default_base"] if row["default_base"] != row["base"] else None}


def block_of(subject: Subject) -> Any:
    """The key for the side of the blocks in which its patches come; None if they come row by row."""
    if "grid_thw" not in subject.inputs or not subject.on_identical_tokens.angles:
        return None
    _, rows, columns = subject.inputs["grid_thw"][0].tolist()
    given = subject.on_identical_tokens.angles[0].arguments["position_ids"].reshape(rows * columns, -1)[:, -2:]
    if given.equal(posenc.positions.grid(rows, columns)):
        return None
    key = subject.key("spatial_merge_size", "merge_size")
    if key is None or not given.equal(posenc.positions.in_blocks(rows, columns, block=key[1])):
        raise Refusal("its patches come in an order of its own")
    return key


def _follows(subject: Subject, row: Row, changes: dict[str, Any]) -> bool:
    with suppress(Exception):
        return _matches(subject.changed(**changes), row | {"base_keys": list(changes)})
    return False


def _candidates(subject: Subject) -> Iterator[Row]:
    defaults = subject.defaults
    base = (getattr(defaults, "rope_parameters", None) or {}).get("rope_theta") or getattr(defaults, "rope_theta", 1e4)
    row = {
        "kind": "axial",
        "base": float(base),
        "default_base": float(base),
        "heads": subject.key("num_attention_heads", "num_heads"),
    }
    row["width"] = subject.key("embed_dim", "hidden_size")
    if head := subject.key("head_dim"):
        row["head_dim"] = [head[0], getattr(type(defaults), head[0], None)]
        row["head_dim"] = None if isinstance(row["head_dim"][1], property) else row["head_dim"]
    choices = ("half", "interleaved"), ("axial", "alternating"), (None, [1, 0]), ("grid", "dinov3", "llama4_vision")
    for values in itertools.product(*choices):
        yield row | dict(zip(("layout", "assignment", "order", "coordinates"), values, strict=True))
    yield row | {"kind": "axis_rotary"}


def _matches(subject: Subject, row: Row) -> bool:
    positions = _positions(subject, row)
    if not positions:
        return False
    turns = list(zip((part.encoding for part in subject.parts(row)), positions, strict=True))
    count = len(positions[0])
    seen = [a for a in subject.on_identical_tokens.attentions if not a.is_uniform and a.q.shape[-2] == count]
    others = [a for a in subject.on_identical_tokens.attentions if not a.is_uniform and a.q.shape[-2] > count]
    return bool(seen) and not others and all(turns_like(x, *turns) for a in seen for x in (a.q, a.k))


def _positions(subject: Subject, row: Row) -> list[Tensor]:
    """Those of each of the row's parts; none if the model is given others."""
    given = subject.on_identical_tokens.angles[0].arguments.get("position_ids")
    coordinates = row.get("coordinates", "grid")
    is_given = coordinates in ("grid", "in_blocks")
    if is_given != isinstance(given, Tensor):
        return []
    if not is_given:
        config = subject.model.config
        side = config.image_size // config.patch_size
        prefix = {"prefix_tokens": 1 + config.num_register_tokens} if hasattr(config, "num_register_tokens") else {}
        return [getattr(posenc.positions, coordinates)(side, side, **prefix)]
    cells = given.reshape(-1, given.shape[-1])
    if cells.shape[1] != 2:
        return []
    first, second = cells[1]  # the second patch is in the next column
    if row["kind"] == "axis_rotary":
        return list(cells.T) if first > second else []
    return [cells] if second > first else []

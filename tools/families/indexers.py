"""Rotations outside softmax attention, such as that of a sparse indexer, which chooses the keys that attention sees."""

import itertools
import re
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from tools.families import tiny
from tools.families.subject import Row, Subject
from tools.families.tracing import Trace, close, turns_like


def added(subject: Subject, rows: list[Row], trace: Trace) -> list[Row]:
    """The rows, of which one has an indexer if that gives the queries and keys of all the modules so named."""
    paths = [path for path in _rotating_elsewhere(trace) if path.endswith("indexer")]
    width = subject.key("index_head_dim", "indexer_head_dim")
    if not paths or width is None:
        return rows
    is_reordered = all(_reorders(trace, path) for path in paths)
    for (index, row), layout, channels in itertools.product(
        enumerate(rows), ("half", "interleaved"), ("first", "last")
    ):
        tried = row | {"indexer_width": width, "indexer_layout": layout, "indexer_channels": channels}
        with suppress(ValueError, TypeError):
            rotary = subject.parts(tried)[-1].encoding
            if all(_matches(rotary, trace, path) for path in paths) and not (is_reordered and layout != "half"):
                return [
                    *rows[:index],
                    tried | {"indexer_layout": "interleaved"} if is_reordered else tried,
                    *rows[index + 1 :],
                ]
    return rows


def undescribed(subject: Subject, rows: list[Row]) -> list[str]:
    trace, found = subject.on_identical_tokens, set()
    has_indexer = any(row.get("indexer_width") for row in rows)
    for path in _rotating_elsewhere(trace):
        name = re.sub(r"^.*\.\d+\.", "", path)
        if not (has_indexer and path.endswith("indexer")):
            found.add(f"the rotation in {name}")
        elif len(_by_token(trace, path)) < 2:
            found.add(f"the position of the pooled keys in {name}")
    return sorted(found)


def _rotating_elsewhere(trace: Trace) -> list[str]:
    attending = {attention.path for attention in trace.attentions}
    return list(dict.fromkeys(turning.path for turning in trace.turnings if turning.path not in attending))


def _by_token(trace: Trace, path: str) -> list[Tensor]:
    """Those of its queries and keys that have a row for each token."""
    operands = next((found for name, found in trace.products.items() if f"{name}.".startswith(f"{path}.")), ())
    return [x.movedim(x.shape.index(tiny.TOKENS), -2) for x in operands if tiny.TOKENS in x.shape[:-1]]


def _matches(rotary: Any, trace: Trace, path: str) -> bool:
    operands, positions = _by_token(trace, path), trace.positions(tiny.TOKENS, rotary.axes)
    return bool(operands) and all(turns_like(x, (rotary, positions)) for x in operands)


def _reorders(trace: Trace, path: str) -> bool:
    """Whether its function gathers adjacent pairs into halves. That shows in the first token, which does not turn."""
    turning = next(each for each in trace.turnings if each.path == path)
    result = turning.result if isinstance(turning.result, Tensor) else turning.result[0]
    before, after = (torch.nn.functional.normalize(x.flatten(0, -2)[0], dim=0) for x in (turning.arguments[0], result))
    return close(torch.cat((before[0::2], before[1::2])), after)

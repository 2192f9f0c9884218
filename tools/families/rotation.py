"""Rows for a model's rotation, checked on the queries and keys that its attention multiplies."""

import itertools
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from posenc.pretrained.describe.readers.rotary.spec import FRACTION, ORIGINAL
from posenc.pretrained.describe.readers.temperature import STRENGTH
from posenc.pretrained.runtime import rotation
from tools.families import indexers, patches, plain_rotation, tiny, tracing
from tools.families.spellings import Spellings
from tools.families.subject import Row, Subject
from tools.families.tiny import Refusal
from tools.families.tracing import Attention, Trace, close, turns_like

_UNKNOWN = "its queries and keys depend on position in a way that none of our rotations does"


def derive(subject: Subject) -> list[Row]:
    if (plain := plain_rotation.derive(subject)) is not None:
        return [plain]
    if all(attention.is_uniform for attention in subject.on_identical_tokens.attentions):
        if subject.on_identical_tokens.turnings:
            raise Refusal(_UNKNOWN)
        return []
    if not subject.on_identical_tokens.angles:
        raise Refusal(_UNKNOWN)
    module = subject.model.get_submodule(subject.on_identical_tokens.angles[0].path)
    if list(module.parameters()):
        raise Refusal("its frequencies are learned")
    if subject.takes_images:
        if (row := patches.derive(subject)) is None:
            raise Refusal(_UNKNOWN)
        return [row]
    spellings = Spellings(subject, module)
    if (
        subject.key("layer_types")
        and "_" in "".join(spellings.labels)
        and set(spellings.labels) - set(subject.model.config.layer_types)
    ):
        subject = subject.changed(layer_types=spellings.labels[::-1], num_hidden_layers=len(spellings.labels))
        spellings = Spellings(subject, module)
    rows = spellings.rows()
    subject, temperature = _with_temperature(subject)
    rows = _placed(subject, rows, temperature)
    if rows[0].get("fraction") == 1 and "fraction" not in rows[0]["unchecked"]:
        try:
            rows = _placed(
                subject.changed(**spellings.nested({"rope_type": "default", FRACTION: 0.5})), rows, temperature
            )
        except Exception:
            rows = [row | {"unchecked": sorted([*row["unchecked"], "fraction"])} for row in rows]
    if not temperature:
        _check_far(subject)
    layers = getattr(subject.model.config, "num_hidden_layers", 0)
    shared = _patching(subject, rows) | {
        "hybrid": len({a.layer for a in subject.on_identical_tokens.attentions}) < layers and _has_recurrence(subject)
    }
    rows = _with_other_layers(subject, [row | shared for row in rows], temperature)
    return indexers.added(subject, rows, _moved(subject, rows))


def _has_recurrence(subject: Subject) -> bool:
    return any(isinstance(module, torch.nn.Conv1d) for module in subject.model.modules())


def _with_temperature(subject: Subject) -> tuple[Subject, Row | None]:
    """The row of its temperature on queries, and a model in which that starts within a few tokens."""
    if getattr(subject.defaults, "attn_temperature_tuning", False):
        row = {"kind": "unrotated", "strength": subject.key("attn_scale"), "period": subject.key("floor_scale")}
        return subject.changed(floor_scale=4), row
    entry = getattr(subject.defaults, "rope_parameters", None) or {}
    if STRENGTH not in entry:
        return subject, None
    row = {"kind": "temperature", "name": "temperature", "default": {key: entry[key] for key in (STRENGTH, ORIGINAL)}}
    return subject.changed(rope_parameters=entry | {ORIGINAL: 4}), row


def _scattered(positions: Tensor, axes: int) -> Tensor:
    """Far apart, and different on each axis."""
    if not axes:
        return positions * 37 % 1021
    positions = positions[0] if positions.ndim == 3 else positions
    return torch.stack([positions * step % 1021 for step in (37, 101, 59)])


def _moved(subject: Subject, rows: list[Row]) -> Trace:
    move = partial(_scattered, axes=len(rows[0].get("sections", ())))
    return tracing.trace(subject.model, subject.inputs, move, identical_tokens=True)


def _matches(rotary: Any, attention: Attention, trace: Trace, factors: Any = None) -> bool:
    count = attention.q.shape[-2]
    positions = trace.positions(count, rotary.axes)
    if positions is None:
        return False
    q = attention.q if factors is None else attention.q / factors(torch.arange(count))[:, None]
    return all(turns_like(x, (rotary, positions)) for x in (q, attention.k[..., :count, :]))


def _attentions(subject: Subject, trace: Trace) -> list[Attention]:
    """Without those from a decoder to its encoder."""
    return [a for a in trace.attentions if not (a.is_uniform and a.q.shape[-2] != a.k.shape[-2])]


def _placed(subject: Subject, rows: list[Row], temperature: Row | None) -> list[Row]:
    """The rows with the channels and direction that give every layer's queries and keys."""
    trace = _moved(subject, rows)
    factors = subject.parts(temperature)[0].encoding.factors if temperature else None
    turning = [
        a
        for a in _attentions(subject, trace)
        if not a.is_uniform and not (temperature and _has_only_temperature(a, factors))
    ]
    is_reordered = _reorders(trace)
    types = getattr(subject.model.config, "layer_types", None) or ()
    for layout, channels, direction in itertools.product(("half", "interleaved"), ("first", "last"), (1, -1)):
        placed = [
            row
            | {
                "layout": layout,
                "channels": row.get("channels") if row.get("unrotated") else channels,
                "direction": direction,
            }
            for row in rows
        ]
        rotaries = {
            row.get("layer_type"): part.encoding for row in placed for part in subject.parts(row) if part.length
        }
        own = factors if temperature and temperature["kind"] == "temperature" else None
        found = [{label for label, rotary in rotaries.items() if _matches(rotary, a, trace, own)} for a in turning]
        is_typed = all(
            types[a.layer] in labels
            for a, labels in zip(turning, found, strict=True)
            if types and types[a.layer % len(types)] in rotaries
        )
        if found and all(found) and is_typed and set().union(*found) == set(rotaries):
            if is_reordered and layout != "half":
                break
            return [row | {"layout": "interleaved"} for row in placed] if is_reordered else placed
    raise Refusal(_UNKNOWN)


def _has_only_temperature(attention: Attention, factors: Any) -> bool:
    return replace(attention, q=attention.q / factors(torch.arange(attention.q.shape[-2]))[:, None]).is_uniform


def _reorders(trace: Trace) -> bool:
    """Whether attention's function gathers adjacent pairs into halves, so that the weights have the other layout."""
    for turning in trace.turnings:
        x, y = turning.arguments[0], turning.result if isinstance(turning.result, Tensor) else turning.result[0]
        if x.ndim == 4 and x.shape == y.shape and x.shape[-2] == tiny.TOKENS:
            before, after = (torch.nn.functional.normalize(each[..., 0, :], dim=-1) for each in (x, y))
            reaches = any(
                torch.equal(a.q[..., -y.shape[-1] :], y) for a in trace.attentions if a.q.shape[:-1] == y.shape[:-1]
            )
            if close(torch.cat((before[..., 0::2], before[..., 1::2]), -1), after) and (
                reaches or len({each.function for each in trace.turnings}) == 1
            ):
                return True
    return False


def _check_far(subject: Subject) -> None:
    far = {"position_ids": 20_000 * torch.arange(tiny.TOKENS)[None]}
    attentions = []
    with suppress(Exception):  # it may take no positions, or none so far
        attentions = tracing.trace(subject.model, subject.inputs | far, identical_tokens=True).attentions
    for attention in attentions:
        norms = attention.q.norm(dim=-1)
        if not close(norms, norms[..., :1].expand_as(norms)):
            raise Refusal("it scales its queries by their position in a way of its own")


def _with_other_layers(subject: Subject, rows: list[Row], temperature: Row | None) -> list[Row]:
    """Add a row for the layers that do not rotate, and one for a temperature."""
    config = subject.model.config
    attentions = _attentions(subject, _moved(subject, rows))
    factors = subject.parts(temperature)[0].encoding.factors if temperature else None
    still = {a.layer for a in attentions if a.is_uniform or (temperature and _has_only_temperature(a, factors))}
    types = getattr(config, "layer_types", None) or ()
    if temperature and temperature["kind"] == "temperature" and not still:
        return [rows[0] | {"name": "rope"}, temperature]
    if not still:
        return rows
    if subject.key("no_rope_layer_interval") and still == {
        i for i, flag in enumerate(config.no_rope_layers) if not flag
    }:
        layers = {"layers": subject.key("num_hidden_layers"), "interval": subject.key("no_rope_layer_interval")}
        return [rows[0] | {"name": "rope"}, {"kind": "unrotated", "name": "nope"} | (temperature or {}) | layers]
    names = (
        [{types[a.layer] for a in attentions if (a.layer in still) == is_still} for is_still in (False, True)]
        if types
        else [set(), set()]
    )
    if names[1] and names[1] <= {row.get("layer_type") for row in rows if row.get("default_rule", {}) is None}:
        return rows
    if len(rows) > 1 or [len(each) for each in names] != [1, 1] or names[0] == names[1]:
        raise Refusal("some of its layers do not rotate, by a rule that posenc does not know")
    other = {"kind": "unrotated", "name": names[1].pop()}
    with suppress(Exception):
        unwindowed = subject.changed(sliding_window=None, layer_types=[other["name"]] * len(types))
        if not any(attention.is_uniform for attention in unwindowed.on_identical_tokens.attentions):
            other["window"] = subject.key("sliding_window")
    return [rows[0] | {"name": names[0].pop()}, other]


def _patching(subject: Subject, rows: list[Row]) -> Row:
    """The most that `patch` can replace and leave every query and key as it was."""
    before = subject.traces[0].attentions
    only_one = {each.function for each in subject.on_identical_tokens.turnings} == {"apply_rotary_pos_emb"}
    for operands in (2, 1, 0) if only_one else (0,):
        parts = [part for row in rows for part in subject.parts(row | {"operands": operands})]
        try:
            rotation.plan([part for part in parts if part.scheme != "none"], subject.model, None, None)()
            after = tracing.trace(subject.model, subject.inputs).attentions
            if all(close(a.q, b.q, 1e-4) and close(a.k, b.k, 1e-4) for a, b in zip(after, before, strict=True)):
                return {"operands": operands}
        except Exception:
            continue
        finally:
            rotation.undo(subject.model)
    return {"patchable": False}

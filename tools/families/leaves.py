"""The entry of a type that has layers of its own: its rows, and the keys that would give it others."""

import itertools
import re
from typing import Any

from posenc.pretrained.describe.readers import reader_from
from posenc.pretrained.source.keys import is_position_key
from tools.families import biases, rotation, tables, tiny
from tools.families.subject import Row, Subject, compact
from tools.families.tiny import Raw, Refusal
from tools.families.tracing import POSITIONAL

_SWITCH = re.compile(rf"{POSITIONAL.pattern}|alibi|sinusoid|nope|temperature_tuning")
_NUMBER_SWITCH = re.compile("rope|rotary|alibi|nope")
_READ_ANYWAY = ("rope_parameters", "rope_scaling", "max_position_embeddings", "original_max_position_embeddings")
NONE = "no position encoding was seen in its attention or its embeddings"


def derive(start: Raw, towers: tuple[str, ...] = ()) -> dict[str, Any]:
    """`towers` are the paths of the modules that belong to other models."""
    subject = Subject.of(start)
    try:
        entry = _observed(subject, towers)
    except Refusal as refusal:
        if str(refusal) != NONE:
            raise
        entry = {"rows": [], "switches": {}}
    _add_switches(subject, entry, towers)
    if not entry["rows"] and not any(isinstance(rows, list) for _, rows in entry["variants"]):
        raise Refusal(NONE)
    return {name: value for name, value in entry.items() if value}


def _observed(subject: Subject, towers: tuple[str, ...]) -> dict[str, Any]:
    attentions = subject.on_identical_tokens.attentions
    if not attentions or not all(attention.q.any() and attention.k.any() for attention in attentions):
        raise Refusal("it has no softmax attention over its tokens that could be observed")
    added, pinned = tables.derive(subject)
    turned, biased = rotation.derive(subject), biases.derive(subject)
    rows = [*turned, *added, *biased]
    if bool(turned) + bool(added) + bool(biased) > 1:
        names = dict.fromkeys(("rotary", "axial", "axis_rotary"), "rope")
        names |= dict.fromkeys(("table", "grid", "axis_table"), "table")
        rows = [row | {"name": row.get("name") or names.get(row["kind"], "")} for row in rows]
    is_causal = (
        "input_ids" in subject.inputs
        and all(attention.is_causal for attention in attentions)
        and re.search(r"class \w+(ForCausalLM|LMHeadModel|ForConditionalGeneration)\(", tiny.source_of(subject.model))
    )
    claimed = {part.tensor for row in rows for part in subject.parts(row)}
    others = [
        name
        for name, tensor in subject.model.state_dict().items()
        if POSITIONAL.search(name) and tensor.is_floating_point() and "inv_freq" not in name
        if name not in claimed and not name.startswith(towers or "\0")
    ]
    others = sorted({re.sub(r"^.*\.\d+\.|\.(weight|bias)$", "", name) for name in others})
    if others and not turned:
        raise Refusal(f"its {others[0]} is about positions, and no kind reads it")
    if not rows and not is_causal:
        raise Refusal(NONE)
    rows = [compact(row) for row in rows or [{"kind": "unrotated"}]]
    return {"rows": rows, "causal": bool(is_causal), "switches": pinned, "undescribed": others}


def _add_switches(subject: Subject, entry: dict[str, Any], towers: tuple[str, ...]) -> None:
    read = set(_READ_ANYWAY).union(*(reader_from(row).keys() for row in entry["rows"]))
    code = tiny.source_of(subject.model)
    settings = {key: value for key, value in subject.defaults.to_dict().items() if _SWITCH.search(key)}
    variants, entry["harmless"] = [], []
    for key, usual in settings.items():
        if key in read or key in subject.defaults.sub_configs:
            continue
        is_used = re.search(rf"""(\.|["']){key}\b""", code)
        tried = [
            ({key: value}, _variant(subject, {key: value}, entry, towers))
            for value in _others(key, usual, code)
            if is_used
        ]
        is_number = type(usual) in (int, float) and not _NUMBER_SWITCH.search(key)
        if not is_used or is_number or (isinstance(usual, bool) and tried[0][1] == entry["rows"]):
            entry["harmless"] += [key] * (is_position_key(key) and bool(is_used or usual))
        else:
            entry["switches"][key] = usual
            variants += tried
    flags = [when for when, rows in variants if isinstance(rows, list) and type(*when.values()) is bool]
    for first, second in itertools.combinations(flags[:3], 2):
        variants.append((first | second, _variant(subject, first | second, entry, towers)))
    entry["variants"] = [[when, rows] for when, rows in variants]


def _others(key: str, usual: Any, code: str) -> list[Any]:
    """The other values that the model's code looks for."""
    if isinstance(usual, bool):
        return [not usual]
    compared = re.findall(rf"{key} (?:==|!=|in|not in) ([^:\n]*)", code)
    return sorted({value for text in compared for value in re.findall(r'"(\w+)"', text)} - {str(usual)})


def _variant(subject: Subject, changes: Raw, entry: dict[str, Any], towers: tuple[str, ...]) -> list[Row] | str:
    try:
        found = _observed(Subject.of(subject.start | changes), towers)
    except Refusal as refusal:
        return str(refusal)
    entry["switches"] |= found["switches"]
    if "sinusoid" in (key := next(iter(changes))):
        return [row | {"sinusoid_key": key} if "sinusoid" in row else row for row in found["rows"]]
    return found["rows"]

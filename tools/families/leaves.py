"""The entry of a type that has layers of its own: its rows, and the keys that would give it others."""

import itertools
import re
from typing import Any

from posenc.pretrained.describe.readers import reader_from
from posenc.pretrained.source.keys import is_position_key
from posenc.pretrained.source.weight_names import names_ending
from tools.families import biases, content, indexers, rotation, tables, tiny
from tools.families.subject import Row, Subject, compact
from tools.families.tiny import Raw, Refusal
from tools.families.tracing import POSITIONAL

_SWITCH = re.compile(rf"{POSITIONAL.pattern}|alibi|sinusoid|absolute|nope|temperature_tuning|encoder_attention_type")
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
    added, pinned, undescribed = tables.derive(subject)
    turned, by_content = rotation.derive(subject), content.derive(subject)
    biased = [] if by_content else biases.derive(subject)  # those rows give all of the scores
    rows = [*turned, *added, *biased, *by_content]
    if sum(map(bool, (turned, added, biased, by_content))) > 1:
        names = dict.fromkeys(("rotary", "axial", "axis_rotary"), "rope")
        names |= dict.fromkeys(("table", "grid", "axis_table"), "table")
        rows = [row | {"name": row.get("name") or names.get(row["kind"], "")} for row in rows]
    is_causal = (
        "input_ids" in subject.inputs
        and all(attention.is_causal for attention in attentions)
        and re.search(r"class \w+(ForCausalLM|LMHeadModel|ForConditionalGeneration)\(", tiny.source_of(subject.model))
    )
    others = _unclaimed(subject, rows, towers)
    if others and not turned:
        raise Refusal(f"its {others[0]} is about positions, and no kind reads it")
    if not rows and not is_causal:
        raise Refusal(NONE)
    rows = [compact(row) for row in rows or [{"kind": "unrotated"}]]
    undescribed += [*others, *indexers.undescribed(subject, rows), *_convolutions(subject)]
    return {
        "rows": rows,
        "causal": bool(is_causal),
        "switches": pinned,
        "undescribed": list(dict.fromkeys(undescribed)),
    }


def _unclaimed(subject: Subject, rows: list[Row], towers: tuple[str, ...]) -> list[str]:
    """The tensors that are named after positions, and that the model uses but no row reads."""
    endings = tuple(ending for row in rows for part in subject.parts(row) for ending in part.endings)
    code = tiny.source_of(subject.model)
    mixers = [row["mixes"].partition(".")[0] for row in rows if "mixes" in row]  # which the row's remark names
    names = [
        name
        for name, tensor in subject.model.state_dict().items()
        if POSITIONAL.search(name) and tensor.is_floating_point() and "inv_freq" not in name
        if not any(names_ending([subject.saved.get(name, name)], ending) for ending in endings)
        if not name.startswith(towers or "\0") and not set(mixers) & set(name.split("."))
        if not (".pos_conv_embed." in name and code.count("self.pos_conv_embed") == 1)  # it is built and never called
    ]
    return sorted({_short(name) for name in names})


def _convolutions(subject: Subject) -> list[str]:
    """Those inside attention, which tell it of the order of near tokens."""
    trace = subject.on_identical_tokens
    attending = tuple(f"{attention.path}." for attention in trace.attentions)
    return sorted({f"the convolution {_short(path)}" for path in trace.convolutions if path.startswith(attending)})


def _short(name: str) -> str:
    return re.sub(r"^.*\.\d+\.|\.(weight|bias)$", "", name)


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
    readers = [reader_from(row) for _, rows in variants if isinstance(rows, list) for row in rows]
    for key in sorted(entry["switches"].keys() & set().union(*(reader.keys() for reader in readers))):
        del entry["switches"][key]  # it only matters to a variant, which reads it
        entry["harmless"].append(key)
    entry["variants"] = [[when, rows] for when, rows in variants]


def _others(key: str, usual: Any, code: str) -> list[Any]:
    """The other values that the model's code looks for."""
    if isinstance(usual, bool):
        return [not usual]
    compared = re.findall(rf"{key} (?:==|!=|in|not in) ([^:\n]*)", code)
    return sorted({value for text in compared for value in re.findall(r'"([\w-]+)"', text)} - {str(usual)})


def _variant(subject: Subject, changes: Raw, entry: dict[str, Any], towers: tuple[str, ...]) -> list[Row] | str:
    try:
        found = _observed(Subject.of(subject.start | changes), towers)
    except Refusal as refusal:
        return str(refusal)
    entry["switches"] |= found["switches"]
    if "sinusoid" in (key := next(iter(changes))):
        return [row | {"sinusoid_key": key} if "sinusoid" in row else row for row in found["rows"]]
    return found["rows"]

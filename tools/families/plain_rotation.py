"""The row for a rotation in a type that has neither `rope_parameters` nor `rotary_dim`."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch

from tools.families.subject import Row, Subject
from tools.families.tracing import close, turns_like

_BEFORE = "it turns the input of the query and key projections, cut into heads, and not their output"


def derive(subject: Subject) -> Row | None:
    if subject.key("rope_parameters", "rotary_dim") or subject.takes_images:
        return None
    trace = subject.on_identical_tokens
    if not trace.angles and all(attention.is_uniform for attention in trace.attentions):
        return None
    for row in _candidates(subject):
        with suppress(ValueError, TypeError):
            key, usual = row["base"][:2]
            subjects = [subject, subject.changed(**{key: type(usual)(777)})] if key else [subject]
            if all(_matches(each, row) for each in subjects):
                return row
    return None


def _candidates(subject: Subject) -> Iterator[Row]:
    row = {
        "kind": "plain_rotary",
        "width": subject.key("hidden_size"),
        "heads": subject.key("num_attention_heads"),
        "base": subject.key("rope_theta", "rotary_embedding_base") or [None, 10000.0],
        "length": subject.key("max_position_embeddings"),
        "unit": "tokens" if "input_ids" in subject.inputs else "frames",
        "values": subject.key("rotary_value"),
    }
    stored = {}
    for name in subject.saved:
        saved = subject.ending(name)
        if name.endswith("embed_positions.weight"):
            stored["table"] = saved
        elif name.endswith("inv_freq"):  # with a *, it is saved once or for each layer
            stored["frequencies"] = ".".join(["*", *saved.split(".")[-2:]]) if "*" in saved else saved
    for layout, remark in itertools.product(("half", "interleaved"), (None, _BEFORE)):
        yield row | stored | {"layout": layout, "remark": remark}


def _matches(subject: Subject, row: Row) -> bool:
    (part,) = subject.parts(row)
    if part.remarks:  # the stored frequencies are not those of the config
        return False
    if row.get("remark"):
        return _turns_inputs(subject, part.encoding)
    attentions = subject.on_identical_tokens.attentions
    return all(turns_like(x, (part.encoding, torch.arange(x.shape[-2]))) for a in attentions for x in (a.q, a.k))


def _turns_inputs(subject: Subject, rotary: Any) -> bool:
    """The values' projection gets the same input, unturned."""
    seen: dict[str, list[Any]] = {"linear_q": [], "linear_k": [], "linear_v": []}
    with ExitStack() as stack:
        for path, module in subject.model.named_modules():
            if (inputs := seen.get(path.rpartition(".")[2])) is not None:
                stack.enter_context(module.register_forward_pre_hook(lambda _, args, to=inputs: to.append(args[0])))
        subject.model(**subject.inputs)
    q, k, v = ([x.unflatten(2, (-1, rotary.head_dim)).transpose(1, 2) for x in inputs] for inputs in seen.values())
    return bool(v) and all(close(rotary(plain), x) for turned in (q, k) for x, plain in zip(turned, v, strict=True))

"""Attention of a model that takes one token a call, put together from the steps of its decoding loop."""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from posenc.migrate.probe.attention import Survey, visible
from posenc.migrate.record.events import Arranged, Attention, Site
from posenc.migrate.record.flow import Trace
from posenc.migrate.record.recorder import Recorder

_MOST_STEPS = 32


def stitched(recorder: Recorder, run: Callable[[], Any], survey: Survey) -> list[Attention]:
    """The first steps of each layer, as one call."""
    steps: dict[Any, list[Attention]] = defaultdict(list)

    def keep(attention: Attention, trace: Trace) -> None:
        kept = steps[attention.identity]
        if attention.arranged and attention.arranged.q.shape[1] == 1 and len(kept) < _MOST_STEPS:
            kept.append(replace(attention))
        attention.arranged = None

    with contextlib.suppress(Exception):  # `check_decoding` reports it
        recorder.drive(run, {"substitute": "dense", "projected": survey.short.projected, "on_attention": keep})
    return [_joined(attention, steps[attention.identity]) for attention in survey.short.attentions]


def _joined(whole: Attention, steps: list[Attention]) -> Attention:
    calls = [step.arranged for step in steps if step.arranged]
    counts = [int(visible(call.scores)[0].sum()) for call in calls]
    length = next((index for index, count in enumerate(counts) if count != index + 1), len(counts))
    if length < 2 or whole.arranged is None:
        return whole
    groups = len(whole.arranged.q)
    scores = torch.full((groups, length, length), -torch.inf, device="cpu")
    for index, call in enumerate(calls[:length]):
        scores[:, index, : index + 1] = call.scores[:groups, 0, : index + 1]
    q = torch.cat([call.q[:groups] for call in calls[:length]], 1)
    sites = frozenset(_stacked(site, steps[:length]) for site in steps[0].sites)
    return replace(whole, arranged=Arranged(q, calls[length - 1].k[:groups, :length], scores), sites=sites)


def _stacked(site: Site, steps: list[Attention]) -> Site:
    """The site with its operand at each step."""
    rows = [each.operand for step in steps for each in step.sites if each.order == site.order]
    is_whole = site.kind == "turn" and len(rows) == len(steps) and len({row.shape for row in rows}) == 1
    return replace(site, operand=torch.stack(rows)) if is_whole else site

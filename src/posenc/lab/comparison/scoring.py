"""From a trained model to the records of its run."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

import posenc
from posenc.lab.comparison.records import Run, Settings
from posenc.lab.comparison.schemes import YARN, SchemeSpec, capped, with_yarn
from posenc.lab.comparison.training import History, byte_losses
from posenc.lab.transformer import Transformer

CURVE_POINTS = 100
TABLE_CORNER = 128
BYTES_AT_ONCE = 4096


def score(
    model: Transformer,
    spec: SchemeSpec,
    seed: int,
    history: History,
    held_out: Tensor,
    settings: Settings,
    derived: Sequence[SchemeSpec] = (),
) -> list[Run]:
    """The run of a scheme; and on the same trained weights, one with YaRN for plain rotary and one for each derived."""
    name, trained = spec.scheme.name, model.encoding

    def run(label: str, encoding_for: Callable[[int], posenc.Encoding | None]) -> Run:
        losses: list[float | None] = [None] * len(settings.lengths)
        if history.diverged:
            why = f"training diverged at step {len(history.losses)}; try a lower learning rate"
            return Run(label, seed, tuple(losses), why, ())
        unable, by_position, openings = spec.unable, torch.empty(0), torch.empty(0)
        for index, length in enumerate(spec.lengths):
            model.encoding = (encoding_for(length) or trained).to(held_out.device)
            found = position_losses(model, held_out, length, settings)
            if not found.isfinite().all():
                unable = f"its loss at length {length} is not finite"
                break
            losses[index], by_position = found.mean().item(), found
        if None in losses and (reach := len(by_position)):
            model.encoding = (encoding_for(reach) or trained).to(held_out.device)
            openings = position_losses(model, held_out[:, : reach + 1], reach, settings)
        model.encoding = trained
        return Run(label, seed, tuple(losses), unable, _rounded(by_position), openings=_rounded(openings))

    runs = [
        dataclasses.replace(
            run(name, lambda length: trained),
            curve=_curve(history.losses),
            bytes_per_second=settings.batch_size * settings.length / statistics.median(history.seconds),
            table=_corner(trained, settings.length) if seed == 0 and isinstance(trained, posenc.Learned) else (),
        )
    ]
    if with_yarn(trained, settings.length, settings.length) is not None:
        runs.append(run(name + YARN, lambda length: with_yarn(trained, settings.length, length)))
    for other in derived:
        runs.append(run(other.scheme.name, partial(capped, trained, str(other.method), settings.length)))
    return runs


@torch.no_grad()
def position_losses(model: Transformer, held_out: Tensor, length: int, settings: Settings) -> Tensor:
    """The mean loss at each of `length` positions. Whatever the length, the same bytes are predicted, once each."""
    rows = held_out.unfold(1, length + 1, length).flatten(0, 1)
    batches = rows.split(max(1, BYTES_AT_ONCE // length))
    sums = [byte_losses(model.eval(), batch, settings).sum(0).cpu().double() for batch in batches]
    return torch.stack(sums).sum(0) / len(rows)


def _curve(losses: list[float]) -> tuple[tuple[int, float], ...]:
    finite = list(filter(math.isfinite, losses))
    stride = math.ceil(len(losses) / CURVE_POINTS)
    parts = ((first, finite[first : first + stride]) for first in range(0, len(finite), stride))
    return tuple((first + len(part), round(statistics.fmean(part), 5)) for first, part in parts)


def _corner(learned: posenc.Learned, length: int) -> tuple[tuple[float, ...], ...]:
    table = learned.table(min(length, TABLE_CORNER))[:, :TABLE_CORNER]
    return tuple(map(_rounded, table)) if table.isfinite().all() else ()


def _rounded(values: Tensor) -> tuple[float, ...]:
    return tuple(round(value, 4) for value in values.tolist())

"""From runs to scores over seeds, and to sentences that claim no more than the scores show."""

import dataclasses
import re
import statistics
from collections.abc import Iterator, Sequence

from posenc.lab.comparison.records import MULTIPLES, Comparison, Run, Score
from posenc.lab.comparison.schemes import REROPE, SELF_EXTEND, YARN

#: A rise in nats per byte up to this counts as holding.
HOLDS = 0.05
MANY_PASSES = 10
FEW_HELD_OUT = 10_000


def summarize(comparison: Comparison) -> Comparison:
    names = dict.fromkeys(run.scheme for run in comparison.runs)
    scores = tuple(_over_seeds([run for run in comparison.runs if run.scheme == name]) for name in names)
    leaders = [_leaders(scores, index) for index in range(len(MULTIPLES))]
    winners = tuple(names[0] if len(names) == 1 else None for names in leaders)
    findings = (*_ranking(comparison, leaders), *_reach(scores), *_cautions(comparison))
    return dataclasses.replace(comparison, scores=scores, winners=winners, findings=findings)


def _over_seeds(runs: Sequence[Run]) -> Score:
    means: list[float | None] = []
    spreads: list[float | None] = []
    for column in zip(*(run.losses for run in runs), strict=True):
        whole = None not in column  # a mean over only the seeds that survived would flatter the scheme
        means.append(statistics.fmean(column) if whole else None)
        spreads.append(statistics.stdev(column) if whole and len(column) > 1 else None)
    speeds = [run.bytes_per_second for run in runs if run.bytes_per_second is not None]
    unable = min(runs, key=lambda run: -run.losses.count(None)).unable
    return Score(runs[0].scheme, tuple(means), tuple(spreads), unable, statistics.median(speeds) if speeds else None)


def _leaders(scores: Sequence[Score], index: int) -> list[str]:
    """The lowest scheme and those that it leads by no more than their two spreads; none without spreads or rivals."""
    field = []
    for score in scores:
        mean, spread = score.means[index], score.spreads[index]
        is_plain_rotary = index == 0 and score.scheme.endswith((YARN, REROPE, SELF_EXTEND))
        if mean is not None and spread is not None and not is_plain_rotary:
            field.append((mean, spread, score.scheme))
    if len(field) < 2:
        return []
    best_mean, best_spread, _ = min(field)
    return [name for mean, spread, name in sorted(field) if mean - best_mean <= spread + best_spread]


def _ranking(comparison: Comparison, leaders: Sequence[list[str]]) -> Iterator[str]:
    if comparison.settings.seeds == 1:
        yield "One seed shows no spread, so no winner is named; three seeds would show which differences are noise."
    for multiple, names in zip(MULTIPLES, leaders, strict=True):
        if len(names) == 1:
            yield f"At {multiple}×, {_listed(names)} has the lowest loss, by more than the spread between seeds."
        elif names:
            yield f"At {multiple}× there is no winner: {_listed(names)} are within the spread between seeds."


def _reach(scores: Sequence[Score]) -> Iterator[str]:
    ends = [(score.scheme, score.means[0], score.means[-1]) for score in scores]
    rises = {name: last - first for name, first, last in ends if first is not None and last is not None}
    if steady := [name for name, rise in rises.items() if rise <= HOLDS]:
        yield f"From 1× to {MULTIPLES[-1]}×, the loss holds (rises by {HOLDS} at most) with {_listed(steady)}."
    worse = [f"{name} (+{rises[name]:.3f})" for name in sorted(rises, key=rises.__getitem__) if name not in steady]
    if worse:
        yield f"From 1× to {MULTIPLES[-1]}×, the loss rises with {_listed(worse)}."
    for score in scores:
        if None in score.means:
            yield f"{score.scheme} cannot run at {MULTIPLES[score.means.index(None)]}× or more: {score.unable}."


def _cautions(comparison: Comparison) -> Iterator[str]:
    settings, text = comparison.settings, comparison.text
    passes = settings.steps * settings.batch_size * settings.length / (text.size - text.held_out)
    if passes > MANY_PASSES:
        yield f"Training went over the text {passes:,.0f} times, so the models may have learnt it by heart."
    if text.held_out < FEW_HELD_OUT:
        yield f"Only {text.held_out:,} bytes were scored; the spread between seeds does not include that noise."
    yield (
        f"This is a {settings.num_layers}-layer model of width {settings.dim}, trained for {settings.steps:,} steps on "
        "bytes. A larger one may rank the schemes otherwise, and a loss that holds does not show that distant text is "
        "used."
    )


def _listed(names: Sequence[str]) -> str:
    names = [re.sub(r"^none\b", '"none"', name) for name in names]  # or it reads as "no scheme"
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"

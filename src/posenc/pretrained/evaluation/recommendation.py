"""From the needles that each method found to advice that claims no more than they show."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import mean
from typing import NamedTuple

from posenc.pretrained.evaluation.needles import Probe, Retrieval

_LEVEL = 0.05  # the chance of so large a lead between equal methods, below which it counts
_CLEAR = 0.001  # the same, for giving up on a method before all its needles are asked
_BROKEN = 0.5  # nats per token over the loss of a method that finds most needles, from which none are asked
_COSTLY = 0.1  # nats per token over the baseline's loss


@dataclass(frozen=True)
class Recommendation:
    """What the probe says to do.

    Attributes:
        method: the one to give `extend`; None where none is shown to be better than not extending.
        summary: why, in a sentence or two.
        ranking: the methods of `extend` that were tried, from the most needles to the fewest and then those that
            were dropped; or where the model cannot retrieve, from the lowest loss to the highest.
        replaces_scaling: whether `method` takes the place of a rule that the model has, which `extend` must be told.
    """

    method: str | None
    summary: str
    ranking: list[str]
    replaces_scaling: bool = False


def recommend(
    probe: Probe, found: Mapping[str, Retrieval], losses: Mapping[str, float], baselines: tuple[str, ...]
) -> Recommendation:
    """`baselines` need no extending. The first is the sliding window."""
    by_loss = sorted((name for name in found if name not in baselines), key=losses.__getitem__)
    inside = probe.inside.overall
    if inside.low <= probe.chance:
        summary = (
            f"The model cannot retrieve: even inside its own length it finds {inside.found} of {inside.asked} needles, "
            "which chance explains. Only the loss can rank the methods."
        )
        return Recommendation(None, summary, by_loss)
    ranking = sorted(by_loss, key=lambda name: (-found[name].overall.asked, -found[name].overall.found))
    if not ranking:
        return Recommendation(None, "No method of extending the model was tried.", ranking)

    def count(name: str) -> str:
        return f"{found[name].overall.found} of {found[name].overall.asked}"

    best = ranking[0]
    rival = max((name for name in baselines if name in found), key=lambda name: found[name].overall.rate or 0)
    named = f"the {rival}" if rival == baselines[0] else f"the {rival} model"
    counts = f"{best} finds {count(best)} needles, and {named} {count(rival)}"
    if _leads(found[rival].outcomes, found[best].outcomes):
        return Recommendation(None, f"Do not extend this way: {counts}.", ranking)
    if not _leads(found[best].outcomes, found[rival].outcomes):
        return Recommendation(None, f"The methods cannot be told apart: {counts}. More samples may decide.", ranking)
    summary = f"Use {best}: {counts.replace(best, 'it', 1)}."
    others = [name for name in ranking[1:] if found[name].overall.asked == found[best].overall.asked]
    if level := [name for name in others if not _leads(found[best].outcomes, found[name].outcomes)]:
        summary += f" These samples cannot tell it from {' or '.join(level)}."
    if (cost := losses[best] - losses[baselines[0]]) > _COSTLY:
        summary += f" Its loss is {cost:.2f} above that of the {baselines[0]}."
    return Recommendation(best, summary, ranking)


class Rival(NamedTuple):
    """A method that has been asked for all its needles."""

    outcomes: Sequence[bool]
    loss: float


def is_clearly_behind(rivals: Iterable[Rival], loss: float, outcomes: Sequence[bool]) -> bool:
    """Whether a method with this loss, and these needles so far, has no prospect of being recommended."""
    return any(
        _leads(rival.outcomes, outcomes, _CLEAR) or (loss > rival.loss + _BROKEN and mean(rival.outcomes) >= 0.5)
        for rival in rivals
    )


def _leads(one: Sequence[bool], other: Sequence[bool], level: float = _LEVEL) -> bool:
    """By a two-sided sign test on the needles that both were asked for, and only one found."""
    pairs = list(zip(one, other, strict=False))
    wins, losses = pairs.count((True, False)), pairs.count((False, True))
    tail = sum(math.comb(wins + losses, count) for count in range(losses + 1))
    return 2 * tail / (1 << (wins + losses)) < level

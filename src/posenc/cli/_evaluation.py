"""What `evaluate` and `extend --text` print of a measurement."""

from typing import TYPE_CHECKING

from posenc.cli._output import print_table, say

if TYPE_CHECKING:
    from posenc.pretrained import Evaluation


def print_evaluation(found: "Evaluation") -> None:
    _losses(found)
    if found.probe is None:
        say("A low loss does not prove that distant context is used: the sliding window sees none.")
    else:
        say()
        _needles(found)


def _losses(found: "Evaluation") -> None:
    edge = f"{min(found.original_length, found.length):,}"
    say(f"Loss in nats per token at these positions (lower is better), ranked by the loss past {edge}:")
    say()
    print_table(
        ("method", *_ranges(found), "beyond", "inside", "cost"),
        [
            (
                score.method,
                *("cannot run" if loss is None else f"{loss:.2f}" for loss in score.buckets),
                "" if score.beyond is None else f"{score.beyond:.2f}",
                f"{score.inside:.2f}",
                f"{round(score.cost, 2) + 0:+.2f}",
            )
            for score in found.scores
        ],
    )
    say()
    say(f"inside is the loss on an input of {edge} tokens, and cost is what the method adds to that.")


def _needles(found: "Evaluation") -> None:
    probe = found.probe
    assert probe is not None
    samples = "1 sample" if probe.samples == 1 else f"{probe.samples} samples"
    say(f"Needles found at these distances, of {probe.needles} in each of {samples}, with 95% intervals:")
    say()
    rows = [(score.method, score.retrieval) for score in found.scores if score.retrieval and score.retrieval.outcomes]
    print_table(
        ("method", *_ranges(found), "all", "control"),
        [
            (method, *each.by_distance, each.overall, each.control)
            for method, each in sorted(rows, key=lambda row: -row[1].overall.found)
        ],
    )
    say()
    say(f"In {min(found.original_length, found.length):,} tokens the unchanged model finds {probe.inside.overall}.")
    say(f"Chance is {probe.chance:.0%}, and so should be the control, which asks for needles that were never planted.")


def _ranges(found: "Evaluation") -> list[str]:
    return [f"{first}-{end}" for first, end in found.buckets]

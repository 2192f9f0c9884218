from collections.abc import Sequence
from typing import Annotated, Any

import typer

from posenc.cli._arguments import Json
from posenc.cli._output import print_json, print_table, say

SHOWN_WORDS = 8
SHOWN_VALUES = 6

_ANGLE = "angle(pos, i) = pos / 10000^(2i/{dim})"
_SCORES = (
    "Each embedding serves as query q and key k. Scores are against every word in turn, and plain is q.k / sqrt({dim})."
)
#: For each scheme: what to say first, and the label of each field that gets a row.
_SHOWN: dict[str, tuple[list[str], dict[str, str]]] = {
    "sinusoidal": (
        [_ANGLE + ";  PE(pos, 2i) = sin(angle);  PE(pos, 2i+1) = cos(angle)"],
        {"angles": "angles", "encoding": "+ PE", "sum": "= sum"},
    ),
    "learned": (
        ["PE(pos) = table[pos]. Training sets the table; this one counts up in hundredths."],
        {"encoding": "+ PE", "sum": "= sum"},
    ),
    "rotary": (
        [_ANGLE + ";  pair i, (x, y), becomes (x cos - y sin, x sin + y cos). Nothing is added.", _SCORES],
        {"angles": "angles", "rotated": "rotated", "plain": "plain", "scores": "scores", "weights": "softmax"},
    ),
    "alibi": (
        ["bias = -slope * |distance|, with a slope of 1/2;  distance = key's pos - query's pos", _SCORES],
        {"distances": "distance", "plain": "plain", "bias": "+ bias", "scores": "= scores", "weights": "softmax"},
    ),
    "t5": (
        [
            "bias = table[bucket(distance)];  distance = key's pos - query's pos. Later keys have buckets 17 to 31.",
            "Training sets the table; here bucket b holds b/100.",
            _SCORES,
        ],
        {
            "distances": "distance",
            "buckets": "bucket",
            "plain": "plain",
            "bias": "+ bias",
            "scores": "= scores",
            "weights": "softmax",
        },
    ),
}


def explain(
    text: Annotated[str, typer.Argument(help="Words, separated by spaces.")] = "the cat sat",
    dim: Annotated[int, typer.Option(help="Width of the embeddings.")] = 4,
    as_json: Json = False,
    scheme: Annotated[str, typer.Option(help="sinusoidal, learned, rotary, alibi or t5.")] = "sinusoidal",
) -> None:
    """Work a scheme through on a sentence, in numbers that you can check by hand."""
    from posenc import lab

    chosen: Any = scheme.lower()
    steps = lab.explain(text, dim, scheme=chosen)
    if as_json:
        return print_json({"dim": dim, "words": steps})
    lines, labels = _SHOWN[chosen]
    for line in lines:
        say(line.format(dim=dim))
    say()
    rows: list[Sequence[str]] = []
    for step in steps:
        if step.position < SHOWN_WORDS - 1 or step is steps[-1]:
            rows.append((str(step.position), step.word, "embedding", _numbers(step.embedding)))
            rows += [("", "", label, _numbers(getattr(step, field))) for field, label in labels.items()]
            rows.append(())
        elif step.position == SHOWN_WORDS - 1:
            rows += [("...", f"({len(steps) - SHOWN_WORDS:,} more)"), ()]
    print_table(("pos", "word", "", "values"), rows[:-1])
    if len(steps) > (SHOWN_VALUES if "scores" in labels else SHOWN_WORDS) or dim > SHOWN_VALUES:
        say("Abridged; --json gives every value.")


def _numbers(values: Sequence[float]) -> str:
    if len(values) > SHOWN_VALUES:
        return f"{_numbers(values[:3])} ... {_numbers(values[-2:])}"
    return " ".join(f"{value:9d}" if isinstance(value, int) else f"{value:9.6f}" for value in values)

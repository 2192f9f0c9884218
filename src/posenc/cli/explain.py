from collections.abc import Sequence
from typing import Annotated

import typer

from posenc.cli._arguments import Json
from posenc.cli._output import print_json, print_table, say

SHOWN_WORDS = 8
SHOWN_VALUES = 6


def explain(
    text: Annotated[str, typer.Argument(help="Words, separated by spaces.")] = "the cat sat",
    dim: Annotated[int, typer.Option(help="Width of the embeddings.")] = 4,
    as_json: Json = False,
) -> None:
    """Work the sinusoid through on a sentence: embedding, angles, position vector and sum."""
    from posenc import lab

    steps = lab.explain(text, dim)
    if as_json:
        return print_json({"dim": dim, "words": steps})
    say(f"angle(pos, i) = pos / 10000^(2i/{dim});  PE(pos, 2i) = sin(angle);  PE(pos, 2i+1) = cos(angle)")
    say()
    rows: list[Sequence[str]] = []
    for step in steps:
        if step.position < SHOWN_WORDS - 1 or step is steps[-1]:
            rows += [
                (str(step.position), step.word, "embedding", _numbers(step.embedding)),
                ("", "", "angles", _numbers(step.angles)),
                ("", "", "+ PE", _numbers(step.encoding)),
                ("", "", "= sum", _numbers(step.sum)),
                (),
            ]
        elif step.position == SHOWN_WORDS - 1:
            rows += [("...", f"({len(steps) - SHOWN_WORDS:,} more)"), ()]
    print_table(("pos", "word", "", "values"), rows[:-1])
    if len(steps) > SHOWN_WORDS or dim > SHOWN_VALUES:
        say("Abridged; --json gives every value.")


def _numbers(values: Sequence[float]) -> str:
    if len(values) > SHOWN_VALUES:
        return f"{_numbers(values[:3])} ... {_numbers(values[-2:])}"
    return " ".join(f"{value:9.6f}" for value in values)

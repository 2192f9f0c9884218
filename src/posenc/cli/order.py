from typing import Annotated

import typer

import posenc
from posenc.cli._arguments import Json, Schemes, scheme_names
from posenc.cli._output import print_json, print_table, progress, say

SHOWN_WORDS = 8


def order(
    first: Annotated[str, typer.Argument(help="A sentence.")] = "lion kills tiger",
    second: Annotated[
        str | None, typer.Argument(help="The same words in another order.", show_default="the first, reversed")
    ] = None,
    schemes: Schemes = None,
    train: Annotated[bool, typer.Option("--train", help="Also train each scheme to say who did it.")] = False,
    steps: Annotated[int, typer.Option(help="Training steps.")] = 100,
    seed: int = 0,
    as_json: Json = False,
) -> None:
    """Show which schemes let a model see word order."""
    second = " ".join(reversed(first.split())) if second is None else second
    chosen = scheme_names(schemes)
    shifts = posenc.lab.word_shifts(first, second, chosen, seed=seed)
    with progress() as report:
        trained = posenc.lab.who_did_it(chosen, steps=steps, seed=seed, report=report) if train else None
    if as_json:
        return print_json({"sentences": (first, second), "shifts": shifts, "training": trained})

    if shifts.words:
        say("How far each word's context vector moves between the two sentences, in one untrained encoder:")
        say()
        rows = [(name, *(f"{d:.6f}" for d in moved[:SHOWN_WORDS])) for name, moved in shifts.distances.items()]
        print_table(("scheme", *shifts.words[:SHOWN_WORDS]), rows)
        if len(shifts.words) > SHOWN_WORDS:
            say(f"{len(shifts.words) - SHOWN_WORDS:,} more shared words; --json gives them all.")
        if not shifts.same_words:
            say("The sentences differ in their words too, so vectors move even with no encoding.")
    else:
        say("The sentences have no word in common, so there is no vector to compare.")
    if trained:
        say()
        say(f"Who did it, the cat or the dog? Held-out accuracy after {steps} steps; 50% is chance:")
        say()
        rows = [(name, f"{r.held_out:.0%}", str(r.solved_at or "never")) for name, r in trained.items()]
        print_table(("scheme", "accuracy", "100% from step"), rows)

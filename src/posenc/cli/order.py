from typing import Annotated, Any

import typer

import posenc
from posenc.cli._arguments import Json, Schemes, scheme_names
from posenc.cli._output import print_json, print_table, progress, say

SHOWN_WORDS = 8

_REASONS = {
    "same_sentence": "the two sentences are the same",
    "same_beginning": "under a causal mask a word sees only those before it, and those are the same in both sentences",
    "blind": "without positions, attention averages over a set of words, and a set has no order",
    "symmetric": "the second sentence is the first reversed, and a bias that depends only on |distance| cannot tell "
    "left from right. Try --reorder rotate, or --causal",
    "unchanged": "it can see order, but this change leaves everything that it sees as it was",
}


def order(
    first: Annotated[str, typer.Argument(help="A sentence.")] = "lion kills tiger",
    second: Annotated[
        str | None, typer.Argument(help="The same words in another order.", show_default="see --reorder")
    ] = None,
    schemes: Schemes = None,
    train: Annotated[bool, typer.Option("--train", help="Also train each scheme to say who did it.")] = False,
    steps: Annotated[int, typer.Option(help="Training steps.")] = 100,
    seed: int = 0,
    as_json: Json = False,
    reorder: Annotated[
        str | None,
        typer.Option(help="How to make the second sentence: reverse, rotate or shuffle.", show_default="reverse"),
    ] = None,
    causal: Annotated[bool, typer.Option("--causal", help="Let each word see only those before it.")] = False,
) -> None:
    """Show which schemes let a model see word order."""
    if second is not None and reorder is not None:
        raise ValueError("--reorder makes the second sentence, but one was given too; leave out either")
    how: Any = "reverse" if reorder is None else reorder.lower()
    second = posenc.lab.reordered(first, how, seed=seed) if second is None else second
    chosen = scheme_names(schemes)
    shifts = posenc.lab.word_shifts(first, second, chosen, seed=seed, causal=causal)
    with progress() as report:
        trained = posenc.lab.who_did_it(chosen, steps=steps, seed=seed, report=report, causal=causal) if train else None
    if as_json:
        return print_json({"sentences": (first, second), "shifts": shifts, "training": trained})

    if shifts.words:
        say(f"From:  {_abridged(first)}")
        say(f"To:    {_abridged(second)}")
        say(f"How far each word's context vector moves, in one untrained {'causal model' if causal else 'encoder'}:")
        say()
        rows = [
            (name, *(f"{0 if name in shifts.reasons else distance:.6f}" for distance in moved[:SHOWN_WORDS]))
            for name, moved in shifts.distances.items()
        ]
        print_table(("scheme", *shifts.words[:SHOWN_WORDS]), rows)
        if len(shifts.words) > SHOWN_WORDS:
            say(f"{len(shifts.words) - SHOWN_WORDS:,} more shared words; --json gives them all.")
        has_moved = len(shifts.reasons) < len(shifts.distances)
        if not shifts.same_words and has_moved:
            say("The sentences differ in their words too, so vectors move even with no encoding.")
        elif causal and "none" in chosen and "none" not in shifts.reasons:
            say("Vectors move even with no encoding, because the mask changes which words each one sees.")
        for reason in dict.fromkeys(shifts.reasons.values()):
            names = ", ".join(name for name, found in shifts.reasons.items() if found == reason)
            say(f"Zero for {names}: {_REASONS[reason]}.")
    else:
        say("The sentences have no word in common, so there is no vector to compare.")
    if trained:
        say()
        say(f"Who did it, the cat or the dog? Held-out accuracy after {steps} steps; 50% is chance:")
        say()
        rows = [(name, f"{r.held_out:.0%}", str(r.solved_at or "never")) for name, r in trained.items()]
        print_table(("scheme", "accuracy", "100% from step"), rows)
        if any(result.held_out == 0.5 for result in trained.values()):
            say(
                "Each sentence is tested with its reversal, so a model that cannot tell the two apart gets exactly 50%."
            )


def _abridged(sentence: str) -> str:
    words = sentence.split()
    return " ".join(words[: 2 * SHOWN_WORDS]) + " ..." * (len(words) > 2 * SHOWN_WORDS)

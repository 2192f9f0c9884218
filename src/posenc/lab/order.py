"""Whether word order reaches a model: "lion kills tiger" against "tiger kills lion"."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn

import posenc
from posenc import checks
from posenc._progress import ProgressCallback, silent
from posenc.lab.transformer import Transformer

DIM = 32
MAX_WORDS = 4096
CATS = DOGS = 8
VERBS = 4
STILL = 1e-5  # a smaller distance is float32's rounding

Reordering = Literal["reverse", "rotate", "shuffle"]
Reason = Literal["same_sentence", "same_beginning", "blind", "symmetric", "unchanged"]


@dataclass(frozen=True)
class Shifts:
    """For each scheme, the Euclidean distance between the two context vectors of each shared word.

    `same_words` says whether the sentences differ in order alone. If not, vectors move even without positions.
    `reasons` has a code for each scheme under which no vector moved.
    """

    words: list[str]
    same_words: bool
    distances: dict[str, list[float]]
    reasons: dict[str, Reason] = field(default_factory=dict)


@dataclass(frozen=True)
class Accuracy:
    """The share of held-out sentences answered rightly, and the step from which it stayed at 100%, if it did."""

    held_out: float
    solved_at: int | None


def reordered(sentence: str, how: Reordering = "reverse", *, seed: int = 0) -> str:
    """`"rotate"` moves the first word to the end. `"shuffle"` avoids the sentence and its reversal where it can.

    Examples:
        >>> reordered("lion kills tiger", "rotate")
        'kills tiger lion'
    """
    words = sentence.split()
    if checks.choice("reordering", how, Reordering) == "reverse":
        return " ".join(reversed(words))
    if how == "rotate":
        return " ".join(words[1:] + words[:1])
    generator = random.Random(checks.integer("seed", seed, 0))
    shuffles = (generator.sample(words, len(words)) for _ in range(100))
    return " ".join(next((other for other in shuffles if other not in (words, words[::-1])), words[::-1]))


def word_shifts(
    first: str, second: str, schemes: Sequence[str] = posenc.SCHEMES, *, seed: int = 0, causal: bool = False
) -> Shifts:
    """Run two sentences through one untrained encoder for each scheme. A repeated word is matched up in order.

    With `causal`, each word sees only itself and those before it.

    Examples:
        >>> shifts = word_shifts("lion kills tiger", "tiger kills lion", ["none", "sinusoidal"])
        >>> max(shifts.distances["none"]) < 1e-5, shifts.distances["sinusoidal"][0] > 1
        (True, True)
    """
    sentences = first.split(), second.split()
    for name, words in zip(("first", "second"), sentences, strict=True):
        if not 0 < len(words) <= MAX_WORDS:
            raise ValueError(f"the {name} sentence has {len(words):,} words; give from 1 to {MAX_WORDS:,}")
    here, there = map(_places, sentences)
    shared = [key for key in here if key in there]
    distances = {scheme: _moves(scheme, sentences, seed, causal) for scheme in schemes}
    still = [scheme for scheme, moves in distances.items() if moves and max(moves) < STILL]
    reasons = {scheme: _reason(scheme, sentences, seed, causal) for scheme in still}
    labels = [word if nth == 1 else f"{word} ({nth})" for word, nth in shared]
    return Shifts(labels, len(shared) == len(here) == len(there), distances, reasons)


def who_did_it(
    schemes: Sequence[str] = posenc.SCHEMES,
    *,
    steps: int = 100,
    seed: int = 0,
    report: ProgressCallback = silent,
    causal: bool = False,
) -> dict[str, Accuracy]:
    """Train a mean-pooled encoder for each scheme to say whether the cat or the dog did it, in "lion chases wolf".

    Every sentence comes with its reversal, which has the other answer, so a model blind to order scores exactly 50%.

    Examples:
        >>> who_did_it(["none"], steps=1)["none"].held_out
        0.5
    """
    steps, results = checks.integer("steps", steps, 1), {}
    models = {scheme: _encoder(scheme, CATS + VERBS + DOGS, 3, seed, causal) for scheme in schemes}
    triples = posenc.positions.grid(CATS, VERBS, DOGS) + torch.tensor([0, CATS, CATS + VERBS])
    triples = triples[torch.randperm(len(triples), generator=torch.Generator().manual_seed(seed))]
    held_out, training = map(_with_reversals, triples.tensor_split([len(triples) // 4]))
    for done, (scheme, model) in enumerate(models.items()):
        optimizer, last_miss = torch.optim.Adam(model.parameters(), lr=1e-2), 0
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            nn.functional.cross_entropy(_answers(model, training[0]), training[1]).backward()
            optimizer.step()
            with torch.no_grad():
                accuracy = float((_answers(model, held_out[0]).argmax(-1) == held_out[1]).double().mean())
            last_miss = step if accuracy < 1 else last_miss
            report("training", done * steps + step, len(models) * steps)
        results[scheme] = Accuracy(accuracy, last_miss + 1 if accuracy == 1 else None)
    return results


def _encoder(scheme: str, vocab_size: int, max_length: int, seed: int, causal: bool) -> Transformer:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(checks.integer("seed", seed, 0))
        return Transformer(
            vocab_size, dim=DIM, num_heads=4, num_layers=1, encoding=scheme, max_length=max_length, causal=causal
        )


@torch.no_grad()
def _moves(scheme: str, sentences: Sequence[list[str]], seed: int, causal: bool) -> list[float]:
    """For each word of the first sentence that the second has too."""
    ids = {word: n for n, word in enumerate(dict.fromkeys(sentences[0] + sentences[1]))}
    model = _encoder(scheme, len(ids), max(map(len, sentences)), seed, causal)
    before, after = (model.encode(torch.tensor([[ids[word] for word in words]]))[0] for words in sentences)
    here, there = map(_places, sentences)
    return [float((before[here[key]] - after[there[key]]).norm()) for key in here if key in there]


def _reason(scheme: str, sentences: Sequence[list[str]], seed: int, causal: bool) -> Reason:
    """Found by trying other sentences, so that it holds for anyone's scheme."""

    def sees(other: str) -> bool:
        return max(_moves(scheme, (list("abcd"), list(other)), seed, causal)) >= STILL

    first, second = sentences
    if first == second:
        return "same_sentence"
    if causal and first[0] == second[0]:
        return "same_beginning"
    if not sees("bdac"):
        return "blind"
    return "symmetric" if first == second[::-1] and not sees("dcba") else "unchanged"


def _places(words: list[str]) -> dict[tuple[str, int], int]:
    """Where the n-th occurrence of each word stands."""
    seen: Counter[str] = Counter()
    places = {}
    for place, word in enumerate(words):
        seen[word] += 1
        places[word, seen[word]] = place
    return places


def _with_reversals(triples: Tensor) -> tuple[Tensor, Tensor]:
    return torch.cat((triples, triples.flip(1))), torch.arange(2).repeat_interleave(len(triples))


def _answers(model: Transformer, tokens: Tensor) -> Tensor:
    """The first two channels of the mean context vector serve as the logits for cat and dog."""
    return model.encode(tokens).mean(1)[:, :2]

"""Whether a model uses distant text, measured without instructions.

Needles of 12 random words are planted through a text, and the model is then given the first 8 words of each. It has
found a needle if that one's last 4 words are likelier than those of every other.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

WORDS, CUE = 12, 8
_MOST, _FEWEST = 32, 4  # needles in a sample
_SPACING = 3 * WORDS  # at least, so that most of a sample is still text
_VOCABULARY = 2000  # words to draw from
_Z = 1.96  # for 95% confidence


@dataclass(frozen=True)
class Rate:
    """A share of needles, with its 95% Wilson interval. Where none were asked for, it is None."""

    found: int
    asked: int
    rate: float | None
    low: float
    high: float

    @classmethod
    def of(cls, outcomes: Sequence[bool]) -> "Rate":
        found, asked = sum(outcomes), len(outcomes)
        if not asked:
            return cls(0, 0, None, 0.0, 1.0)
        middle = (found + _Z**2 / 2) / (asked + _Z**2)
        spread = _Z * math.sqrt(found * (asked - found) / asked + _Z**2 / 4) / (asked + _Z**2)
        return cls(found, asked, found / asked, max(middle - spread, 0.0), min(middle + spread, 1.0))

    def __str__(self) -> str:
        return "" if self.rate is None else f"{self.rate:.0%} ({100 * self.low:.0f}-{100 * self.high:.0f})"


@dataclass(frozen=True)
class Retrieval:
    """What one method found.

    Attributes:
        by_distance: among the needles whose distance from the question is in each of `Evaluation.buckets`.
        control: among needles that were never planted, in the first sample. It should stay at chance.
        outcomes: for each needle of each sample, whether it was found. Every method gets the same needles, and one
            that is clearly behind another gets only the first samples, or none.
    """

    overall: Rate
    by_distance: list[Rate]
    control: Rate
    outcomes: list[bool]


@dataclass(frozen=True)
class Probe:
    """How retrieval was measured.

    Attributes:
        needles: how many each of the `samples` holds.
        chance: the rate of a model that guesses.
        inside: what the unchanged model finds in samples of its original length.
    """

    samples: int
    needles: int
    chance: float
    inside: Retrieval


@dataclass(frozen=True)
class Haystack:
    ids: Tensor  # the text with the needles in it, less room for a question
    needles: Tensor  # (needles, WORDS)
    distances: list[int]  # from each needle to the question
    controls: Tensor  # as many needles again, which are not in the text


def words_of(tokenizer: Any) -> list[int]:
    """The first tokens that are whole words after a space. Low ids are common words, which a model knows best."""
    special = set(tokenizer.all_special_ids) | set(tokenizer.get_added_vocab().values())
    found: list[int] = []
    for token in sorted(set(tokenizer.get_vocab().values()) - special):
        word = tokenizer.decode([token]).strip()
        if len(word) >= 3 and word.isalnum() and word.islower():
            once, twice = tokenizer([word, f"{word} {word}"], add_special_tokens=False)["input_ids"]
            found += [token] * (twice == [*once, token])
        if len(found) == _VOCABULARY:
            break
    return found


def count_for(length: int, words: int) -> int:
    """How many needles fit into `length` tokens, with no word used twice. It is a multiple of 4."""
    if length < (least := _FEWEST * _SPACING + WORDS + 1):
        raise ValueError(f"{length:,} tokens are too short for the needles, which need {least}")
    if words < (least := 2 * _FEWEST * WORDS):
        raise ValueError(f"the tokenizer has {words} one-token words, and the needles need {least}")
    return min(_MOST, (length - WORDS - 1) // _SPACING, words // (2 * WORDS)) // _FEWEST * _FEWEST


def plant(text: Tensor, words: list[int], count: int, seed: int) -> Haystack:
    """One needle somewhere in each of `count` equal parts, over the tokens that were there. The first token stays."""
    draw = random.Random(seed)
    needles, controls = torch.tensor(draw.sample(words, 2 * count * WORDS)).view(2, count, WORDS).to(text.device)
    ids, distances = text[:-WORDS].clone(), []
    for index, needle in enumerate(needles):
        nearest, farthest = len(text) * index // count, len(text) * (index + 1) // count - 1
        distances.append(draw.randint(nearest + WORDS, min(farthest, len(ids) - 1)))
        ids[len(ids) - distances[-1] :][:WORDS] = needle
    return Haystack(ids, needles, distances, controls)


def summarize(
    haystacks: Sequence[Haystack], found: list[bool], controls: list[bool], buckets: Sequence[tuple[int, int]]
) -> Retrieval:
    distances = [distance for haystack in haystacks for distance in haystack.distances]
    by_distance = [
        Rate.of([is_found for is_found, distance in zip(found, distances, strict=True) if first <= distance < end])
        for first, end in buckets
    ]
    return Retrieval(Rate.of(found), by_distance, Rate.of(controls), found)

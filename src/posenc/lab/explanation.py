"""A scheme worked through on a sentence, with numbers small enough to check by hand."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

import posenc
from posenc import checks

MAX_VALUES = 2**22
SLOPE = 0.5  # the first of ALiBi's standard eight

Scheme = Literal["sinusoidal", "learned", "rotary", "alibi", "t5"]


@dataclass(frozen=True)
class Step:
    """One word: its `embedding` plus the `encoding` gives the `sum`. A learned table has no `angles`."""

    word: str
    position: int
    embedding: list[float]
    angles: list[float]
    encoding: list[float]
    sum: list[float]


@dataclass(frozen=True)
class RotaryStep:
    """One word: each pair of adjacent channels turns by its angle. `plain` and `scores` are against every word."""

    word: str
    position: int
    embedding: list[float]
    angles: list[float]
    rotated: list[float]
    plain: list[float]
    scores: list[float]
    weights: list[float]


@dataclass(frozen=True)
class BiasStep:
    """One word against every word: the `plain` score plus the `bias` gives the `scores`. ALiBi has no `buckets`."""

    word: str
    position: int
    embedding: list[float]
    plain: list[float]
    distances: list[int]
    buckets: list[int]
    bias: list[float]
    scores: list[float]
    weights: list[float]


def explain(text: str, dim: int = 4, *, scheme: Scheme = "sinusoidal") -> list[Any]:
    """Work a scheme on toy embeddings: each distinct word takes the next `dim` values of 0.1, 0.2, 0.3, ….

    An embedding also serves as the word's query and key, in one head with no mask. The learned table counts up in
    hundredths, ALiBi's slope is 1/2, and T5's bucket `b` holds `b / 100`.

    Returns:
        For each word a `Step`, a `RotaryStep` or a `BiasStep`.

    Examples:
        >>> [round(value, 6) for value in explain("the cat sat")[1].sum]
        [1.341471, 1.140302, 0.71, 1.79995]
        >>> explain("the cat sat", scheme="alibi")[0].bias
        [0.0, -0.5, -1.0]
    """
    scheme, dim, words = checks.choice("scheme", scheme, Scheme), checks.width("dim", dim), text.split()
    if not words:
        raise ValueError('there are no words to explain; try "the cat sat"')
    if len(words) * dim > MAX_VALUES:
        raise ValueError(f"{len(words):,} words at dim={dim:,} are over the limit of {MAX_VALUES:,} values; use fewer")
    is_additive = scheme in ("sinusoidal", "learned")
    if not is_additive and len(words) > (most := math.isqrt(MAX_VALUES) // 2):
        raise ValueError(f"{scheme} scores every pair of words, so it takes at most {most:,}, not {len(words):,}")
    ids = {word: n for n, word in enumerate(dict.fromkeys(words))}
    x = (torch.tensor([ids[word] * dim for word in words])[:, None] + torch.arange(1, dim + 1)).double() / 10

    record, work = (
        (Step, _added) if is_additive else (RotaryStep, _rotated) if scheme == "rotary" else (BiasStep, _biased)
    )
    with torch.no_grad():
        columns = x, *work(x, scheme)
    return [record(word, n, *(column[n].tolist() for column in columns)) for n, word in enumerate(words)]


def _added(x: Tensor, scheme: str) -> tuple[Tensor, ...]:
    length, dim = x.shape
    if scheme == "learned":
        table = torch.arange(1, x.numel() + 1, dtype=x.dtype).view(length, dim) / 100
        return x[:, :0], table, posenc.Learned.from_weight(table)(x)
    pe = posenc.Sinusoidal(dim)
    return torch.arange(length)[:, None] * pe.frequencies(), pe.table(length, dtype=x.dtype), pe(x)


def _rotated(x: Tensor, scheme: str) -> tuple[Tensor, ...]:
    length, dim = x.shape
    if dim % 2:
        raise ValueError(f"rotary turns channels in pairs, so it cannot take dim={dim}; use dim={dim + 1}")
    rope = posenc.Rotary(dim, layout="interleaved")
    rotated = rope(x)
    scores = _scores(rotated)
    return torch.arange(length)[:, None] * rope.frequencies(), rotated, _scores(x), scores, scores.softmax(1)


def _biased(x: Tensor, scheme: str) -> tuple[Tensor, ...]:
    index = torch.arange(len(x))
    distances = index - index[:, None]
    if scheme == "alibi":
        buckets, bias = distances[:, :0], posenc.ALiBi(1, slopes=[SLOPE]).at(distances, x.dtype)[0]
    else:
        by_distance = torch.tensor(posenc.functional.t5_buckets())
        reach = len(by_distance) // 2
        buckets = by_distance[distances.clamp(-reach, reach) + reach]
        bias = buckets.to(x.dtype) / 100
    scores = _scores(x) + bias
    return _scores(x), distances, buckets, bias, scores, scores.softmax(1)


def _scores(x: Tensor) -> Tensor:
    return x @ x.T / math.sqrt(x.shape[1])

"""The sinusoid worked through on a sentence."""

from dataclasses import dataclass

import torch

import posenc

MAX_VALUES = 2**22


@dataclass(frozen=True)
class Step:
    """One word: its `embedding` plus the `encoding`, made of the sines and cosines of `angles`, gives the `sum`."""

    word: str
    position: int
    embedding: list[float]
    angles: list[float]
    encoding: list[float]
    sum: list[float]


def explain(text: str, dim: int = 4) -> list[Step]:
    """Add positions to toy embeddings: each distinct word takes the next `dim` values of 0.1, 0.2, 0.3, ….

    Examples:
        >>> [round(value, 6) for value in explain("the cat sat")[1].sum]
        [1.341471, 1.140302, 0.71, 1.79995]
    """
    pe, words = posenc.Sinusoidal(dim), text.split()
    if not words:
        raise ValueError('there are no words to explain; try "the cat sat"')
    if len(words) * dim > MAX_VALUES:
        raise ValueError(f"{len(words):,} words at dim={dim:,} are over the limit of {MAX_VALUES:,} values; use fewer")
    ids = {word: n for n, word in enumerate(dict.fromkeys(words))}
    embeddings = (torch.tensor([ids[word] * dim for word in words])[:, None] + torch.arange(1, dim + 1)).double() / 10
    angles = torch.arange(len(words))[:, None] * pe.frequencies()
    columns = (embeddings, angles, pe.table(len(words), dtype=torch.float64), pe(embeddings))
    return [Step(word, n, *(column[n].tolist() for column in columns)) for n, word in enumerate(words)]

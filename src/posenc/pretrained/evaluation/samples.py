"""Tokens from chosen places in a text, of which little more is read or held than they need."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

#: Tokens read past the last one needed, since where text is cut changes the tokens just before.
_MARGIN = 16


def read(pieces: Iterator[str], tokenizer: Any, starts: list[int], least: int, most: int, fix: str) -> Iterator[Tensor]:
    """From each start, `most` tokens, or as many as there are. Fewer than `least` are an error."""
    held, offset = "", 0  # `held` begins at character `offset`
    for start in starts:
        size = 4 * (most + _MARGIN)
        while True:
            for piece in itertools.chain([""], pieces):
                held += piece
                dropped = min(start - offset, len(held))
                held, offset = held[dropped:], offset + dropped
                if len(held) >= size:
                    break
            ids = tokenizer(held[:size], verbose=False)["input_ids"]
            if len(held) < size or len(ids) >= most + _MARGIN:
                break
            size *= 2
        if len(ids) < least:
            where = f" from character {start:,} on" if start else ""
            raise ValueError(f"the text has {len(ids):,} tokens{where}, but length={least - 1} needs {least:,}; {fix}")
        yield torch.tensor(ids[:most])


def stretches(runs: list[Tensor], length: int, begins: bool) -> list[Tensor]:
    """The first `length` tokens of each run, then the next `length` of each, and so on while there are any."""
    return [
        torch.cat((ids[:begins], ids[first + begins : first + length]))
        for first in range(0, max(map(len, runs)), length)
        for ids in runs
        if first + length <= len(ids)
    ]


def tail(ids: Tensor, count: int, begins: bool) -> Tensor:
    """The last `count` tokens. A model that is always given a first token of its own, `begins`, keeps that."""
    return ids if len(ids) <= count else torch.cat((ids[:begins], ids[len(ids) - count + begins :]))

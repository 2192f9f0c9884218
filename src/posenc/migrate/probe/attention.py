"""Runs on equal tokens, in which all that differs along the sequence is position."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from posenc.identify import noise
from posenc.migrate.record.events import Arranged, Attention
from posenc.migrate.record.example import Example
from posenc.migrate.record.flow import Trace
from posenc.migrate.record.recorder import Recorder, Recording

#: A prime, which no other axis of a model is likely to have.
SHORT = 19
#: Past where bfloat16, or float16, stops counting, and then what small models allow.
_LONG, _LONG_FOR_FLOAT16 = (383, 127, 61), 2111
_LONGEST = 1031  # to which an example of more tokens is followed
_ORDINARY_ID = 3  # a lower one may be padding
_FEWEST = 8  # tokens that a resized example must bring to attention
_GUESSES = 4  # at where the batch axes are
_MASKED = 500.0  # below the highest score of a row; a mask of -10000 may be divided by the root of the head's width
_MOST_GROUPS = 8


@dataclass(frozen=True)
class Survey:
    """The model's attention on `example`, whose tokens are all the same.

    Attributes:
        real: with the model's own weights.
        short: with dense vectors in place of the projections.
        long: with sparse ones, on one longer row; None if no layer has positions, or the model takes no more.
    """

    example: Example
    real: Recording
    short: Trace
    long: Trace | None


def survey(recorder: Recorder, example: Example) -> Survey:
    """Raises what the model raises, if it takes none of the made-up inputs."""
    uniform, other = example.uniform(), example.uniform(_ORDINARY_ID)
    is_low = any(not torch.equal(a.tensor, b.tensor) for a, b in zip(uniform.parts, other.parts, strict=True))
    uniform = other if is_low and recorder.attempt(other) else uniform
    flow = {"substitute": "dense", "on_attention": cropped}
    for chosen in _sized(uniform, SHORT, 2) if (uniform.length or 0) > 1 else ():
        short = recorder.attempt(chosen, flow=flow)
        if short and all(_queries(attention) >= _FEWEST for attention in short.trace.attentions[:1]):
            break
    else:
        chosen = uniform
        short = recorder.run(uniform, flow=flow)
    real = recorder.run(chosen, flow={"on_attention": cropped})
    found = [attention for attention in short.trace.attentions if attention.arranged]
    has_positions = any(map(_shows_positions, found)) and (uniform.length or 0) > 1
    return Survey(chosen, real, short.trace, _long(recorder, uniform, found) if has_positions else None)


def visible(scores: Tensor) -> Tensor:
    """Which scores no mask has put out of reach."""
    return scores > scores.nan_to_num(-math.inf).amax(-1, keepdim=True) - _MASKED


def varies(x: Tensor, dtype: torch.dtype) -> bool:
    """Whether vectors `(groups, tokens, channels)` differ along the tokens."""
    return bool((x - x[:, :1]).nan_to_num(0).abs().max() > noise(x.to(dtype)) / 2)


def is_flat(scores: Tensor) -> bool:
    """Whether each query gives all the keys that it sees the same score."""
    return bool(((scores - scores.amax(-1, keepdim=True)).abs() < 1e-6)[visible(scores)].all())


def squared(arranged: Arranged) -> Arranged:
    """Without the unused slots of a cache."""
    q, k, scores = arranged
    keys = max(int(visible(scores).any(0).any(0).nonzero().max()) + 1, q.shape[1]) if visible(scores).any() else None
    return Arranged(q, k[:, :keys], scores[..., :keys])


def cropped(attention: Attention, trace: Trace) -> None:
    """A model of images or sound may take only a long input."""
    if attention.arranged and attention.arranged.q.shape[1] == attention.arranged.k.shape[1] > _LONG[0]:
        q, k, scores = (x[:, : _LONG[0]] for x in attention.arranged)
        attention.arranged = Arranged(q.clone(), k.clone(), scores[..., : _LONG[0]].clone())


def _thinned(attention: Attention, trace: Trace) -> None:
    if attention.arranged:
        q, k, scores = squared(attention.arranged)
        scores = scores[:, : _LONG[0], : _LONG[0]] if q.shape[1] == k.shape[1] else scores
        kept = (scores[:1] if is_flat(scores) else scores).clone()
        attention.arranged = Arranged(q[:_MOST_GROUPS].clone(), k[:_MOST_GROUPS].clone(), kept)


def _long(recorder: Recorder, uniform: Example, short: list[Attention]) -> Trace | None:
    is_float16 = any(attention.dtype == torch.float16 for attention in short)
    own = min(uniform.length or 0, _LONGEST)
    for length in sorted({*[_LONG_FOR_FLOAT16] * is_float16, *_LONG, own}, reverse=True):
        for example in _sized(uniform, length, 1) if length > _queries(short[0]) else ():
            if example.rows <= 2 and (
                found := recorder.attempt(example, flow={"substitute": "sparse", "on_attention": _thinned})
            ):
                return found.trace
    return None


def _sized(example: Example, length: int, rows: int) -> Iterator[Example]:
    resized = example.resized(length)
    if resized.rows != rows:
        yield from itertools.islice(resized.batches(rows), _GUESSES)
    yield resized


def _queries(attention: Attention) -> int:
    return _FEWEST if attention.arranged is None else attention.arranged.q.shape[1]


def _shows_positions(attention: Attention) -> bool:
    assert attention.arranged is not None
    q, k, scores = squared(attention.arranged)
    return varies(q, attention.dtype) or varies(k, attention.dtype) or not is_flat(scores)

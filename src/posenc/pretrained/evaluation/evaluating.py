"""A causal model's loss by position and its use of distant text, as it is and under each way of extending it."""

import itertools
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from posenc import _extras, _text, checks
from posenc._progress import ProgressCallback, silent
from posenc.pretrained.describe.description import Model, warnings_of
from posenc.pretrained.describe.methods import (
    capping_methods,
    check_method,
    check_trained_length,
    lengthen,
    methods_for,
)
from posenc.pretrained.describe.parts import describe_checkpoint, with_weights
from posenc.pretrained.describe.readers import EXTRAPOLATE, REPEAT, Change, Request
from posenc.pretrained.evaluation import needles
from posenc.pretrained.evaluation.needles import Haystack, Probe, Retrieval
from posenc.pretrained.evaluation.recommendation import Recommendation, Rival, is_clearly_behind, recommend
from posenc.pretrained.evaluation.samples import read, stretches, tail
from posenc.pretrained.evaluation.scoring import Clock, Scorer, tokens_to_search
from posenc.pretrained.runtime import running
from posenc.pretrained.runtime.loading import check_recorded
from posenc.pretrained.source import capping, limits, record
from posenc.pretrained.source.checkpoint import Checkpoint

UNCHANGED, SLIDING = "unchanged", "sliding window"
SAMPLES = 3
_CURVE_POINTS = 32
_DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Score:
    """One method's mean losses, in nats per token. A loss is None where the model cannot run.

    Attributes:
        beyond: over the positions past the original length; None too where the text has none.
        inside: on an input of only the original length.
        cost: `inside`, less that of the unchanged model.
        buckets: over each of `Evaluation.buckets`.
        curve: over each of `Evaluation.steps`.
        retrieval: the needles that it found; None where it cannot run, or there was no probe.
    """

    method: str
    beyond: float | None
    inside: float
    cost: float
    buckets: list[float | None]
    curve: list[float | None] = field(repr=False)
    retrieval: Retrieval | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` measured.

    Attributes:
        starts: the characters of the text at which the samples begin.
        buckets: ranges of positions, each from its first to one past its last.
        steps: finer ranges, for a plot.
        scores: from the lowest loss beyond the original length to the highest.
        commit: that of a model on the hub.
        probe: how retrieval was measured; None if it was not, and then `notes` says why.
        recommendation: None without a probe, and where there is nothing to extend.
    """

    model: str
    length: int
    original_length: int
    starts: list[int]
    buckets: list[tuple[int, int]]
    steps: list[tuple[int, int]] = field(repr=False)
    scores: list[Score]
    notes: list[str]
    commit: str | None = None
    probe: Probe | None = field(default=None, repr=False)
    recommendation: Recommendation | None = None


class _Run(NamedTuple):
    long: Tensor  # the loss at each position that it can reach
    short: Tensor  # the same on an input of the original length
    retrieval: Retrieval | None


def evaluate(
    model: str | os.PathLike[str],
    text: str | Path | Iterable[str],
    *,
    length: int,
    methods: Sequence[str] | None = None,
    starts: Sequence[int] = (0,),
    buckets: int = 4,
    trained_length: int | None = None,
    device: str | torch.device = "cpu",
    dtype: str = "float32",
    revision: str | None = None,
    subfolder: str | None = None,
    samples: int = SAMPLES,
    report: ProgressCallback = silent,
) -> Evaluation:
    """Measure a causal model on `length` tokens: unchanged, through a sliding window, and as `extend` would write it.

    The loss at position `p` is that of predicting token `p + 1`. The sliding window is the unchanged model on windows
    of its original length, half a window apart. A low loss does not show that distant text is used, so each method is
    also asked for needles that were planted through the text. Memory holds one model, its KV cache and the logits of
    512 tokens.

    Args:
        text: the text itself, whole or in pieces; or a `Path` to a file or folder.
        methods: those of `extend` to try; by default all that apply.
        starts: the characters at which samples begin. Losses are means over the samples.
        buckets: into how many equal ranges the positions are split.
        trained_length: the model's original length, where the config does not tell the truth about it.
        revision: as in `load`, and so is `subfolder`.
        samples: in how many stretches of `length` tokens to plant needles, where the text has so many; 0 for none.

    Examples:
        >>> book = Path("book.txt")
        >>> found = evaluate("distilbert/distilgpt2", book, length=1100, methods=[], samples=0)  # doctest: +SKIP
        >>> [score.method for score in found.scores]  # doctest: +SKIP
        ['sliding window', 'unchanged']
    """
    length = checks.integer("length", length, 2, 2**31)
    ranges = _ranges(length, checks.integer("buckets", buckets, 1))
    starts = sorted({checks.integer("start", start, 0) for start in starts}) or [0]
    samples = checks.integer("samples", samples, 0, 1000)
    precision = getattr(torch, checks.choice("dtype", dtype, _DTYPES))
    device = checks.device(device)
    _extras.require("transformers")
    pieces = iter([text] if isinstance(text, str) else _text.read_chunks([text]) if isinstance(text, Path) else text)
    pieces = itertools.chain([next(pieces, "")], pieces)  # a mistyped file is reported before a model is downloaded
    checkpoint = Checkpoint(model, report, revision=revision, subfolder=subfolder)
    found = describe_checkpoint(checkpoint)
    original = _original_length(found, checkpoint, trained_length)
    found = with_weights(found, checkpoint)
    changes = _changes(found, checkpoint, methods, length, original, trained_length)
    folder = checkpoint.fetch()
    if not limits.has_tokenizer(checkpoint):
        raise FileNotFoundError(f"{checkpoint.name} has no tokenizer; save the model's own into the same folder")
    tokenizer = running.load_tokenizer(folder)
    is_name = isinstance(text, str) and os.path.exists(text[:4096])
    fix = "to read a file, pass a Path" if is_name else "give more text, or a smaller length"
    most = max(length + 1, length * math.ceil(samples / len(starts)))
    texts = [ids.to(device) for ids in read(pieces, tokenizer, starts, length + 1, most, fix)]
    # A model that is always given a first token of its own needs it in every window.
    begins = tokenizer("a")["input_ids"][0] != tokenizer("a", add_special_tokens=False)["input_ids"][0]

    inside, part = min(original, length), found.text_parts[0]
    reach = min(length, part.length or length) if part.hard_limit else length
    notes = [*warnings_of(found.main), *dict.fromkeys(note for change in changes.values() for note in change.notes)]
    if recorded := record.summary(checkpoint.config):
        notes.append(f"{UNCHANGED} and {SLIDING} are the model without the {recorded} that its config records")
    try:
        near, far = _haystacks(stretches(texts, length, begins)[:samples], tokenizer, inside)
    except ValueError as error:
        near, far = [], []
        notes.append(f"retrieval was not measured: {error}")
    top = max(int(ids.max()) for ids in (*texts, *(each.needles for each in far), *(each.controls for each in far)))
    clock = Clock(report, _tokens(len(texts), near, far, length, inside, len(changes) + (reach == length)))

    runs: dict[str, _Run] = {}
    probe = None
    unchanged = Change(record.without(checkpoint.config))
    rivals: list[Rival] = []
    dropped: list[str] = []
    # Those that usually find most go first, so that the others can be dropped early.
    in_order = sorted(changes.items(), key=lambda item: item[0] not in capping.METHODS)
    for method, change in (*in_order, (UNCHANGED, unchanged)):
        scorer = Scorer(folder, change, top, device, precision, clock)
        try:
            scorer.cap()
        except ValueError as error:
            if methods is not None and len(changes) == 1:
                raise
            notes.append(f"{method} was not tried: {error}")
            continue
        long = scorer.losses(method, texts, reach if method == UNCHANGED else length)
        short = scorer.losses(f"{method}, short", texts, inside) if scorer.by_length else long[:inside]
        loss, retrieval = float(long[inside:].mean()), None
        if far and len(long) == length:
            retrieval = scorer.retrieval(method, far, ranges, partial(is_clearly_behind, rivals, loss))
            if retrieval.overall.asked == sum(len(each.needles) for each in far):
                rivals.append(Rival(retrieval.outcomes, loss))
            else:
                dropped.append(method)
        runs[method] = _Run(long, short, retrieval)
        if method == UNCHANGED:
            slid = torch.cat((short, *scorer.sliding(SLIDING, texts, inside, length, begins)))
            cut = [replace(each, ids=tail(each.ids, inside - needles.WORDS, begins)) for each in far]
            runs[SLIDING] = _Run(slid, short, scorer.retrieval(SLIDING, cut, ranges) if far else None)
            if near:
                count = len(near[0].needles)
                probe = Probe(
                    len(near), count, 1 / count, scorer.retrieval("inside", near, _ranges(inside, len(ranges)))
                )
        del scorer  # before the next model is loaded
    clock.finish()

    steps = _ranges(length, _CURVE_POINTS)
    scores = _scores(runs, inside, length, ranges, steps)
    if dropped:
        notes.append(f"clearly behind, and so asked for fewer needles or none: {', '.join(dropped)}")
    if length <= original:
        notes.append(f"the model already takes {original:,} tokens, so there is nothing to extend")
    if any(run.long.isnan().any() for run in runs.values()):
        notes.append("some losses are NaN" + ("; try float32" if dtype != "float32" else ""))
    advice = _recommendation(probe, scores, part.rule is not None) if probe and length > original else None
    return Evaluation(
        checkpoint.name, length, original, starts, ranges, steps, scores, notes, checkpoint.commit, probe, advice
    )


def check_causal(model: Model, checkpoint: Checkpoint, task: str) -> None:
    if not (model.main.causal and model.text_parts):
        raise ValueError(f"{task} needs a causal language model, but {checkpoint.name} is a {model.model_type}")


def default_methods(model: Model) -> list[str]:
    """Without a hard limit, to extrapolate is to run unchanged. A sliding window is always tried."""
    useless = {REPEAT, capping.WINDOW, *(() if model.text_parts[0].hard_limit else (EXTRAPOLATE,))}
    return [method for method in (*methods_for(model), *capping_methods(model)) if method not in useless]


def _haystacks(texts: list[Tensor], tokenizer: Any, inside: int) -> tuple[list[Haystack], list[Haystack]]:
    """The same needles in the first `inside` tokens of each text, and in the whole of it."""
    if not texts:
        return [], []
    words = needles.words_of(tokenizer)
    count = needles.count_for(inside, len(words))
    near = [needles.plant(ids[:inside], words, count, seed) for seed, ids in enumerate(texts)]
    return near, [needles.plant(ids, words, count, seed) for seed, ids in enumerate(texts)]


def _tokens(texts: int, near: list[Haystack], far: list[Haystack], length: int, inside: int, methods: int) -> int:
    """About how many the whole evaluation reads."""
    short, long = (sum(tokens_to_search(len(each.ids), len(each.needles)) for each in some) for some in (near, far))
    sliding = 2 * (length - inside) * texts
    return max(methods, 1) * (length * texts + long) + sliding + 2 * short


def _scores(
    runs: dict[str, _Run], inside: int, length: int, ranges: list[tuple[int, int]], steps: list[tuple[int, int]]
) -> list[Score]:
    baseline = float(runs[UNCHANGED].short.mean())
    scores = [
        Score(
            method,
            _mean(long, inside, length),
            float(short.mean()),
            float(short.mean()) - baseline,
            [_mean(long, *bucket) for bucket in ranges],
            [_mean(long, *step) for step in steps],
            retrieval,
        )
        for method, (long, short, retrieval) in runs.items()
    ]
    return sorted(scores, key=lambda score: (_loss_beyond(score), score.method not in (UNCHANGED, SLIDING)))


def _loss_beyond(score: Score) -> float:
    return math.inf if score.beyond is None or math.isnan(score.beyond) else score.beyond


def _recommendation(probe: Probe, scores: list[Score], has_rule: bool) -> Recommendation:
    found = {score.method: score.retrieval for score in scores if score.retrieval is not None}
    advice = recommend(probe, found, {score.method: _loss_beyond(score) for score in scores}, (SLIDING, UNCHANGED))
    return replace(advice, replaces_scaling=has_rule and advice.method not in (None, EXTRAPOLATE, *capping.METHODS))


def _original_length(model: Model, checkpoint: Checkpoint, trained_length: int | None) -> int:
    check_causal(model, checkpoint, "evaluate")
    check_trained_length(model, trained_length)
    part = model.text_parts[0]
    original = trained_length or part.length or part.trained_length
    if original is None:
        raise ValueError(f"the config of {checkpoint.name} does not say what it was trained at; give trained_length=")
    if part.hard_limit and part.length is not None and original > part.length:
        raise ValueError(f"trained_length={original} is over the model's limit of {part.length:,}; lower it")
    return original


def _changes(
    model: Model, checkpoint: Checkpoint, methods: Sequence[str] | None, length: int, original: int, trained: int | None
) -> dict[str, Change]:
    if isinstance(methods, str):
        raise TypeError(f"methods must be a list of names; pass [{methods!r}]")
    chosen = [check_method(model, method) for method in (default_methods(model) if methods is None else methods)]
    changes = {m: lengthen(model, checkpoint.config, Request(m, length, trained)) for m in chosen if length > original}
    for change in changes.values() if methods is not None else ():
        check_recorded(change.config)  # now, and not after the baselines have run
    return changes


def _ranges(length: int, count: int) -> list[tuple[int, int]]:
    count = min(count, length)
    return [(length * i // count, length * (i + 1) // count) for i in range(count)]


def _mean(losses: Tensor, first: int, end: int) -> float | None:
    return float(losses[first:end].mean()) if first < end <= len(losses) else None

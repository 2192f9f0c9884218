"""A causal model's loss by position, as it is and under each way of extending it."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from posenc import _extras, _text, checks
from posenc._progress import ProgressCallback, silent
from posenc.pretrained import limits, running
from posenc.pretrained.checkpoint import Checkpoint
from posenc.pretrained.description import Model, describe, warnings_of
from posenc.pretrained.kinds import EXTRAPOLATE, Change, Request
from posenc.pretrained.methods import check_method, check_trained_length, lengthen, methods_for
from posenc.pretrained.parts import describe_checkpoint, with_weights
from posenc.pretrained.patching import patch

UNCHANGED, SLIDING = "unchanged", "sliding window"
_CURVE_POINTS = 32
_DTYPES = ("float32", "bfloat16", "float16")
#: Tokens read past the last one needed, since where text is cut changes the tokens just before.
_MARGIN = 16


@dataclass(frozen=True)
class Score:
    """One method's mean losses, in nats per token. A loss is None where the model cannot run.

    Attributes:
        beyond: over the positions past the original length; None too where the text has none.
        inside: on an input of only the original length.
        cost: `inside`, less that of the unchanged model.
        buckets: over each of `Evaluation.buckets`.
        curve: over each of `Evaluation.steps`.
    """

    method: str
    beyond: float | None
    inside: float
    cost: float
    buckets: list[float | None]
    curve: list[float | None] = field(repr=False)


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` measured.

    Attributes:
        starts: the characters of the text at which the samples begin.
        buckets: ranges of positions, each from its first to one past its last.
        steps: finer ranges, for a plot.
        scores: from the lowest loss beyond the original length to the highest.
        commit: that of a model on the hub.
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
    report: ProgressCallback = silent,
) -> Evaluation:
    """Measure a causal model on `length` tokens: unchanged, through a sliding window, and as `extend` would write it.

    The loss at position `p` is that of predicting token `p + 1`. The sliding window is the unchanged model on windows
    of its original length, half a window apart. Memory holds one model, its KV cache and the logits of 512 tokens.

    Args:
        text: the text itself, whole or in pieces; or a `Path` to a file or folder.
        methods: those of `extend` to try; by default all that apply.
        starts: the characters at which samples begin. Losses are means over the samples.
        buckets: into how many equal ranges the positions are split.
        trained_length: the model's original length, where the config does not tell the truth about it.
        revision: as in `load`, and so is `subfolder`.

    Examples:
        >>> found = evaluate("distilbert/distilgpt2", Path("book.txt"), length=1100, methods=[])  # doctest: +SKIP
        >>> [score.method for score in found.scores]  # doctest: +SKIP
        ['sliding window', 'unchanged']
    """
    length = checks.integer("length", length, 2, 2**31)
    ranges = _ranges(length, checks.integer("buckets", buckets, 1))
    starts = sorted({checks.integer("start", start, 0) for start in starts}) or [0]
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
    samples = [ids.to(device) for ids in _samples(pieces, tokenizer, starts, length + 1, fix)]
    # A model that is always given a first token of its own needs it in every window.
    begins = tokenizer("a")["input_ids"][0] != tokenizer("a", add_special_tokens=False)["input_ids"][0]

    inside, part = min(original, length), found.text_parts[0]
    reach = min(length, part.length or length) if part.hard_limit else length
    runs: dict[str, tuple[Tensor, Tensor]] = {}
    for method, change in {UNCHANGED: Change(checkpoint.config), **changes}.items():
        runner = _Runner(folder, change, samples, device, precision, report)
        long = runner.losses(method, reach if method == UNCHANGED else length)
        runs[method] = long, runner.losses(f"{method}, short", inside) if runner.by_length else long[:inside]
        if method == UNCHANGED:
            short = runs[method][1]
            runs[SLIDING] = torch.cat((short, *runner.sliding(inside, length, begins))), short
        del runner  # before the next model is loaded

    steps, baseline = _ranges(length, _CURVE_POINTS), float(runs[UNCHANGED][1].mean())
    scores = [
        Score(
            method,
            _mean(long, inside, length),
            float(short.mean()),
            float(short.mean()) - baseline,
            [_mean(long, *bucket) for bucket in ranges],
            [_mean(long, *step) for step in steps],
        )
        for method, (long, short) in runs.items()
    ]
    scores.sort(key=lambda score: math.inf if score.beyond is None or math.isnan(score.beyond) else score.beyond)
    notes = [*warnings_of(found.main), *dict.fromkeys(note for change in changes.values() for note in change.notes)]
    if length <= original:
        notes.append(f"the model already takes {original:,} tokens, so there is nothing to extend")
    if any(long.isnan().any() for long, _ in runs.values()):
        notes.append("some losses are NaN" + ("; try float32" if dtype != "float32" else ""))
    return Evaluation(checkpoint.name, length, original, starts, ranges, steps, scores, notes, checkpoint.commit)


class _Runner:
    """One changed model, and the samples to score."""

    def __init__(
        self,
        folder: Path,
        change: Change,
        samples: list[Tensor],
        device: torch.device,
        dtype: Any,
        report: ProgressCallback,
    ) -> None:
        kind = running.language_model_class(change.config["model_type"])
        self.network, missing = running.load_network(folder, change.config, kind, dtype, change.tables)
        if missing:
            raise ValueError(f"the checkpoint lacks {missing[0]}, so its loss would mean nothing; use a language model")
        if (top := max(int(ids.max()) for ids in samples)) >= len(self.network.get_input_embeddings().weight):
            raise ValueError(f"the tokenizer gives token {top:,}, which the model lacks; use the model's own tokenizer")
        self.network.to(device)
        self.samples, self.report = samples, report
        rule = getattr(describe(change.config).text_parts[0].encoding, "scaling", None)
        self.by_length = rule is not None and rule.depends_on_length

    def losses(self, task: str, length: int) -> Tensor:
        """At each position, the mean over the samples."""
        advance = self._progress(task, length)
        return torch.stack([self._score(ids[: length + 1], 0, advance) for ids in self.samples]).mean(0)

    def sliding(self, window: int, length: int, begins: bool) -> Iterator[Tensor]:
        """The same for the positions from `window` on, a stride at a time."""
        stride = max(window // 2, 1)
        firsts = range(window, length, stride)
        advance = self._progress(SLIDING, len(firsts) * window)
        for first in firsts:
            end = min(first + stride, length)
            windows = [torch.cat((ids[:begins], ids[end - window + begins : end + 1])) for ids in self.samples]
            yield torch.stack([self._score(ids, window - (end - first), advance) for ids in windows]).mean(0)

    def _score(self, ids: Tensor, first: int, advance: Callable[[int], None]) -> Tensor:
        if self.by_length:  # or each chunk would be scaled for its own end, unlike in one pass over the whole
            patch(self.network, length=len(ids) - 1)
        losses, before = [], 0
        for done, logits in running.logits_in_chunks(self.network, ids[:-1], first):
            losses.append(F.cross_entropy(logits.float(), ids[done + 1 - len(logits) : done + 1], reduction="none"))
            advance(done - before)
            before = done
        return torch.cat(losses).cpu().double()

    def _progress(self, task: str, tokens: int) -> Callable[[int], None]:
        done, total = 0, tokens * len(self.samples)

        def advance(count: int) -> None:
            nonlocal done
            done += count
            self.report(task, done, total)

        advance(0)
        return advance


def _original_length(model: Model, checkpoint: Checkpoint, trained_length: int | None) -> int:
    if not (model.main.family.causal and model.text_parts):
        raise ValueError(f"evaluate needs a causal language model, but {checkpoint.name} is a {model.model_type}")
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
    if methods is None:
        # Where there is no hard limit, to extrapolate is to run unchanged.
        methods = [m for m in methods_for(model) if m != EXTRAPOLATE or model.text_parts[0].hard_limit]
    chosen = [check_method(model, method) for method in methods]
    return {m: lengthen(model, checkpoint.config, Request(m, length, trained)) for m in chosen if length > original}


def _samples(pieces: Iterator[str], tokenizer: Any, starts: list[int], count: int, fix: str) -> Iterator[Tensor]:
    """`count` tokens from each start, holding and tokenizing little more of the text than that."""
    held, offset = "", 0  # `held` begins at character `offset`
    for start in starts:
        size = 4 * (count + _MARGIN)
        while True:
            for piece in itertools.chain([""], pieces):
                held += piece
                dropped = min(start - offset, len(held))
                held, offset = held[dropped:], offset + dropped
                if len(held) >= size:
                    break
            ids = tokenizer(held[:size], verbose=False)["input_ids"]
            if len(held) < size or len(ids) >= count + _MARGIN:
                break
            size *= 2
        if len(ids) < count:
            where = f" from character {start:,} on" if start else ""
            raise ValueError(f"the text has {len(ids):,} tokens{where}, but length={count - 1} needs {count:,}; {fix}")
        yield torch.tensor(ids[:count])


def _ranges(length: int, count: int) -> list[tuple[int, int]]:
    count = min(count, length)
    return [(length * i // count, length * (i + 1) // count) for i in range(count)]


def _mean(losses: Tensor, first: int, end: int) -> float | None:
    return float(losses[first:end].mean()) if first < end <= len(losses) else None

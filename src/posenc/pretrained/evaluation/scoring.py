"""One changed model's losses and needles on samples of a text."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from posenc._progress import ProgressCallback
from posenc.pretrained.describe.description import describe
from posenc.pretrained.describe.readers import Change
from posenc.pretrained.evaluation import needles, questions, samples
from posenc.pretrained.evaluation.needles import Haystack, Retrieval
from posenc.pretrained.runtime import running
from posenc.pretrained.runtime.patching import patch
from posenc.pretrained.source import record

ALL = "all methods"
_ROWS = 32  # of logits at once, so that their softmax stays in the cache


class Clock:
    """Reports the tokens read for the task in hand, and for all of them, from which the time left follows."""

    def __init__(self, report: ProgressCallback, total: int) -> None:
        self.report, self.total, self.done = report, total, 0
        self.task, self.task_total, self.task_done = "", 0, 0
        report(ALL, 0, total)

    def start(self, task: str, total: int) -> None:
        self.task, self.task_total, self.task_done = task, total, 0
        self.advance(0)

    def advance(self, tokens: int) -> None:
        self.task_done += tokens
        self.done += tokens
        self.report(self.task, self.task_done, self.task_total)
        self.report(ALL, min(self.done, self.total - 1), self.total)  # the total is an estimate

    def finish(self) -> None:
        self.report(ALL, self.total, self.total)


def tokens_to_search(length: int, count: int) -> int:
    """Those of a sample, and about as many as the questions on `count` needles and their controls take."""
    return length + 3 * count * needles.WORDS


class Scorer:
    def __init__(self, folder: Path, change: Change, top: int, device: torch.device, dtype: Any, clock: Clock) -> None:
        """`top` is the highest token that it will be given."""
        kind = running.language_model_class(change.config["model_type"])
        self.network, missing = running.load_network(folder, change.config, kind, dtype, change.tables)
        if missing:
            raise ValueError(f"the checkpoint lacks {missing[0]}, so its loss would mean nothing; use a language model")
        if top >= len(self.network.get_input_embeddings().weight):
            raise ValueError(f"the tokenizer gives token {top:,}, which the model lacks; use the model's own tokenizer")
        self.network.to(device)
        self.clock, self.capping = clock, record.method_in(change.config)
        parts = describe(change.config).text_parts
        rule = getattr(parts[0].encoding, "scaling", None)
        self.rule_by_length = rule if rule is not None and rule.depends_on_length else None
        self.by_length = self.rule_by_length is not None and self.capping is None
        self.counts_slots = any(part.scheme in ("alibi", "t5") for part in parts)

    def cap(self) -> None:
        """Apply the method that the config records, if it has one."""
        if self.capping is not None:  # naming a rule fixes its frequencies, which would change from chunk to chunk
            patch(self.network, scaling=self.rule_by_length, **self.capping.settings())

    def losses(self, task: str, texts: Sequence[Tensor], length: int) -> Tensor:
        """At each position, the mean over the texts."""
        self.clock.start(task, length * len(texts))
        return torch.stack([self._losses(ids[: length + 1], 0) for ids in texts]).mean(0)

    def sliding(self, task: str, texts: Sequence[Tensor], window: int, length: int, begins: bool) -> Iterator[Tensor]:
        """The same for the positions from `window` on, a stride at a time."""
        stride = max(window // 2, 1)
        firsts = range(window, length, stride)
        self.clock.start(task, len(firsts) * window * len(texts))
        for first in firsts:
            end = min(first + stride, length)
            windows = [samples.tail(ids[: end + 1], window + 1, begins) for ids in texts]
            yield torch.stack([self._losses(ids, window - (end - first)) for ids in windows]).mean(0)

    def retrieval(
        self,
        task: str,
        haystacks: Sequence[Haystack],
        buckets: Sequence[tuple[int, int]],
        is_hopeless: Callable[[list[bool]], bool] = lambda outcomes: False,
    ) -> Retrieval:
        """`is_hopeless` gets the outcomes before each sample, and may leave that out. The first has the controls."""
        count = len(haystacks[0].needles)
        self.clock.start(f"{task}, needles", sum(tokens_to_search(len(each.ids), count) for each in haystacks))
        found: list[bool] = []
        controls: list[bool] = []
        for haystack in haystacks:
            if is_hopeless(found):
                self.clock.advance(tokens_to_search(len(haystack.ids), count))
                continue
            self._scale_for(len(haystack.ids) + needles.WORDS)
            for chunk in running.read_in_chunks(self.network, haystack.ids, len(haystack.ids)):
                self.clock.advance(chunk.tokens)
            reader = questions.reader_for(self.network, chunk.cache, self.counts_slots)
            found += questions.found(reader, haystack.needles)
            controls = controls or questions.found(reader, haystack.controls)
            self.clock.advance(tokens_to_search(0, count))
            del reader, chunk  # before the next cache is filled
        return needles.summarize(haystacks[: len(found) // count], found, controls, buckets)

    def _losses(self, ids: Tensor, first: int) -> Tensor:
        self._scale_for(len(ids) - 1)
        losses = []
        for chunk in running.read_in_chunks(self.network, ids[:-1], first):
            targets = ids[chunk.end + 1 - len(chunk.logits) : chunk.end + 1]
            for logits, wanted in zip(chunk.logits.split(_ROWS), targets.split(_ROWS), strict=True):
                losses.append(F.cross_entropy(logits.float(), wanted, reduction="none"))
            self.clock.advance(chunk.tokens)
        return torch.cat(losses).cpu().double()

    def _scale_for(self, length: int) -> None:
        if self.by_length:  # or each chunk would be scaled for its own end, unlike in one pass over the whole
            patch(self.network, length=length)

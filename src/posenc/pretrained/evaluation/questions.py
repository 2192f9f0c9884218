"""Asking a model for many continuations of one text, which it reads only once."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from posenc.pretrained.evaluation.needles import CUE, WORDS
from posenc.pretrained.runtime import running

#: Which needle gives the first words, and which the rest.
Pair = tuple[int, int]
_ENDING = WORDS - CUE


@torch.inference_mode()
def found(reader: "Reader", needles: Tensor) -> list[bool]:
    """For each needle, whether its own ending is likelier after its first words than every other needle's.

    An ending is no likelier than its first word, which rules most rivals out. The rest are tried in growing numbers,
    likeliest first, until one wins.
    """
    count = len(needles)
    firsts = reader.begin(needles)
    own = firsts.diagonal() + reader.rest(needles, [(cue, cue) for cue in range(count)])
    rivals = []
    for cue, scores in enumerate(firsts):
        likeliest = scores.argsort(descending=True)[: int((scores >= own[cue]).sum())]
        rivals.append([other for other in likeliest.tolist() if other != cue])
    is_found, tried = own.isfinite().tolist(), 0
    while True:
        undecided = [cue for cue in range(count) if is_found[cue]]
        pairs = [(cue, other) for cue in undecided for other in rivals[cue][tried : 2 * tried + 1]]
        if not pairs:
            return is_found
        for (cue, other), rest in zip(pairs, reader.rest(needles, pairs), strict=True):
            is_found[cue] = is_found[cue] and bool(firsts[cue, other] + rest < own[cue])
        tried = 2 * tried + 1


class Reader:
    """A model that has read a text into `cache`. It gives each continuation a copy of that, which any model allows."""

    def __init__(self, network: Any, cache: Any) -> None:
        self.network, self.cache = network, cache

    def begin(self, needles: Tensor) -> Tensor:
        """After the first words of each needle, the log-probability of the next word of each: `(needles, needles)`."""
        return torch.stack([self._after(needle[:CUE], 1)[0, needles[:, CUE]] for needle in needles])

    def rest(self, needles: Tensor, pairs: Sequence[Pair]) -> Tensor:
        """For each pair, the log-probability of the words after that one. `begin` comes first."""
        joined = [torch.cat((needles[cue, :CUE], needles[other, CUE:])) for cue, other in pairs]
        return torch.stack([self._after(ids[:-1], _ENDING - 1).gather(1, ids[CUE + 1 :, None]).sum() for ids in joined])

    def _after(self, ids: Tensor, kept: int) -> Tensor:
        logits, _ = running.continued(self.network, copy.deepcopy(self.cache), input_ids=ids[None], logits_to_keep=kept)
        return logits[0, -kept:].float().log_softmax(1)


class BranchingReader(Reader):
    """It appends all continuations to the one cache, under a mask that shows each only the text and itself."""

    def __init__(self, network: Any, cache: Any) -> None:
        super().__init__(network, cache)
        self.length = self.cues = cache.get_seq_length()

    def begin(self, needles: Tensor) -> Tensor:
        self.cues = self.cache.get_seq_length()  # where the first words of the first needle will lie
        step = running.CHUNK // CUE
        parts = [self._branches(some[:, :CUE], None, 1)[:, 0, needles[:, CUE]] for some in needles.split(step)]
        return torch.cat(parts)

    def rest(self, needles: Tensor, pairs: Sequence[Pair]) -> Tensor:
        sums = []
        for some in torch.tensor(pairs, device=needles.device).split(running.CHUNK // _ENDING):
            endings = needles[some[:, 1], CUE:]
            scores = self._branches(endings[:, :-1], some[:, 0], _ENDING - 1)
            sums.append(scores.gather(2, endings[:, 1:, None]).sum((1, 2)))
        return torch.cat(sums)

    def _branches(self, ids: Tensor, cues: Tensor | None, kept: int) -> Tensor:
        """Log-probabilities after the last `kept` tokens of each row, which follows the text and then its cue."""
        (rows, width), cached = ids.shape, self.cache.get_seq_length()
        slots = torch.arange(cached + ids.numel(), device=ids.device)
        new = slots[cached:, None]
        row, step = (new - cached) // width, (new - cached) % width
        mask = (slots < self.length) | ((slots >= new - step) & (slots <= new))
        if cues is not None:
            mask |= (slots - self.cues) // CUE == cues[row]
        positions = mask.sum(1)[None] - 1
        if self.network.config._attn_implementation != "sdpa":
            mask = (~mask).to(self.network.dtype) * torch.finfo(self.network.dtype).min
        wanted = (step[:, 0] >= width - kept).nonzero()[:, 0]
        logits, _ = running.continued(
            self.network, self.cache, input_ids=ids.reshape(1, -1), position_ids=positions,
            attention_mask=mask[None, None], logits_to_keep=wanted,
        )  # fmt: skip
        return logits[0].float().log_softmax(1).view(rows, kept, -1)


def reader_for(network: Any, cache: Any, counts_slots: bool) -> Reader:
    """Branches need layers that keep every key and nothing else, and a model that follows the position ids."""
    is_plain = all(type(layer).__name__ == "DynamicLayer" for layer in getattr(cache, "layers", [None]))
    counts_slots = counts_slots or any(
        buffer.ndim == 4 for buffer in network.buffers()
    )  # a mask of its own, as GPT-Neo's
    can_branch = is_plain and not counts_slots and "position_ids" in inspect.signature(network.forward).parameters
    return (BranchingReader if can_branch else Reader)(network, cache)

"""Runs of the whole model on changed inputs: which axis is the batch, and does order reach the output?"""

import itertools
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from posenc.identify import noise
from posenc.migrate.probe.attention import SHORT
from posenc.migrate.record.example import Example, repeated
from posenc.migrate.record.recorder import Recorder, Recording

_MOST_PREFIX_TOKENS = 2  # such as a class token, that a model puts before the others


class UnwatchableError(TypeError):
    """The model runs, but not while it is watched."""


class Experiments:
    """`whole` is the run on the example. The others are on `short`, its first tokens, whose own run is `base`."""

    def __init__(self, model: nn.Module, example: Example) -> None:
        self.example, self.batch_dim = example, example.batch_dim
        self.recorder, self.whole = _first_run(model, example)
        short = example.resized(SHORT, may_grow=False)
        base = self.recorder.attempt(short) if (example.length or 0) > SHORT else None
        self.short, self.base = (short, base) if base else (example, self.whole)
        self.lead = self.short.lead

    @cached_property
    def copies(self) -> tuple[Example, Recording] | None:
        """A run on a batch of another size, whose rows are all the same."""
        for example in self.short.batches(3 if self.short.rows == 2 else 2):
            if recording := self.recorder.attempt(example):
                return example, recording
        return None

    @cached_property
    def other_batch(self) -> Recording | None:
        """A run in which only the batch differs. For a model with a fixed batch size, the rows are reversed."""
        if self.copies:
            return self.copies[1]
        if self.lead is None or self.batch_dim is None:
            return None
        axis, rows = self.batch_dim, self.short.rows
        flipped = self.short.changed(
            lambda x: x.tensor.flip(axis) if x.tensor.shape[axis:][:1] == (rows,) else x.tensor
        )
        return self.recorder.attempt(flipped)

    def attention_across_rows(self) -> str | None:
        """The path of an `nn.MultiheadAttention` that takes the batch for its sequence."""
        for path, after in (self.copies[1].queries if self.copies else {}).items():
            before = self.base.queries.get(path, after)
            seq_axis = int(bool(self.recorder.model.get_submodule(path).batch_first))
            if len(before) == len(after) == 3 and [before[n] != after[n] for n in (seq_axis, 1 - seq_axis)] == [
                True,
                False,
            ]:
                return path
        return None

    def rows_differ(self) -> bool:
        """Whether equal rows of a batch give different outputs, for another reason than chance."""
        if not self.copies:
            return False
        example, recording = self.copies
        for before, after in zip(self.base.outputs, recording.outputs, strict=False):
            axes = batch_axes(before, after)
            if len(axes) != 1 or not after.is_floating_point():
                continue
            axis = axes[0]
            rows = self.short.rows
            if before.shape[axis] == rows and _distance(after, after.narrow(axis, 0, 1)) > 10 * noise(after):
                again = self.recorder.attempt(example, other_seed=True)
                return again is not None and all(map(torch.equal, again.outputs, recording.outputs))
        return False

    def is_order_blind(self) -> bool:
        """Whether shuffling the tokens only shuffles the output, although other tokens would change it."""
        if self.lead is None or self.lead.ndim < 1 + (self.batch_dim is not None):
            return False
        axis, tokens = self.short.axis, self.short.with_variety().parts[0].tensor
        order = self._shuffle(axis)
        shuffled = tokens.index_select(axis, order.to(tokens.device))
        if torch.equal(shuffled, tokens):
            return False
        variants = tokens, shuffled, repeated(tokens, axis, len(order))
        runs = [self.recorder.attempt(self.short.with_lead(lead)) for lead in variants]
        if not all(runs):
            return False
        responds = False
        for before, after, other in zip(*(run.outputs for run in runs if run), strict=False):
            if not before.is_floating_point() or not before.shape == after.shape == other.shape:
                continue
            along = [n for n, size in enumerate(before.shape) if 0 <= size - len(order) <= _MOST_PREFIX_TOKENS]
            subsets = (subset for count in range(3) for subset in itertools.combinations(along, count))
            if not any(_distance(_reordered(before, subset, order), after) <= noise(before) for subset in subsets):
                return False
            responds |= _distance(before, other) > 10 * noise(before)
        return responds

    def _shuffle(self, axis: int) -> Tensor:
        """An order that moves no padding, nor the first and last tokens, which models often pick out by index."""
        assert self.lead is not None
        length = self.lead.shape[axis]
        movable = torch.ones(length, dtype=torch.bool, device="cpu")
        for mask in (part.tensor for part in self.short.parts[1:]):
            if mask.ndim == 2 and _is_padding_mask(mask, length):
                by_token = mask if mask.shape[1] == length else mask.T
                movable &= (by_token == by_token[:, :1]).all(0).cpu()
        places = movable.nonzero()[:, 0]
        places = places[1:-1] if len(places) > 3 else places
        order = torch.arange(length, device="cpu")
        order[places] = places.roll(1)
        return order


def batch_axes(before: Any, after: Any) -> list[int]:
    """The axes of a value that follow the batch, from two runs in which only the batch differs."""
    if not isinstance(before, Tensor) or not isinstance(after, Tensor) or before.ndim != after.ndim:
        return []
    if before.shape != after.shape:
        return [axis for axis in range(before.ndim) if before.shape[axis] != after.shape[axis]]
    if _distance(before, after) <= noise(before):
        return []
    return [axis for axis in range(before.ndim) if _distance(before.flip(axis), after) <= noise(before)]


def _first_run(model: nn.Module, example: Example) -> tuple[Recorder, Recording]:
    recorder = Recorder(model)
    if recording := recorder.attempt(example):
        return recorder, recording
    recorder = Recorder(model, copies_all=True)  # some operators refuse the mode that spares the copy
    try:
        return recorder, recorder.run(example)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
    recorder.run_unwatched(example)  # if this fails too, the example is wrong
    raise UnwatchableError(f"the model could not be run while it was watched, since it raised {cause}")


def _is_padding_mask(mask: Tensor, length: int) -> bool:
    is_causal = mask.shape == (length, length) and length > 2 and len(mask.unique(dim=0)) == length
    return length in mask.shape and len(mask.unique()) <= 2 and not is_causal


def _reordered(x: Tensor, axes: tuple[int, ...], order: Tensor) -> Tensor:
    for axis in axes:
        prefix = x.shape[axis] - len(order)
        x = x.index_select(axis, torch.cat((torch.arange(prefix, device="cpu"), order + prefix)).to(x.device))
    return x


def _distance(a: Tensor, b: Tensor) -> float:
    return float((a.cpu().double() - b.cpu().double()).nan_to_num(0).abs().max()) if a.numel() else 0.0

"""Runs of the whole model on changed inputs: which axis is the batch, and does order reach the output?"""

import itertools
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from posenc._ops.torch_compat import tree_map_only
from posenc.identify import noise
from posenc.migrate.record.recorder import Inputs, Recorder, Recording
from posenc.migrate.record.sandbox import tensors_in

_MOST_ATTEMPTS = 24
_MOST_PREFIX_TOKENS = 2  # such as a class token, that a model puts before the others


class Experiments:
    """`base` is the run on the example. The example's `lead` tensor is the one taken to hold the tokens."""

    def __init__(self, model: nn.Module, inputs: Inputs, batch_dim: int | None) -> None:
        self.inputs, self.batch_dim = inputs, batch_dim
        self.tensors = list({id(tensor): tensor for tensor in tensors_in(inputs)}.values())
        self.lead = max((tensor for tensor in self.tensors if tensor.ndim), key=_likeness_to_tokens, default=None)
        if self.lead is not None and batch_dim is not None and batch_dim >= self.lead.ndim:
            raise ValueError(
                f"batch_dim={batch_dim} is no axis of the example, whose shape is {tuple(self.lead.shape)}; "
                "name its batch axis, or pass None if it has none"
            )
        self.recorder = Recorder(model)
        self.base = self.recorder.run(inputs)

    def changed(self, change: Callable[[Tensor], Tensor]) -> Inputs:
        new = {id(tensor): change(tensor) for tensor in self.tensors}
        return tree_map_only(Tensor, lambda tensor: new[id(tensor)], self.inputs)  # type: ignore[no-any-return]

    @cached_property
    def copies(self) -> tuple[Inputs, Recording] | None:
        """A run on a batch that is one row larger, and whose rows are all the same."""
        if self.lead is None or self.batch_dim is None:
            return None
        rows = self.lead.shape[self.batch_dim]
        choices = itertools.product(*(self._possible_batch_axes(tensor, rows) for tensor in self.tensors))
        for choice in itertools.islice(choices, _MOST_ATTEMPTS):
            axes = dict(zip(map(id, self.tensors), choice, strict=True))
            inputs = self.changed(lambda tensor: _first_row(tensor, axes[id(tensor)], rows + 1))  # noqa: B023
            if recording := self.recorder.attempt(inputs):
                return inputs, recording
        return None

    @cached_property
    def other_batch(self) -> Recording | None:
        """A run in which only the batch differs. For a model with a fixed batch size, the rows are reversed."""
        if self.copies:
            return self.copies[1]
        if self.lead is None or self.batch_dim is None:
            return None
        axis, rows = self.batch_dim, self.lead.shape[self.batch_dim]
        return self.recorder.attempt(self.changed(lambda x: x.flip(axis) if x.shape[axis:][:1] == (rows,) else x))

    @cached_property
    def other_tokens(self) -> Recording | None:
        """A run with the ids in reverse order, which tells a table of tokens from a table of positions."""
        return self.recorder.attempt(self.changed(lambda x: x.flip(tuple(range(x.ndim))) if _holds_ids(x) else x))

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
        inputs, recording = self.copies
        for before, after in zip(self.base.outputs, recording.outputs, strict=False):
            axes = batch_axes(before, after)
            if len(axes) != 1 or not after.is_floating_point():
                continue
            axis = axes[0]
            rows = self.lead.shape[self.batch_dim]  # type: ignore[union-attr, index]
            if before.shape[axis] == rows and _distance(after, after.narrow(axis, 0, 1)) > 10 * noise(after):
                again = self.recorder.attempt(inputs, other_seed=True)
                return again is not None and all(map(torch.equal, again.outputs, recording.outputs))
        return False

    def is_order_blind(self) -> bool:
        """Whether shuffling the tokens only shuffles the output, although other tokens would change it."""
        if self.lead is None or self.lead.ndim < 1 + (self.batch_dim is not None):
            return False
        axis = 1 if self.batch_dim == 0 else 0
        order = self._shuffle(axis)
        tokens = _with_variety(self.lead, axis)
        shuffled = tokens.index_select(axis, order.to(tokens.device))
        if torch.equal(shuffled, tokens):
            return False
        variants = tokens, shuffled, _first_row(tokens, axis, len(order))
        runs = [self.recorder.attempt(self.changed(lambda x: new if x is self.lead else x)) for new in variants]  # noqa: B023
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

    def _possible_batch_axes(self, tensor: Tensor, rows: int) -> list[int | None]:
        """The likeliest first. An input may have its batch elsewhere than the lead, or have none, as masks do."""
        if tensor is self.lead:
            return [self.batch_dim]
        axes: list[int | None] = [axis for axis, size in enumerate(tensor.shape) if size == rows]
        axes.sort(key=lambda axis: axis != self.batch_dim)
        return [*axes, None]

    def _shuffle(self, axis: int) -> Tensor:
        """An order that moves no padding, nor the first and last tokens, which models often pick out by index."""
        assert self.lead is not None
        length = self.lead.shape[axis]
        movable = torch.ones(length, dtype=torch.bool, device="cpu")
        for mask in self.tensors:
            if mask is not self.lead and mask.ndim == 2 and _is_padding_mask(mask, length):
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


def _likeness_to_tokens(x: Tensor) -> int:
    """Ids or embeddings rank above a matrix of features or a mask, and those above a vector."""
    is_ids = x.ndim == 2 and not x.is_floating_point() and x.dtype != torch.bool
    return 3 if is_ids else min(x.ndim, 3)


def _first_row(tensor: Tensor, axis: int | None, count: int) -> Tensor:
    return tensor if axis is None else torch.cat([tensor.narrow(axis, 0, 1)] * count, axis)


def _with_variety(tokens: Tensor, axis: int) -> Tensor:
    """Examples are often all zeros or all ones, which no shuffle would change."""
    if tokens.dtype == torch.bool or (tokens != tokens.narrow(axis, 0, 1)).any():
        return tokens
    noise = torch.randn(tokens.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(tokens.device)
    return tokens + (noise if tokens.is_floating_point() else noise > 0).to(tokens.dtype)


def _holds_ids(x: Tensor) -> bool:
    return not x.is_floating_point() and x.numel() > 0 and bool((x > 1).any())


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

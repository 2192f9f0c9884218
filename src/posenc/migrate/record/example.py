"""The user's example input, and made-up ones of its kind."""

import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from posenc._ops.torch_compat import tree_map_only
from posenc.identify import is_waves
from posenc.migrate.record.sandbox import tensors_in

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
#: Tokens are whatever carries content: ids, embeddings, pixels or sound. Waves are rotations that the caller has made.
Role = Literal["tokens", "mask", "positions", "waves", "other"]

_MOST_ATTEMPTS = 24


@dataclass(frozen=True)
class ExampleTensor:
    tensor: Tensor
    name: str  # of its argument
    role: Role


@dataclass(frozen=True)
class Example:
    """`parts` are the tensors in `inputs`, each once. The first is the `lead`, which is taken to hold the sequence."""

    inputs: Inputs
    parts: tuple[ExampleTensor, ...]
    batch_dim: int | None

    @classmethod
    def of(cls, model: nn.Module, inputs: Inputs, batch_dim: int | None) -> "Example":
        args, kwargs = inputs
        names = itertools.chain(inspect.signature(model.forward).parameters, itertools.repeat(""))
        named = [*zip(names, args, strict=False), *kwargs.items()]
        tensors = {id(x): (x, name) for name, value in reversed(named) for x in reversed(tensors_in(value))}
        found = [tensors[key] for key in dict.fromkeys(id(x) for _, value in named for x in tensors_in(value))]
        parts = [ExampleTensor(x, name, _role(x, name.lower(), index)) for index, (x, name) in enumerate(found)]
        parts.sort(key=lambda part: (part.role != "tokens", -_likeness_to_tokens(part.tensor)))
        example = cls(inputs, tuple(parts), batch_dim)
        if example.lead is not None and batch_dim is not None and batch_dim >= example.lead.ndim:
            raise ValueError(
                f"batch_dim={batch_dim} is no axis of the example, whose shape is {tuple(example.lead.shape)}; "
                "name its batch axis, or pass None if it has none"
            )
        return example

    @property
    def lead(self) -> Tensor | None:
        return self.parts[0].tensor if self.parts and self.parts[0].tensor.ndim else None

    @property
    def axis(self) -> int:
        """That of the sequence."""
        return int(self.batch_dim == 0)

    @property
    def rows(self) -> int:
        return 1 if self.lead is None or self.batch_dim is None else self.lead.shape[self.batch_dim]

    @property
    def length(self) -> int | None:
        """None unless the lead is a sequence, as an image is not."""
        return self.lead.shape[self.axis] if self.lead is not None and self._is_sequence(self.parts[0]) else None

    def changed(self, change: Callable[[ExampleTensor], Tensor]) -> "Example":
        parts = tuple(replace(part, tensor=change(part)) for part in self.parts)
        new = {id(old.tensor): part.tensor for old, part in zip(self.parts, parts, strict=True)}
        return replace(self, inputs=tree_map_only(Tensor, lambda x: new[id(x)], self.inputs), parts=parts)

    def with_lead(self, lead: Tensor) -> "Example":
        return self.changed(lambda part: lead if part is self.parts[0] else part.tensor)

    def with_variety(self) -> "Example":
        """Examples are often all zeros or all ones, which no shuffle would change."""
        tokens = self.lead
        if tokens is None or tokens.dtype == torch.bool or tokens.ndim <= self.axis:
            return self
        if (tokens != tokens.narrow(self.axis, 0, 1)).any():
            return self
        noise = torch.randn(tokens.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(tokens.device)
        return self.with_lead(tokens + (noise if tokens.is_floating_point() else noise > 0).to(tokens.dtype))

    def uniform(self, lowest_id: int = 0) -> "Example":
        """All tokens the same, none of them padding, and at positions that count up."""
        return self.changed(lambda part: self._uniform(part, lowest_id))

    def resized(self, length: int, may_grow: bool = True) -> "Example":
        """Each sequence cut to `length`, or continued with its last token."""
        sizes = {part.tensor.shape[self.axis] for part in self.parts if self._is_sequence(part)}
        sizes = {size for size in sizes if size > length or (may_grow and size > 1)}
        return self.changed(lambda part: self._resized(part, sizes, length))

    def batches(self, rows: int) -> Iterator["Example"]:
        """Guesses at a batch of copies of the first row. An input may have its batch on another axis, or none."""
        if self.lead is None or self.batch_dim is None:
            return
        choices = itertools.product([self.batch_dim], *map(self._possible_batch_axes, self.parts[1:]))
        for choice in itertools.islice(choices, _MOST_ATTEMPTS):
            axes = dict(zip(map(id, self.parts), choice, strict=True))
            yield self.changed(lambda part: repeated(part.tensor, axes[id(part)], rows))  # noqa: B023

    def _possible_batch_axes(self, part: ExampleTensor) -> list[int | None]:
        axes = [axis for axis, size in enumerate(part.tensor.shape) if size == self.rows]
        return [*sorted(axes, key=lambda axis: axis != self.batch_dim), None]

    def _is_sequence(self, part: ExampleTensor) -> bool:
        extra_axes = part.tensor.ndim - (self.batch_dim is not None)
        return part.role == "tokens" and 1 <= extra_axes <= 2

    def _uniform(self, part: ExampleTensor, lowest_id: int) -> Tensor:
        x = part.tensor
        if not x.numel():
            return x
        if part.role == "tokens" and x.is_floating_point():
            is_vectors = self._is_sequence(part) and x.ndim > 1 + (self.batch_dim is not None)
            values = torch.rand(
                x.shape[-1] if is_vectors else 1, generator=torch.Generator().manual_seed(0), device="cpu"
            )
            return (values + 0.25).to(x).expand_as(x).clone()
        if part.role == "tokens":
            ids = x.unique()  # the lowest and the highest are the likeliest to be special
            return torch.full_like(x, int(ids[len(ids) // 2].clamp(min=lowest_id)))
        if part.role == "mask" and not _is_square_mask(x):
            whole = (row[0] for row in x.reshape(-1, x.shape[-1]) if (row == row[0]).all())
            # If every row is padded, it is on the right, unless the name says what the values mean.
            real = torch.tensor(1) if part.name.endswith("attention_mask") and x.min() >= 0 else x.flatten()[0]
            return torch.full_like(x, next(whole, real).item())
        if part.role == "positions" and self.length in (x.shape[-1], len(x)):
            return _counted(x, x.shape, _axes_of(x, {self.length})[-1 if self.axis else 0])
        return x

    def _resized(self, part: ExampleTensor, sizes: set[int], length: int) -> Tensor:
        x, axes = part.tensor, _axes_of(part.tensor, sizes)
        if part.role == "tokens":
            axes = [self.axis] if self._is_sequence(part) and self.axis in axes else []
        elif part.role == "mask" and _is_square_mask(x) and axes:
            distances = torch.arange(length, device=x.device)[:, None] - torch.arange(length, device=x.device)
            return x[..., distances.clamp(0, x.shape[-1] - 1), (-distances).clamp(0, x.shape[-1] - 1)]
        elif part.role == "waves":
            return x.narrow(axes[0], 0, min(length, x.shape[axes[0]])) if axes else x
        elif len(axes) > 1 and x.ndim == 2 and len(x) == self.rows:
            axes = [1]
        if part.role == "positions" and axes and length > x.shape[axes[-1]]:
            return _counted(x, [length if axis == axes[-1] else size for axis, size in enumerate(x.shape)], axes[-1])
        for axis in axes:
            x = x.index_select(axis, torch.arange(length, device=x.device).clamp(max=x.shape[axis] - 1))
        return x


def repeated(tensor: Tensor, axis: int | None, count: int) -> Tensor:
    """So many copies of its first slice."""
    return tensor if axis is None else torch.cat([tensor.narrow(axis, 0, 1)] * count, axis)


def _role(x: Tensor, name: str, index: int) -> Role:
    if x.ndim == 0 or not x.numel():
        return "other"
    if x.is_complex() or (index and x.is_floating_point() and is_waves(x)):
        return "waves"
    if "mask" in name or (index and (x.dtype == torch.bool or _is_square_mask(x))):
        return "mask"
    if x.is_floating_point():
        return "tokens" if not index or x.ndim > 1 else "other"
    if "pos" in name and "ids" not in name.replace("position_ids", "").replace("pos_ids", ""):
        return "positions"
    if index and not name.endswith("input_ids") and x.shape[-1] > 1 and (x.diff() == 1).all():
        return "positions"
    return (
        "tokens"
        if not index or name.endswith("input_ids") or (x.ndim > 1 and max(x.shape) > 3 and x.max() > 1)
        else "other"
    )


def _likeness_to_tokens(x: Tensor) -> int:
    """Ids or embeddings rank above a matrix of features, and that above a vector."""
    return 3 if x.ndim == 2 and not x.is_floating_point() else min(x.ndim, 3)


def _is_square_mask(x: Tensor) -> bool:
    """Whether it says which key each query sees, and not only which are padding."""
    if x.ndim < 2 or not x.shape[-1] == x.shape[-2] > 2 or len(x.unique()) > 2:
        return False
    return x.ndim > 2 or len(x.unique(dim=0)) == len(x)


def _axes_of(x: Tensor, sizes: set[Any]) -> list[int]:
    return [axis for axis, size in enumerate(x.shape) if size in sizes]


def _counted(like: Tensor, shape: Any, axis: int) -> Tensor:
    """Positions that go up by one along an axis, from the first of `like` that does so."""
    rising = like.narrow(axis, 0, like.shape[axis] - 1)[like.diff(dim=axis) == 1]
    counts = torch.arange(shape[axis], device=like.device) + (rising.min() if len(rising) else 0)
    return counts.view([-1 if n == axis else 1 for n in range(len(shape))]).expand(*shape).to(like.dtype).clone()

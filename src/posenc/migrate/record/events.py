"""What the flow of a run shows: where positions meet content, and what reaches each softmax."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from posenc.identify import is_waves, noise

#: A weight by the names of the parameters that it was made from, and the width of its product.
WeightKey = tuple[frozenset[str], int]


@dataclass(eq=False)
class Site:
    """An operation on content and on an `operand` that is the same whatever the tokens are.

    Attributes:
        kind: `"table"` if it is added to vectors, `"bias"` if to scores, and `"turn"` if it multiplies.
        line: the user's file and line.
        path: of the module that was running.
        makers: the paths of the modules and tensors that the operand came from.
        weights: the parameters among those, unless a sine or cosine was taken since.
        shape: that of the content.
        order: how many sites there were since the last softmax.
    """

    kind: Literal["table", "bias", "turn"]
    operand: Tensor
    line: str
    path: str
    makers: frozenset[str]
    weights: frozenset[str]
    is_trainable: bool
    shape: tuple[int, ...]
    order: int

    @cached_property
    def is_waves(self) -> bool:
        return is_waves(self.operand)

    @cached_property
    def varied_axes(self) -> list[int]:
        x = torch.view_as_real(self.operand).sum(-1) if self.operand.is_complex() else self.operand
        return [axis for axis in range(x.ndim) if (x - x.narrow(axis, 0, 1)).nan_to_num(0).abs().max() > noise(x)]

    @cached_property
    def has_many_values(self) -> bool:
        """A mask has two."""
        return len(self.operand.real.abs().unique()) > 2

    @property
    def turns(self) -> bool:
        """Whether it looks like part of a rotation, and not like a mask or a gain."""
        if self.kind != "turn" or len(self.varied_axes) < 2:
            return False
        return self.is_waves or (not self.weights and self.has_many_values)


@dataclass(eq=False)
class Projection:
    """A product of content with a weight, or the place where content enters. It keeps what led up to it."""

    key: WeightKey | None = None
    vector: Tensor | None = None  # what stood in for each row of the product
    inputs: frozenset["Projection"] = frozenset()
    sites: frozenset[Site] = frozenset()


@dataclass(eq=False)
class ContentProduct:
    """Content times content: `(groups, rows, channels)` and `(groups, columns, channels)`, with their history."""

    order: int
    left: Tensor
    right: Tensor
    projections: tuple[frozenset[Projection], frozenset[Projection]]
    sites: frozenset[Site]

    @property
    def is_of_one_sequence(self) -> bool:
        """Two steps back suffice for the latent projections of DeepSeek, and do not reach an encoder."""
        left, right = (_with_inputs(_with_inputs(side)) for side in self.projections)
        return bool(left & right)


class Arranged(NamedTuple):
    """A group is one head of one row of the batch."""

    q: Tensor  # (groups, queries, channels)
    k: Tensor  # (groups, keys, channels)
    scores: Tensor  # (groups, queries, keys), as the softmax gets them


@dataclass(eq=False)
class Attention:
    """One softmax over products of a sequence with itself.

    Attributes:
        mark: what the `marks` of a tensor hold if it depends on this.
        arranged: None if its shapes could not be understood.
        sites: those on the queries and keys since their projection, and those on the scores.
        earlier_sites: those on the input of that projection.
        has_content_term: whether other content than the products was added to the scores.
        earlier: the marks of the softmaxes that it depends on.
        identity: the weights of its queries, which are the same in every run. Layers may share the storage of keys.
    """

    path: str
    line: str
    mark: int
    arranged: Arranged | None
    projections: frozenset[Projection] = frozenset()
    sites: frozenset[Site] = frozenset()
    earlier_sites: frozenset[Site] = frozenset()
    has_content_term: bool = False
    dtype: torch.dtype = torch.float32
    earlier: frozenset[int] = frozenset()
    identity: frozenset[WeightKey | None] = frozenset()


def arrange(products: Sequence[ContentProduct], scores: Tensor, axis: int) -> Arranged | None:
    """Latent attention sums two products, which is one product of wider vectors."""
    found = [_arrange_one(product, scores, axis % scores.ndim) for product in products]
    parts = [part for part in found if part is not None]
    if len(parts) < len(found) or len({part.scores.shape for part in parts}) != 1:
        return None
    q, k = (torch.cat([part[side].float() for part in parts], -1).cpu() for side in (0, 1))
    return Arranged(q, k, parts[0].scores.to("cpu", torch.float32, copy=True))


def _arrange_one(product: ContentProduct, scores: Tensor, axis: int) -> Arranged | None:
    q, k = product.left, product.right
    if scores.ndim < 2:
        return None
    if axis == scores.ndim - 2 and scores.shape[-2:] == (q.shape[1], k.shape[1]):
        q, k = k, q
    groups, rows, keys = len(q), q.shape[1], k.shape[1]
    scores = scores.movedim(axis, -1)[..., :keys]  # a further column is a sink
    if scores.numel() != groups * rows * keys:
        return None
    square = [n for n, size in enumerate(scores.shape[:-1]) if size == keys and rows % keys == 0]
    query_axis = square[-1] if square else scores.ndim - 2
    queries = scores.shape[query_axis]
    if rows % queries:
        return None
    # Grouped heads share one product, before or after the queries.
    is_after = torch.Size(scores.shape[query_axis + 1 : -1]).numel() > 1
    q = q.unflatten(1, (queries, -1)).transpose(1, 2) if is_after else q.unflatten(1, (-1, queries))
    k = k[:, None].expand(-1, rows // queries, -1, -1)
    return Arranged(q.flatten(0, 1), k.flatten(0, 1), scores.movedim(query_axis, -2).reshape(-1, queries, keys))


def _with_inputs(projections: frozenset[Projection]) -> frozenset[Projection]:
    return projections.union(*(projection.inputs for projection in projections))

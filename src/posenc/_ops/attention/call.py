"""The arguments of one attention call. A block of a call is itself a smaller call."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from posenc._ops.angles import working_dtype
from posenc._ops.torch_compat import tracing, transformed

AnyRecord = TypeVar("AnyRecord", bound="Record")


class Block(NamedTuple):
    rows: slice
    heads: slice
    queries: slice
    keys: slice

    @property
    def shape(self) -> tuple[int, int, int, int]:
        rows, heads, queries, keys = self
        return rows.stop - rows.start, heads.stop - heads.start, queries.stop - queries.start, keys.stop - keys.start


def sliced(x: Any, *spans: slice) -> Any:
    """`x[spans]`, except that an axis of length 1 is shared and stays whole. None stays None."""
    if x is None:
        return None
    return x[tuple(slice(None) if size == 1 else span for size, span in zip(x.shape, spans, strict=False))]


def by_key_head(x: Tensor, y: Tensor) -> Tensor:
    """`x @ y`, where each head of `y` serves a group of those of `x`."""
    batch, heads, queries, width = x.shape
    if transformed():  # export cannot prove that merging heads and queries is a view at every length
        return x @ y.repeat_interleave(heads // y.shape[1], 1)
    return (x.reshape(batch, y.shape[1], -1, width) @ y).view(batch, heads, queries, -1)


class Record:
    """A dataclass whose tensors can be listed and replaced, with those of the records and tuples in it.

    None is changed once it has been passed on. They are not frozen, which would add a fifth to a short decode step.
    """

    __match_args__: ClassVar[tuple[str, ...]]  # the names of the fields, which `dataclass` sets
    kinds: ClassVar[dict[str, type]] = {}  # by name, for the operator of a compiled graph to rebuild them

    def __init_subclass__(cls) -> None:
        Record.kinds[cls.__name__] = cls

    def replace(self: AnyRecord, **changes: Any) -> AnyRecord:
        """`dataclasses.replace`, which the compiler of torch 2.6 cannot trace."""
        return type(self)(*[changes[name] if name in changes else getattr(self, name) for name in self.__match_args__])

    def map(self: AnyRecord, function: Callable[[Tensor], Tensor]) -> AnyRecord:
        return type(self)(*[_mapped(function, getattr(self, name)) for name in self.__match_args__])

    def tensors(self) -> list[Tensor]:
        """In the order of the fields, which slicing keeps."""
        found: list[Tensor] = []

        def note(x: Tensor) -> Tensor:
            found.append(x)
            return x

        self.map(note)
        return found

    def with_tensors(self: AnyRecord, tensors: Iterable[Tensor]) -> AnyRecord:
        remaining = iter(tensors)
        return self.map(lambda _: next(remaining))


def _mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Record):
        return value.map(function)
    if isinstance(value, tuple):
        return tuple([_mapped(function, item) for item in value])
    return value


class Pointwise(Protocol):
    def at(self, head: Tensor, distance: Tensor) -> Tensor:
        """The term of one score."""


class Term(Record):
    """Something that is added to the scores. A new kind is a dataclass that defines `part` and `values`.

    Autograd finds the gradients of its tensors, and `torch.compile` passes on its tensors and numbers.
    """

    #: Whether it reads the positions of the call.
    uses_positions: ClassVar[bool] = False
    #: Whether it depends on the distance alone. At the default positions, `prepared` must then give a `Table`.
    is_relative: ClassVar[bool] = False
    #: Whether it may hold −∞ for all the keys of a query.
    may_hide_keys: ClassVar[bool] = False
    #: Whether `values` may draw random numbers, which the backward pass must draw again.
    may_be_random: ClassVar[bool] = False
    #: Whether its heads share no work, so that a block should drop heads before it drops queries.
    splits_by_head: ClassVar[bool] = False

    def part(self, call: "Call", block: Block) -> "Term":
        """The term of `call.part(block)`. Its tensors must be views of this one's."""
        raise NotImplementedError

    def values(self, call: "Call") -> Tensor:
        """With the four axes of the scores, of which all but the last may have length 1."""
        raise NotImplementedError

    def checked(self, call: "Call") -> "Term":
        """Raise if it does not fit q and k, and otherwise give it the form that the other methods expect."""
        return self

    def prepared(self, call: "Call") -> "Term":
        """An equal term, with the work done that every block would repeat."""
        return self

    def pointwise(self, call: "Call") -> Pointwise | None:
        """The prepared term as a fused kernel takes it. Without this form, a long call on a GPU runs in blocks."""
        return None

    def inputs(self) -> list[Tensor]:
        """Every tensor that `values` reads."""
        return self.tensors()

    def is_recomputable(self, call: "Call") -> bool:
        """Whether the backward pass can compute it again from its tensors. If not, the call is not divided."""
        return True

    def rows_and_heads(self, call: "Call") -> tuple[int, int]:
        """The first two axes of `values`, by which the planner counts its memory."""
        return call.q.shape[0], call.q.shape[1]


@dataclass
class Positions(Record):
    """Without tensors these are the default positions: key `j` stands at `j`, and query `i` at `i + shift`."""

    shift: int
    queries: Tensor | None = None  # (1 or batch, queries); given if and only if `keys` is
    keys: Tensor | None = None

    def part(self, block: Block) -> "Positions":
        shift = self.shift + block.queries.start - block.keys.start
        return Positions(
            shift, sliced(self.queries, block.rows, block.queries), sliced(self.keys, block.rows, block.keys)
        )


@dataclass
class Mask(Record):
    """A query sees the keys that pass every one of these rules."""

    causal: bool = False
    by_position: bool = False  # whether `causal` compares positions, or indices
    window: int | None = None  # only distances below this, on either side
    beyond: int | None = None  # only this signed distance, and those further on the same side
    allowed: Tensor | None = None  # boolean, with the axes of the scores
    q_documents: Tensor | None = None  # (1 or batch, queries); given if and only if `k_documents` is
    k_documents: Tensor | None = None

    @property
    def has_tensors(self) -> bool:
        return self.allowed is not None or self.k_documents is not None

    @property
    def may_hide_all_keys(self) -> bool:
        """From some query. The other rules always let it see the key at its own position."""
        return self.has_tensors or self.by_position or self.beyond is not None

    def part(self, block: Block) -> "Mask":
        if not self.has_tensors:
            return self
        return self.replace(
            allowed=sliced(self.allowed, *block),
            q_documents=sliced(self.q_documents, block.rows, block.queries),
            k_documents=sliced(self.k_documents, block.rows, block.keys),
        )


@dataclass
class Call(Record):
    """`softmax(q·kᵀ · scale + terms) · v`, over the keys that the mask allows."""

    q: Tensor
    k: Tensor
    v: Tensor
    positions: Positions
    mask: Mask
    terms: tuple[Term, ...] = ()
    scale: float | None = None
    dropout: float = 0.0
    needs_lse: bool = False  # whether the log-sum-exp of each query's scores is a result too

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """That of the scores."""
        batch, heads, queries, _ = self.q.shape
        return batch, heads, queries, self.k.shape[2]

    @property
    def is_empty(self) -> bool:
        shape = self.q.shape
        return shape[0] == 0 or shape[2] == 0 or self.k.shape[2] == 0

    @property
    def group(self) -> int:
        """How many heads of queries share a head of keys."""
        return self.q.shape[1] // self.k.shape[1]

    @property
    def dtype(self) -> torch.dtype:
        """That of the scores."""
        return working_dtype(self.q.dtype)

    @property
    def factor(self) -> float:
        """What multiplies `q·k`."""
        return 1 / math.sqrt(self.q.shape[3]) if self.scale is None else self.scale

    @property
    def has_default_positions(self) -> bool:
        return self.positions.keys is None

    @property
    def is_toeplitz(self) -> bool:
        """Whether the mask and the terms depend on `j − i` alone."""
        if self.positions.keys is not None or self.mask.has_tensors:
            return False
        return all(term.is_relative for term in self.terms)

    @property
    def is_readable(self) -> bool:
        """Whether values can be looked at, with no wait for a device and no tracer to mislead."""
        return self.q.is_cpu and not tracing(self.q, self.k, self.v)

    @property
    def is_random(self) -> bool:
        return bool(self.dropout) or any(term.may_be_random for term in self.terms)

    def with_mask(self, **changes: Any) -> "Call":
        return self.replace(mask=self.mask.replace(**changes))

    def position_tensors(self) -> tuple[Tensor, Tensor]:
        """Those of the queries and of the keys."""
        if self.positions.queries is None or self.positions.keys is None:
            return self.indices()
        return self.positions.queries, self.positions.keys

    def indices(self) -> tuple[Tensor, Tensor]:
        """The default positions, whatever the call's are."""
        _, _, queries, keys = self.shape
        q_indices = torch.arange(queries, device=self.q.device) + self.positions.shift
        return q_indices[None], torch.arange(keys, device=self.q.device)[None]

    def distance_range(self, block: Block | None = None) -> tuple[int, int]:
        """The lowest and the highest distance at the default positions, in a block or in the whole call."""
        shift = self.positions.shift
        if block is None:
            return 1 - self.q.shape[2] - shift, self.k.shape[2] - 1 - shift
        _, _, queries, keys = block
        return keys.start - (queries.stop - 1) - shift, keys.stop - 1 - queries.start - shift

    def whole(self) -> Block:
        return Block(*(slice(0, size) for size in self.shape))

    def key_heads(self, block: Block) -> slice:
        return slice(block.heads.start // self.group, block.heads.stop // self.group)

    def part(self, block: Block) -> "Call":
        """Its tensors are views of this call's."""
        of_keys = block.rows, self.key_heads(block), block.keys
        return self.replace(
            q=self.q[block[:3]],
            k=self.k[of_keys],
            v=self.v[of_keys],
            positions=self.positions.part(block),
            mask=self.mask.part(block),
            terms=tuple(term.part(self, block) for term in self.terms),
        )


class Result(NamedTuple):
    out: Tensor
    lse: Tensor | None = None  # (batch, heads, queries); −∞ for a query that sees no key

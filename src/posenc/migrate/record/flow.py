"""Following each tensor of a run back to where it came from.

Code varies without end, but every model multiplies content by weights, and sends products of content to a softmax. With
`substitute`, each product with a weight is one vector on all rows, and each product of queries and keys is zeros.
Whatever then varies along the sequence, in the queries, the keys or the scores, is position and nothing else.
"""

import itertools
import os
import sys
import zlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from posenc._ops import torch_compat
from posenc.migrate.record import dense
from posenc.migrate.record.events import Attention, ContentProduct, Projection, Site, WeightKey, arrange
from posenc.migrate.record.sandbox import all_tensors, is_plain, tensors_in

#: In a sparse vector one channel of each pair is nearly zero, so that even a tiny angle survives rounding.
Substitute = Literal["dense", "sparse"]

_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
_SOFTMAXES = {"_softmax", "_safe_softmax", "exp"}
_ELEMENTWISE: dict[str, Literal["table", "turn"]] = {"add": "table", "sub": "table", "mul": "turn", "addcmul": "turn"}
_GAINS = {"native_layer_norm": 2, "_fused_rms_norm": 2}  # where each takes its weight
_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[2]))


@dataclass(frozen=True)
class Origin:
    """Where the values in a storage came from. `projections`, `sites` and `products` go back to the last projection.

    Attributes:
        is_content: whether they depend on the tokens. A comparison does not count, so a mask is no content.
        marks: every site and attention that they depend on, and the paths of modules and tensors that made them.
        weights: the parameters that they were made from, unless they are content, or a sine or cosine was taken since.
        products: None among them stands for a choice between two.
    """

    is_content: bool = False
    is_attention: bool = False
    marks: frozenset[Any] = frozenset()
    weights: frozenset[str] = frozenset()
    projections: frozenset[Projection] = frozenset()
    sites: frozenset[Site] = frozenset()
    products: frozenset[ContentProduct | None] = frozenset()

    def __or__(self, other: "Origin") -> "Origin":
        return Origin(**{name: value | vars(other)[name] for name, value in vars(self).items()})


_NOWHERE = Origin()


@dataclass
class Trace:
    """What a run showed. `reached` are the marks of its outputs."""

    attentions: list[Attention] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    reached: frozenset[Any] = frozenset()
    projected: set[frozenset[str]] = field(default_factory=set)  # the weights that content went through
    mixers: set[str] = field(default_factory=set)  # the modules in which it did
    crossed: set[Site] = field(default_factory=set)  # those that reached a cross-attention
    on_values: set[Site] = field(default_factory=set)  # those that made the values differ along the tokens
    has_convolution: bool = False  # over more than one token


class Flow(torch_compat.DispatchMode):
    """Keeps an `Origin` for each storage, and fills `trace`.

    Args:
        running: the paths of the modules that are running, the innermost last.
        projected: weights whose results are content, for a run whose inputs are not known.
        on_attention: may reduce each attention, before it is kept.
    """

    needs_a_softmax = True

    def __init__(
        self,
        model: nn.Module,
        running: list[str],
        substitute: Substitute | None = None,
        projected: Collection[frozenset[str]] = (),
        on_attention: Callable[[Attention, Trace], None] | None = None,
    ) -> None:
        super().__init__()
        self.trace = Trace()
        self._running, self._substitute, self._on_attention = running, substitute, on_attention
        self._known, self._count = projected, itertools.count()
        self._site_count, self._latest = itertools.count(), _NOWHERE
        self._origins: WeakKeyDictionary[Any, Origin] = WeakKeyDictionary()
        tensors = all_tensors(model)
        self._trainable = {path for path, tensor in tensors.items() if tensor.requires_grad}
        for path, tensor in reversed(tensors.items()):
            weights = frozenset([path] * isinstance(tensor, nn.Parameter))
            self._set([tensor], Origin(marks=frozenset([path]), weights=weights))

    def origin_of(self, value: Any) -> Origin:
        origins = {id(origin): origin for origin in map(self._origin, tensors_in(value)) if origin is not _NOWHERE}
        first, *others = origins.values() or [_NOWHERE]
        for other in others:
            first |= other
        return first

    def enter(self, tokens: Tensor) -> None:
        self._set([tokens], Origin(is_content=True, projections=frozenset([Projection()])))

    def finish(self, outputs: list[Tensor]) -> Trace:
        """If the model returns no tensor of content, the last one that it made stands for its output."""
        origin = self.origin_of(outputs)
        self.trace.reached = (origin if origin.is_content else self._latest).marks
        return self.trace

    def credit(self, path: str, result: Any) -> None:
        """Note that a module made these tensors, unless they are content."""
        for x in tensors_in(result):
            if not (origin := self._origin(x)).is_content:
                self._set([x], replace(origin, marks=origin.marks | {path}))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, torch_compat.name_of(func)
        if torch_compat.is_composite(func):  # they arrive whole in inference mode, and from within this method
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view or name.endswith("_like") or name.startswith("new_"):
            return func(*args, **kwargs)
        origin = self.origin_of((args, kwargs))
        if name in _PRODUCTS:
            return self._multiply(func, args, kwargs, origin)
        if name == "convolution":
            return self._convolve(func, args, origin)
        if name.startswith("_scaled_dot_product"):
            with self:
                weights = dense.fused_weights(torch_compat.arguments_of(func, args, kwargs))
            origin = self._mix(self._origin(weights), args[2])
        elif name in _SOFTMAXES and origin.products:
            origin = self._attend(args[0], args[1] if len(args) > 1 else -1, origin)
        elif name == "embedding" and (origin.is_content or origin.weights in self._known):
            self.trace.projected.add(origin.weights)
            origin = Origin(is_content=True, marks=origin.marks, projections=frozenset([Projection()]))
        elif name in ("sin", "cos", "polar"):
            origin = replace(origin, weights=frozenset())
        elif origin.is_content:
            args = self._without_gains(name, args)
            origin = self._meet(name, args, origin)
        return self._set(func(*args, **kwargs), origin)

    def _origin(self, x: Any) -> Origin:
        return self._origins.get(x.untyped_storage(), _NOWHERE) if is_plain(x) else _NOWHERE

    def _set(self, result: Any, origin: Origin) -> Any:
        origin = replace(origin, weights=frozenset()) if origin.is_content and origin.weights else origin
        self._latest = origin if origin.is_content else self._latest
        for x in filter(is_plain, tensors_in(result)):
            # An index or a mask passes on none of the values behind it.
            bare = Origin(is_content=origin.is_content and x.dtype != torch.bool, marks=origin.marks)
            self._origins[x.untyped_storage()] = origin if x.is_floating_point() or x.is_complex() else bare
        return result

    def _is_gain(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x.ndim == 1 and bool(self._origin(x).weights)

    def _without_gains(self, name: str, args: Any) -> Any:
        """A norm's trained weights would hide the rotation before them, and zeros the one after."""
        if self._substitute and name == "mul":
            return [torch.ones_like(x) if self._is_gain(x) else x for x in args]
        if self._substitute and name in _GAINS:
            return [None if index >= _GAINS[name] and self._is_gain(x) else x for index, x in enumerate(args)]
        return args

    def _meet(self, name: str, args: Any, origin: Origin) -> Origin:
        if name != "add" and len({self._origin(x).products for x in tensors_in(args)} - {frozenset()}) > 1:
            origin = replace(origin, products=origin.products | {None})
        if name not in _ELEMENTWISE:
            return origin
        kind = "bias" if origin.products else _ELEMENTWISE[name]
        return self._with_site(kind, args[1:3] if name == "addcmul" else args[:2], origin)

    def _with_site(self, kind: Literal["table", "bias", "turn"], operands: Iterable[Any], origin: Origin) -> Origin:
        tensors = sorted(filter(is_plain, operands), key=lambda x: self._origin(x).is_content)
        if [self._origin(x).is_content for x in tensors] != [False, True]:
            return origin
        (operand, content), made = tensors, self._origin(tensors[0])
        if operand.numel() < 2 or not (content.is_floating_point() or content.is_complex()):
            return origin
        compact = operand[tuple(slice(None) if stride else slice(1) for stride in operand.stride())]
        compact = compact if compact.is_floating_point() or compact.is_complex() else compact.float()
        site = Site(
            kind=kind,
            operand=compact.detach().resolve_conj().to("cpu", copy=True),
            line=_users_line(),
            path=self._running[-1],
            makers=frozenset(mark for mark in made.marks if isinstance(mark, str)),
            weights=made.weights,
            is_trainable=bool(made.weights & self._trainable),
            shape=tuple(content.shape),
            order=next(self._site_count),
        )
        self.trace.sites.append(site)
        return replace(origin, marks=origin.marks | {site}, sites=origin.sites | {site})

    def _multiply(self, func: Any, args: Any, kwargs: Any, origin: Origin) -> Any:
        *added, a, b = args
        left, right = self._origin(a), self._origin(b)
        if left.is_attention or right.is_attention:
            mixed = self._mix(left, b) if left.is_attention else self._mix(right, a.mT)
            return self._set(func(*args, **kwargs), mixed)
        if left.is_content and right.is_content:
            rows, columns = (x.reshape(-1, *x.shape[-2:]) for x in (a, b.mT))
            sides = left.projections, right.projections
            product = ContentProduct(next(self._count), rows, columns, sides, left.sites | right.sites)
            result = func(*added, *(map(torch.zeros_like, (a, b)) if self._substitute else (a, b)), **kwargs)
            made = Origin(is_content=True, marks=origin.marks, products=frozenset([product])) | self.origin_of(added)
            return self._set(result, self._with_site("bias", (*added, self._set(result, made)), made))
        for content, weight, axis in (left, right, -1), (right, left, -2):
            if weight.weights and (content.is_content or weight.weights in self._known):
                if not self._substitute or a.shape[-1] != b.shape[-2]:
                    return self._project(func(*args, **kwargs), axis, content, weight, origin)
                return self._project(a.new_empty(*a.shape[:-1], b.shape[-1]), axis, content, weight, origin)
        return self._set(func(*args, **kwargs), self._with_site("turn", (a, b), origin))

    def _convolve(self, func: Any, args: Any, origin: Origin) -> Any:
        x, weight, _, stride, padding = args[:5]
        if not self._origin(x).is_content or not self._origin(weight).weights:
            return self._set(func(*args), origin)
        overlaps = any(size > step for size, step in zip(weight.shape[2:], itertools.cycle(stride), strict=False))
        self.trace.has_convolution |= overlaps or any(padding)
        return self._project(func(*args), 1, self._origin(x), self._origin(weight), origin)

    def _project(self, result: Tensor, axis: int, content: Origin, weight: Origin, origin: Origin) -> Any:
        key, vector = (weight.weights, result.shape[axis]), None
        if self._substitute:
            vector = _vector(key, self._substitute).to(result)
            result.movedim(axis, -1).copy_(vector)
        self.trace.projected.add(weight.weights)
        self.trace.mixers.update(self._running)
        projection = Projection(key, vector, content.projections, content.sites)
        return self._set(result, Origin(is_content=True, marks=origin.marks, projections=frozenset([projection])))

    def _attend(self, scores: Tensor, axis: int, origin: Origin) -> Origin:
        mark, self._site_count = next(self._count), itertools.count()
        products = sorted(filter(None, origin.products), key=lambda product: product.order)
        if any(product.is_of_one_sequence for product in products):
            projections = frozenset().union(*(side for product in products for side in product.projections))
            attention = Attention(
                path=self._running[-1],
                line=_users_line(),
                mark=mark,
                arranged=None if None in origin.products else arrange(products, scores, axis),
                projections=projections,
                sites=origin.sites.union(*(product.sites for product in products)),
                earlier_sites=frozenset().union(*(projection.sites for projection in projections)),
                has_content_term=bool(origin.projections),
                dtype=products[0].left.dtype,
                earlier=frozenset(each for each in origin.marks if isinstance(each, int)),
                identity=frozenset(projection.key for projection in products[0].projections[0]),
            )
            if self._on_attention:
                self._on_attention(attention, self.trace)
            self.trace.attentions.append(attention)
        else:
            self.trace.crossed.update(site for product in products for site in product.sites)
        return Origin(is_content=True, is_attention=True, marks=origin.marks | {mark})

    def _mix(self, weights: Origin, values: Tensor) -> Origin:
        origin = self._origin(values)
        if self._substitute and values.shape[-2] > 1 and not torch.equal(values[..., 0, :], values[..., 1, :]):
            self.trace.on_values.update(origin.sites)
        return replace(origin, is_content=True, is_attention=False, marks=weights.marks | origin.marks)


def _vector(key: WeightKey, kind: Substitute) -> Tensor:
    names, width = key
    generator = torch.Generator().manual_seed(zlib.crc32(" ".join(sorted(names)).encode()))
    vector = torch.randn(width, generator=generator, device="cpu")
    vector += vector.sign() / 2  # so that no channel is lost in rounding
    if kind == "sparse":  # Whether pairs are neighbours or a power of two apart, their indices differ in one bit.
        bits = sum(torch.arange(width, device="cpu") >> shift & 1 for shift in range(width.bit_length()))
        vector *= 2.0 ** (-12 * (bits % 2))
    return vector


def _users_line() -> str:
    """The innermost line of the model that is not torch's or posenc's, if there is one."""
    frame: Any = sys._getframe()
    while frame.f_code is not call_model.__code__:
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


def call_model(call: Callable[[], Any]) -> Any:
    """Every frame inside this one is the model's."""
    return call()

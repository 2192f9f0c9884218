"""What a model does about positions in one forward pass.

Every product of queries and keys is recorded and replaced by zeros, so that each softmax gets the bias alone.
A run on identical tokens gives each of them the same input to every linear layer, and the same output from
every convolution. Queries and keys then differ from token to token only by what the model does about their positions.
"""

import re
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tools.families.tiny import TOKENS

Move = Callable[[Tensor], Tensor]

_PRODUCTS = {"matmul", "__matmul__", "bmm", "einsum", "baddbmm"}
_SUMS = {"add", "add_", "__add__", "__iadd__", "__radd__"}
#: The name of a module or tensor that is about positions.
POSITIONAL = re.compile(r"(^|[._])(pos|positions?|positional|posemb\w*|wpe|rel|relative|rope|rotary|rpe|ape)([._]|$)")
#: Scores below this are masked.
MASKED = -1e3


@dataclass
class Attention:
    path: str
    q: Tensor
    k: Tensor  # (..., keys, head_dim)
    bias: Tensor  # with the mask

    @property
    def is_causal(self) -> bool:
        return self.bias.shape[-2] > 1 and bool((self.bias[..., 0, 1 : self.bias.shape[-2]] < MASKED).all())

    @property
    def layer(self) -> int:
        return int(next(iter(re.findall(r"\.(\d+)(?:\.|$)", self.path)), 0))

    @property
    def is_biased(self) -> bool:
        allowed = self.bias > MASKED
        spread = self.bias.where(allowed, -torch.inf).amax(-1) - self.bias.where(allowed, torch.inf).amin(-1)
        return bool((spread > 1e-6).any())

    @property
    def is_uniform(self) -> bool:
        """Whether all tokens have the same query and the same key. Rows of zeros pad a block."""
        return all(map(is_uniform, (self.q, self.k)))


@dataclass
class RecordedAngles:
    """One call of a rotary module."""

    path: str
    arguments: dict[str, Any]
    output: Any


@dataclass
class Turning:
    """One call of a function that rotates."""

    path: str
    function: str
    arguments: tuple[Any, ...]
    result: Any


@dataclass
class Trace:
    attentions: list[Attention] = field(default_factory=list)
    angles: list[RecordedAngles] = field(default_factory=list)
    sums: dict[tuple[str, int], tuple[Tensor, Tensor]] = field(default_factory=dict)  # by module and turn
    turnings: list[Turning] = field(default_factory=list)
    products: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # the operands of each module's first
    convolutions: set[str] = field(default_factory=set)  # the modules that convolve along the sequence

    def positions(self, count: int, axes: int | None) -> Tensor | None:
        """Those that a rotary module was given for so many tokens."""
        given = (call.arguments["position_ids"] for call in self.angles)
        found = next((each for each in given if each.shape[-1] == count), None)
        if found is None:
            return None
        return found[:, 0].T if axes else found.reshape(-1, count)[0]


def close(ours: Tensor, theirs: Tensor, tolerance: float = 1e-3) -> bool:
    """Relative to the largest value."""
    return ours.shape == theirs.shape and bool((ours - theirs).abs().max() <= tolerance * theirs.abs().max())


def is_uniform(x: Tensor) -> bool:
    """Whether its rows are equal, but for any of zeros."""
    is_real = x.any(-1, keepdim=True)
    first = x.take_along_dim(is_real.int().argmax(-2, keepdim=True), -2)
    return close(x, first * is_real)


def turns_like(x: Tensor, *turns: tuple[Any, Tensor]) -> bool:
    """Whether each of the identical tokens is the first one, moved by these rotations to their positions."""
    x = x.reshape(1, -1, *x.shape[-2:])
    moved = x[..., :1, :].expand_as(x).contiguous()
    for rotary, positions in turns:
        if x.shape[-2:] != (len(positions), rotary.head_dim):
            return False
        moved = rotary.shift(moved, (positions - positions[0])[None], length=int(positions.max()) + 1)
    return close(moved, x)


def is_rotary(module: nn.Module) -> bool:
    return re.search("(Rotary|Rope|RoPE).*Embedding$", type(module).__name__) is not None


def trace(model: nn.Module, inputs: dict[str, Any], move: Move | None = None, identical_tokens: bool = False) -> Trace:
    """Run the model. `move` replaces the positions that its rotary modules are given."""
    recorder = _Recorder(move, identical_tokens)
    with ExitStack() as stack:
        for path, module in model.named_modules():
            for hook in recorder.watch(path, module):
                stack.callback(hook.remove)
        for source in {sys.modules[type(module).__module__] for module in model.modules()}:
            for name, function in list(vars(source).items()):
                if name.startswith("apply_rotary"):
                    stack.enter_context(mock.patch.object(source, name, partial(recorder.turn, name, function)))
        torch.manual_seed(0)
        with torch.no_grad(), recorder:
            model(**inputs)
    return recorder.trace


def _operands(equation: Any, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Those of a product, each as (..., tokens, channels)."""
    if isinstance(equation, str) and equation == "...qhd,...khd->...hqk":
        return q.transpose(-2, -3).clone(), k.transpose(-2, -3).clone()
    return q.clone(), k.mT.clone()


class _Recorder(TorchFunctionMode):
    def __init__(self, move: Move | None, identical_tokens: bool) -> None:
        super().__init__()
        self.trace, self.move, self.identical_tokens = Trace(), move, identical_tokens
        self.stack: list[tuple[str, nn.Module]] = []
        self.turns: Counter[str] = Counter()
        self.product: tuple[Tensor, Tensor, torch.Size] | None = None

    def turn(self, name: str, function: Any, *arguments: Any, **options: Any) -> Any:
        result = function(*arguments, **options)
        self.trace.turnings.append(Turning(self.stack[-1][0], name, (*arguments, *options.values()), result))
        return result

    def watch(self, path: str, module: nn.Module) -> list[Any]:
        names = ("x", "position_ids", "layer_type")

        def enter(_: Any, arguments: Any, options: Any) -> Any:
            self.stack.append((path, module))
            if self.move is None or not is_rotary(module):
                return None
            if "position_ids" in options:
                return arguments, options | {"position_ids": self.move(options["position_ids"])}
            return (*arguments[:1], *map(self.move, arguments[1:2]), *arguments[2:]), options

        def leave(_: Any, arguments: Any, options: Any, output: Any) -> Any:
            self.stack.pop()
            if self.identical_tokens and type(module).__name__.endswith("ShortConvolution"):
                self.trace.convolutions.add(path)
                return output[:, -1:].expand_as(output).contiguous()
            if is_rotary(module):
                self.trace.angles.append(
                    RecordedAngles(path, dict(zip(names, arguments, strict=False)) | options, output)
                )
            return None

        return [
            module.register_forward_pre_hook(enter, with_kwargs=True),
            module.register_forward_hook(leave, with_kwargs=True),
        ]

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options, name = options or {}, getattr(function, "__name__", "")
        if not self.stack or is_rotary(self.stack[-1][1]):
            return function(*arguments, **options)
        path = self.stack[-1][0]
        tensors = [value for value in (*arguments, *options.values()) if isinstance(value, Tensor)]
        if name in _SUMS and len(tensors) == 2 and all(x.is_floating_point() and x.ndim > 1 for x in tensors):
            self.trace.sums[path, self.turns[path]] = tensors[0].clone(), tensors[1].clone()
            self.turns[path] += 1
        is_linear = name in ("linear", "addmm") or (name in _PRODUCTS and isinstance(self.stack[-1][1], nn.Linear))
        if self.identical_tokens and is_linear and not POSITIONAL.search(path):
            index = int(name == "addmm")
            rows = arguments[index].reshape(-1, arguments[index].shape[-1])
            if len(rows):
                row = rows[len(rows) // 2]
                row = row if row.any() else torch.arange(len(row)).cos()  # a product that was replaced may leave zeros
                same = row.expand_as(arguments[index]).contiguous()
                arguments = (*arguments[:index], same, *arguments[index + 1 :])
        out = function(*arguments, **options)
        if self.identical_tokens and name == "conv1d" and not POSITIONAL.search(path):
            self.trace.convolutions.add(path)
            return out[..., out.shape[-1] // 2, None].expand_as(out).contiguous()
        if name in _PRODUCTS and len(tensors) >= 2 and all(x.ndim > 2 for x in tensors):
            self.product = *_operands(arguments[0], *tensors[-2:]), out.shape
            self.trace.products.setdefault(path, self.product[:2])
            bias = options.get("beta", 1) * tensors[0] if name == "baddbmm" else 0
            return torch.zeros_like(out) + bias
        if name == "softmax" and self.product is not None and tensors[0].ndim > 2:
            q, k, shape = self.product
            is_over_layers = q.shape[-3] == TOKENS  # each token attends to its own earlier states
            has_its_shape = tensors[0].shape[-2] == shape[-2] and tensors[0].shape[-1] - shape[-1] in (0, 1)  # a sink
            if has_its_shape and not is_over_layers:
                self.trace.attentions.append(Attention(path, q, k, tensors[0][..., : shape[-1]].clone()))
            self.product = None
        if name == "scaled_dot_product_attention":
            q, k = tensors[:2]
            bias = tensors[3] if len(tensors) > 3 else torch.zeros(q.shape[-2], k.shape[-2])
            if bias.dtype == torch.bool:
                bias = torch.where(bias, 0.0, -torch.inf)
            if options.get("is_causal"):
                bias = bias + torch.full_like(bias, -torch.inf).triu(1)
            self.trace.attentions.append(Attention(path, q.clone(), k.clone(), bias))
            return torch.zeros_like(out)
        return out

"""A relative bias as a function, and what it takes to call that function again in the backward pass."""

import itertools
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from posenc._ops.torch_compat import with_tensors

#: From distances (key position − query position) and a dtype to the bias, (heads, *distances.shape).
Bias = Callable[[Tensor, torch.dtype], Tensor]

_modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Formula(NamedTuple):
    at: Bias
    module: nn.Module | None = None  # whose parameters and buffers it reads
    listed: tuple[Tensor, ...] = ()  # what it reads, where there is no module
    key: Hashable = None  # equal among formulas whose values are equal and never change
    handle: Tensor | None = None  # from `handle_of`

    def weights(self) -> dict[str, Tensor]:
        """What it reads now. By the backward pass, `torch.func.functional_call` has put other tensors there."""
        if self.module is None:
            return {str(index): weight for index, weight in enumerate(self.listed)}
        found: dict[str, Tensor] = {}
        for path, owner in self.module.named_modules():
            found.update(owner.named_parameters(path, recurse=False, remove_duplicate=False))
            found.update(owner.named_buffers(path, recurse=False, remove_duplicate=False))
        return found

    def evaluate(self, weights: Mapping[str, Tensor], distances: Tensor, dtype: torch.dtype) -> Tensor:
        if self.module is None or not weights:
            return self.at(distances, dtype)
        with with_tensors(self.module, dict(weights)):
            return self.at(distances, dtype)

    def hides_weights(self, positions: Tensor, dtype: torch.dtype) -> bool:
        """Whether it needs a gradient for a tensor that `weights` misses, such as one in a list or a closure."""
        if not torch.is_grad_enabled() or (self.module is None and any(x.requires_grad for x in self.listed)):
            return False
        detached = {name: weight.detach() for name, weight in self.weights().items()}
        return self.evaluate(detached, positions.new_zeros(1, 1, 1), dtype).requires_grad


def handle_of(module: nn.Module) -> Tensor:
    """A number by which a compiled graph can name a `RelativeBias`. As a tensor, it lets modules share one graph."""
    number = next(_numbers)
    _modules[number] = module
    with torch.inference_mode(False):
        return torch.tensor([number], device="cpu")


def from_handle(handle: Tensor) -> Formula:
    module = _modules.get(int(handle))
    if module is None:
        raise RuntimeError("a compiled graph needs a RelativeBias that was deleted; keep it until the backward pass")
    return Formula(module._checked_at, module)

"""A relative bias as a function, and what it takes to call that function again in the backward pass."""

import itertools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from posenc._ops.attention import masks
from posenc._ops.attention.call import Block, Call, Pointwise, Term
from posenc._ops.attention.terms import pointwise
from posenc._ops.attention.terms.table import Table
from posenc._ops.torch_compat import tree_map_only, with_tensors

#: From distances (key position − query position) and a dtype to the bias, (heads, *distances.shape).
BiasFunction = Callable[[Tensor, torch.dtype], Tensor]

SMALL_TABLE = 2**18  # distances; a longer table must be in proportion to the number of tokens

_modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


@dataclass
class Formula(Term):
    at: BiasFunction | None  # None inside the operator of a compiled graph, which finds it by `handle`
    module: nn.Module | None = None  # whose parameters and buffers it reads
    listed: list[Tensor] | None = None  # what it reads, where there is no module or beside `key`; `Record` skips a list
    key: Hashable = None  # equal among formulas whose values are equal, given equal values in `listed`
    handle: Tensor | None = None  # from `handle_of`
    weights: tuple[Tensor, ...] = ()  # for it to read in place of its own, which may be others by the backward pass
    heads: slice | None = None  # those of a block

    uses_positions = is_relative = may_be_random = True

    def part(self, call: Call, block: Block) -> "Formula":
        first = 0 if self.heads is None else self.heads.start
        return self.replace(heads=slice(first + block.heads.start, first + block.heads.stop))

    def values(self, call: Call) -> Tensor:
        return self._evaluate(masks.distances(*call.position_tensors()), call).transpose(0, 1)

    def rows_and_heads(self, call: Call) -> tuple[int, int]:
        return 1, call.q.shape[1]

    def prepared(self, call: Call) -> Term:
        """Call it once, on every distance from the lowest to the highest, unless those are too many."""
        if (span := _distances_to_list(call)) is not None:
            distances = torch.arange(span[0], span[1] + 1, device=call.q.device)
            is_linear = (scheme := self._scheme()) is not None and scheme.formula_is_linear
            return Table(self._evaluate(distances, call).contiguous(), span[0], is_linear)
        if self.weights or not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
            return self
        return self.replace(weights=tuple(self.inputs()), key=None)

    def pointwise(self, call: Call) -> Pointwise | None:
        """Positions on a GPU are never read back to list their distances, so the formula's shape must be known."""
        heads, device, scheme = call.q.shape[1], call.q.device, self._scheme()
        if scheme is None:
            return None
        if scheme.formula_is_linear:
            return pointwise.slopes(self._evaluate(torch.ones(1, dtype=torch.int64, device=device), call)[:, 0], heads)
        if (reach := scheme.formula_reach) is None:
            return None
        return pointwise.clamped(self._evaluate(torch.arange(-reach, reach + 1, device=device), call), -reach, heads)

    def inputs(self) -> list[Tensor]:
        if self.module is None:
            return self.listed or []
        return list(_named_weights(self.module).values())

    def is_recomputable(self, call: Call) -> bool:
        """Not if it needs a gradient for a tensor that `weights` misses, such as one in a list or a closure."""
        if self.handle is None and torch.compiler.is_compiling():
            return False
        if not torch.is_grad_enabled():
            return True
        detached = self.replace(weights=tuple([weight.detach() for weight in self.weights]))
        return not detached._evaluate(call.position_tensors()[1].new_zeros(1, 1, 1), call).requires_grad

    def _scheme(self) -> Any:
        """The `RelativeBias`, if there is one."""
        return _module_of(self.handle) if self.at is None else self.module

    def _evaluate(self, distances: Tensor, call: Call) -> Tensor:
        at, module = self.at, self.module
        if at is None:
            module = _module_of(self.handle)
            at = module._checked_at
        if not self.weights:
            found = at(distances, call.dtype)
        elif module is None:
            with _Substituting(self.listed or [], self.weights):
                found = at(distances, call.dtype)
        else:
            with with_tensors(module, dict(zip(_named_weights(module), self.weights, strict=True))):
                found = at(distances, call.dtype)
        return found if self.heads is None or len(found) == 1 else found[self.heads]


class _Substituting(TorchFunctionMode):
    """Gives every function of torch the stand-ins in place of the original tensors."""

    def __init__(self, originals: list[Tensor], stand_ins: tuple[Tensor, ...]) -> None:
        super().__init__()
        self.stand_ins = dict(zip(map(id, originals), stand_ins, strict=True))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, lambda x: self.stand_ins.get(id(x), x), (args, kwargs or {}))
        return function(*args, **kwargs)


def _distances_to_list(call: Call) -> tuple[int, int] | None:
    if call.has_default_positions:
        return call.distance_range()
    q_positions, k_positions = call.position_tensors()
    if not call.is_readable or q_positions.is_floating_point() or k_positions.is_floating_point():
        return None
    _, _, queries, keys = call.shape
    lowest, highest = masks.distance_range(q_positions, k_positions)
    most = min(queries * keys, max(SMALL_TABLE, 8 * (queries + keys)))
    return (lowest, highest) if 0 <= highest - lowest < most else None


def _named_weights(module: nn.Module) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for path, owner in module.named_modules():
        found.update(owner.named_parameters(path, recurse=False, remove_duplicate=False))
        found.update(owner.named_buffers(path, recurse=False, remove_duplicate=False))
    return found


def handle_of(module: nn.Module) -> Tensor:
    """A number by which a compiled graph can name a `RelativeBias`. As a tensor, it lets modules share one graph."""
    number = next(_numbers)
    _modules[number] = module
    with torch.inference_mode(False):
        return torch.tensor([number], device="cpu")


def _module_of(handle: Any) -> Any:
    module = _modules.get(int(handle))
    if module is None:
        raise RuntimeError("a compiled graph needs a RelativeBias that was deleted; keep it until the backward pass")
    return module

"""posenc's rotation inside a loaded transformers model.

A model computes its angles in a module `rotary_emb`, and each attention layer applies them by calling a global function
of its source file. Replacing that function would change every model of the class. So each layer gets a subclass whose
`forward` is the same code with its own copy of the globals.
"""

import inspect
from collections.abc import Callable
from functools import cache
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from posenc import Rotary, checks, functional
from posenc.pretrained.families import FAMILIES, Rope
from posenc.pretrained.parts import describe
from posenc.scaling import Scaling

Network = TypeVar("Network", bound=nn.Module)
_APPLY = "apply_rotary_pos_emb"


def patch(model: Network, *, scaling: Scaling | None = None, length: int | None = None) -> Network:
    """Make a loaded rotary model use exact angles and posenc's rotation, and return it. `unpatch` undoes this.

    No other instance changes, and nor do the weights, the config or what `save_pretrained` writes. The settings are
    read from `model.config` now. Patching again replaces the earlier patch.

    Args:
        scaling: a rule to use in place of the config's. Sliding-window layers with a base of their own keep theirs.
        length: the length that `DynamicNTK` and `LongRoPE` scale for. Without it each row uses its own highest
            position; with it, cached decoding equals one full pass.

    Examples:
        >>> from transformers import LlamaConfig, LlamaModel
        >>> model = LlamaModel(LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=1))
        >>> ids = torch.tensor([[5, 6, 7]])
        >>> torch.allclose(patch(model)(ids)[0], unpatch(model)(ids)[0], atol=1e-5)
        True
    """
    length = None if length is None else checks.integer("length", length, 1)
    owners = [module for module in _submodules(model) if _is_rotary(module)]
    if not owners:
        kind = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
        known = ", ".join(sorted(name for name in FAMILIES if _rotates(name)))
        raise ValueError(f"patch needs a rotary model of transformers, but got {kind}; it knows {known}")
    # All that can fail comes before the first change.
    plans = [(owner, _rotaries(owner, scaling), _layers(owner)) for owner in owners]
    unpatch(model)
    for owner, rotaries, layers in plans:
        owner.rotary_emb = _Angles(owner.rotary_emb, rotaries, length)
        for layer, patched in layers:
            _become(layer, patched)
    return model


def unpatch(model: Network) -> Network:
    """Give a model its own rotation back, and return it. One that is not patched stays as it is. See `patch`."""
    for module in _submodules(model):
        angles = getattr(module, "rotary_emb", None)
        if isinstance(angles, _Angles):
            module.rotary_emb = angles.original
        if original := getattr(type(module), "_unpatched", None):
            _become(module, original)
    return model


class _Angles(nn.Module):
    def __init__(self, original: nn.Module, rotaries: dict[str, Rotary], length: int | None) -> None:
        super().__init__()
        self.original, self.length = original, length  # as a child, the original follows the model's device
        self.rotaries = nn.ModuleDict({name or "all": rotary for name, rotary in rotaries.items()})
        self.rotaries.to(next(original.buffers()).device)

    def forward(self, x: Tensor, position_ids: Tensor, layer_type: str = "all") -> tuple[Tensor, Tensor]:
        rotary: Any = self.rotaries[layer_type]
        dtype = torch.promote_types(x.dtype, torch.float32)
        return rotary.cos_sin(position_ids, length=self.length, dtype=dtype)  # type: ignore[no-any-return]


def _rotate_both(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
    seq_dim = 3 - unsqueeze_dim  # that argument is the axis of the heads
    return functional.rotate(q, cos, sin, seq_dim=seq_dim), functional.rotate(k, cos, sin, seq_dim=seq_dim)


def _rotate_one(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """GPT-J calls these two sin and cos, but passes them on in the order that `_Angles` gave."""
    return functional.rotate(x, cos, sin, layout="interleaved", seq_dim=1)


#: By the parameters of the function that each replaces.
_ROTATIONS: dict[tuple[str, ...], Callable[..., Any]] = {
    ("q", "k", "cos", "sin", "unsqueeze_dim"): _rotate_both,
    ("tensor", "sin", "cos"): _rotate_one,
}


def _submodules(model: nn.Module) -> list[Any]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a loaded model, but got {checks.describe(model)}; call from_pretrained first")
    return list(model.modules())


def _rotates(model_type: str) -> bool:
    return model_type in FAMILIES and any(isinstance(row, Rope) for row in FAMILIES[model_type].parts.values())


def _is_rotary(module: Any) -> bool:
    model_type = getattr(getattr(module, "config", None), "model_type", "")
    return isinstance(getattr(module, "rotary_emb", None), nn.Module) and _rotates(model_type)


def _rotaries(owner: Any, scaling: Scaling | None) -> dict[str, Rotary]:
    found: dict[str, Any] = {name: part.encoding for name, part in describe(owner.config.to_dict()).parts.items()}
    if scaling is not None:
        name, old = next(iter(found.items()))
        found[name] = Rotary(old.head_dim, base=old.base, layout=old.layout, rotary_dim=old.rotary_dim, scaling=scaling)
    return found


def _layers(owner: nn.Module) -> list[tuple[nn.Module, type]]:
    """Each attention layer, and the class that it is to have."""
    found = []
    for module in owner.modules():
        original: Any = getattr(type(module), "_unpatched", type(module))
        if _APPLY in getattr(getattr(inspect.unwrap(original.forward), "__code__", None), "co_names", ()):
            if "forward" in vars(module) and "_old_forward" not in vars(module):
                raise ValueError(f"something has replaced {original.__name__}.forward on this model; patch before it")
            found.append((module, _subclass(original)))
    if not found:
        raise ValueError(f"no layer of {type(owner).__name__} calls {_APPLY}; patch before other libraries change it")
    return found


@cache
def _subclass(original: Any) -> type:
    members = {"forward": _redirected(original.forward), "_unpatched": original, "__module__": __name__}
    return type(original.__name__, (original,), members)  # transformers finds layers by the name of their class


def _redirected(function: Any) -> Any:
    """A copy of `function`, and of each decorator round it, that calls our rotation."""
    unknown = ValueError(f"{function.__qualname__} rotates in a way that patch does not know; patch an unchanged model")
    scope, cells = function.__globals__, function.__closure__ or ()
    if inner := getattr(function, "__wrapped__", None):
        if not any(cell.cell_contents is inner for cell in cells):
            raise unknown
        cells = tuple(CellType(_redirected(inner)) if cell.cell_contents is inner else cell for cell in cells)
    else:
        theirs = getattr(scope[_APPLY], "forward", scope[_APPLY])  # a module, where the kernels package is installed
        if (rotation := _ROTATIONS.get(tuple(inspect.signature(theirs).parameters))) is None:
            raise unknown
        # Given a module's name, torch.compile would look the globals up there.
        scope = {name: value for name, value in scope.items() if name != "__name__"} | {_APPLY: rotation}
    copy = FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return copy


def _become(layer: Any, kind: Any) -> None:
    layer.__class__ = kind
    if "_old_forward" in vars(layer):  # where accelerate's hooks keep the method, for a model on several devices
        layer._old_forward = MethodType(kind.forward, layer)

"""Making one attention layer call another `apply_rotary_pos_emb` than the rest of its class does.

transformers has no hook between the projections and the KV cache: a layer finds that function among the globals of its
source file. Replacing it there would change every model of the class. So the layer gets a subclass whose `forward` is
the same code with globals of its own.
"""

import inspect
from collections.abc import Hashable
from functools import cache
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from posenc.pretrained.runtime.angles import own_modules

APPLY = "apply_rotary_pos_emb"


def unpatched(layer: nn.Module) -> Any:
    return getattr(type(layer), "_unpatched", type(layer))


def globals_read_by(layer: nn.Module) -> dict[str, Any]:
    """Those that its own `forward` names."""
    forward = inspect.unwrap(unpatched(layer).forward)
    names = getattr(getattr(forward, "__code__", None), "co_names", ())
    return {name: forward.__globals__[name] for name in names if name in forward.__globals__}


def layers_using(name: str, tower: nn.Module) -> list[nn.Module]:
    """Those whose `forward` reads this global."""
    found = [module for module in own_modules(tower) if name in globals_read_by(module)]
    for layer in found:
        if "forward" in vars(layer) and "_old_forward" not in vars(layer):
            raise ValueError(f"something has replaced {type(layer).__name__}.forward on this model; patch before it")
    return found


@cache
def subclass(original: Any, rotation: Hashable) -> type:
    """One whose `forward` calls `rotation`, which must pickle."""
    members = {
        "forward": _redirected(original.forward, rotation),
        "_unpatched": original,
        "__reduce_ex__": lambda layer, protocol: (_blank, (original, rotation), layer.__getstate__()),
        "__module__": __name__,
    }
    return type(original.__name__, (original,), members)  # transformers finds layers by the name of their class


def _blank(original: type, rotation: Hashable) -> Any:
    return object.__new__(subclass(original, rotation))


def become(layer: Any, kind: Any) -> None:
    layer.__class__ = kind
    if "_old_forward" in vars(layer):  # where accelerate's hooks keep the method, for a model on several devices
        layer._old_forward = MethodType(kind.forward, layer)


def _redirected(function: Any, rotation: Any) -> Any:
    """A copy of `function`, and of each decorator round it."""
    scope, cells = function.__globals__, function.__closure__ or ()
    if inner := getattr(function, "__wrapped__", None):
        if not any(cell.cell_contents is inner for cell in cells):
            raise ValueError(
                f"{function.__qualname__} rotates in a way that patch does not know; patch an unchanged model"
            )
        cells = tuple(CellType(_redirected(inner, rotation)) if c.cell_contents is inner else c for c in cells)
    else:
        # Given a module's name, torch.compile would look the globals up there.
        scope = {key: each for key, each in scope.items() if key != "__name__"} | {APPLY: rotation}
    copy = FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return copy

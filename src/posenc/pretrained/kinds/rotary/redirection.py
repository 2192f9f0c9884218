"""Making one attention layer call other functions than the rest of its class does.

A layer finds its rotation and its attention among the globals of its source file. Replacing one there would change
every model of the class. So the layer gets a subclass whose `forward` is the same code with globals of its own.
"""

import inspect
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from posenc.pretrained.kinds.rotary.angles import own_modules


def unpatched(layer: nn.Module) -> Any:
    return getattr(type(layer), "_unpatched", type(layer))


def layers_using(name: str, tower: nn.Module) -> list[nn.Module]:
    """Those whose `forward` reads this global."""
    found = []
    for module in own_modules(tower):
        original = unpatched(module)
        if name in getattr(getattr(inspect.unwrap(original.forward), "__code__", None), "co_names", ()):
            if "forward" in vars(module) and "_old_forward" not in vars(module):
                raise ValueError(f"something has replaced {original.__name__}.forward on this model; patch before it")
            found.append(module)
    return found


def subclass(original: Any, name: str, value: Any) -> type:
    """One in whose `forward` the global `name` is `value`."""
    members = {"forward": _redirected(original.forward, name, value), "_unpatched": original, "__module__": __name__}
    return type(original.__name__, (original,), members)  # transformers finds layers by the name of their class


def become(layer: Any, kind: Any) -> None:
    layer.__class__ = kind
    if "_old_forward" in vars(layer):  # where accelerate's hooks keep the method, for a model on several devices
        layer._old_forward = MethodType(kind.forward, layer)


def _redirected(function: Any, name: str, value: Any) -> Any:
    """A copy of `function`, and of each decorator round it."""
    scope, cells = function.__globals__, function.__closure__ or ()
    if inner := getattr(function, "__wrapped__", None):
        if not any(cell.cell_contents is inner for cell in cells):
            raise ValueError(
                f"{function.__qualname__} rotates in a way that patch does not know; patch an unchanged model"
            )
        cells = tuple(CellType(_redirected(inner, name, value)) if c.cell_contents is inner else c for c in cells)
    else:
        # Given a module's name, torch.compile would look the globals up there.
        scope = {key: each for key, each in scope.items() if key != "__name__"} | {name: value}
    copy = FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return copy

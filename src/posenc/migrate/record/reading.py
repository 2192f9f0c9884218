"""What a module's code reads besides its arguments. A trial shows only the branches that today's values take."""

import dis
import inspect
import logging
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from posenc.migrate.record.recorder import is_builtin

_PLAIN = (bool, int, float, str, type(None), torch.device, torch.dtype)
_REFLECTION = {"getattr", "vars", "__dict__"}


def is_constant(value: Any) -> bool:
    """Whether it can only be replaced, and never edited."""
    return all(map(is_constant, value)) if isinstance(value, tuple) else isinstance(value, _PLAIN)


class Reads:
    """Found in the bytecode of `forward`, and of the methods and the user's functions that it names.

    Attributes:
        attributes: the names of the module's own that its result may depend on.
        variables: global constants, by the name of their Python module and their own.
        numbers: the integers in the code and in those variables, any of which may be a limit.
        unseen: what could change with nothing to tell a replacement.
    """

    def __init__(self, module: nn.Module) -> None:
        self.variables: dict[tuple[str, str], Any] = {}
        self.numbers: set[int] = set()
        self.unseen: list[str] = []
        self._names, self._strings = {"forward", "__call__"}, set[str]()
        self._functions: set[FunctionType] = set()
        self._owners: list[Any] = [child for child in module.modules() if not is_builtin(child)]
        known = None
        while known != (len(self._names), len(self._owners)):
            known = len(self._names), len(self._owners)
            for owner in list(self._owners):
                for name in sorted(self._names | self._strings):
                    self._read_attribute(owner, name)
        # A name that it lacks now counts too, since code may catch the AttributeError.
        named = {name for name in self._names if not hasattr(nn.Module, name)} - {"device", "dtype"}
        named |= {name for name, value in vars(module).items() if is_constant(value)} & (
            vars(module).keys() if self._names & _REFLECTION else self._names
        )
        self.attributes = {name for name in named | self._strings if not _is_device(name, vars(module).get(name))}

    def _read_attribute(self, owner: Any, name: str) -> None:
        value = inspect.getattr_static(owner, name, None)
        if name in ("__class__", "__name__"):
            return  # as in an error message
        if isinstance(owner, ModuleType):
            self._read_global(vars(owner), name)
        elif value is inspect.getattr_static(nn.Module, name, None):
            return  # there is none, or it is torch's
        elif isinstance(owner, nn.Module) and name in vars(owner) and (is_constant(value) or isinstance(value, Tensor)):
            return  # a replacement has these too, and so sees them change
        elif not isinstance(value, nn.Module):
            self._read_value(name, value, is_own=True)

    def _read_global(self, scope: dict[str, Any], name: str) -> None:
        if name not in scope or _is_device(name, scope[name]):
            return
        value, home = scope[name], scope.get("__name__", "")
        if is_constant(value) and getattr(sys.modules.get(home), "__dict__", None) is scope:
            self.variables[home, name] = value
            self.numbers |= {value} if type(value) is int else set()
        else:
            self._read_value(name, value, is_own=getattr(value, "__module__", None) == home)

    def _read_value(self, name: str, value: Any, is_own: bool = False) -> None:
        """`is_own` follows a function even in an installed library, as the methods of its position module."""
        value = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
        value = inspect.unwrap(value) if callable(value) else value
        if isinstance(value, FunctionType):
            if is_own or not _is_installed(value):
                self._read_function(value)
        elif isinstance(value, (ModuleType, type)):
            if not _is_installed(value) and value not in self._owners:
                self._owners.append(value)
        elif not (inspect.isroutine(value) or isinstance(value, logging.Logger) or _is_device(name, value)):
            self.unseen += [name] * (name not in self.unseen)

    def _read_function(self, function: FunctionType) -> None:
        if function in self._functions or function.__module__.partition(".")[0] == "torch":
            return
        self._functions.add(function)
        for instruction in _instructions(function.__code__):
            value = instruction.argval
            if instruction.opcode in dis.hasname:
                self._names.add(value)
            if instruction.opname == "LOAD_GLOBAL":
                self._read_global(function.__globals__, value)
            elif instruction.opname.startswith(("LOAD_CONST", "LOAD_SMALL_INT")):
                self.numbers |= {value} if type(value) is int else set()
                self._strings |= {value} if isinstance(value, str) and value.isidentifier() else set()
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self._read_value(name, cell.cell_contents)
        if "super" in function.__code__.co_names:
            for kind in (kind for owner in self._owners for kind in type(owner).__mro__):
                self._read_value("super", vars(kind).get(function.__name__, function), is_own=True)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _is_device(name: str, value: Any) -> bool:
    """It says where a result is, and changes no number in it."""
    return isinstance(value, torch.device) or (name.lower() == "device" and isinstance(value, str))


def _is_installed(value: Any) -> bool:
    home = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    if getattr(home, "__name__", "__main__") == "__main__":
        return False
    file = getattr(home, "__file__", None)
    return file is None or file.startswith(tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))))

"""Checks on arguments, and the size limits. Each error names the argument, the value received and the fix."""

import math
import numbers
import operator
from collections.abc import Iterable
from typing import Any, TypeVar, get_args

import torch
from torch import Tensor
from torch.compiler import is_compiling

MAX_WIDTH = 2**16
MAX_ELEMENTS = 2**36
MAX_POSITION = 2**62
FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})

Choice = TypeVar("Choice", bound=str)


def integer(name: str, value: Any, low: int = -MAX_POSITION, high: int = MAX_POSITION) -> int:
    if type(value) is not int and not isinstance(value, torch.SymInt):
        if torch._C._is_tracing() and isinstance(value, Tensor):  # how torch.jit.trace passes a size
            return value  # type: ignore[return-value]
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be an integer, but got {describe(value)}")
        value = operator.index(value)
    # An upper bound on a symbolic size would become a constraint on the exported program.
    if value < low or (not is_compiling() and value > high):
        limit = f"at least {low:,}" if value < low else f"at most {high:,}"
        raise ValueError(f"{name} must be {limit}, but got {value:,}")
    return value  # type: ignore[no-any-return]


def width(name: str, value: Any) -> int:
    return integer(name, value, 1, MAX_WIDTH)


def number(name: str, value: Any, *, above: float = -math.inf, least: float = -math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float, numbers.Real)):
        raise TypeError(f"{name} must be a number, but got {describe(value)}")
    if not -math.inf < (real := float(value)) < math.inf:
        raise ValueError(f"{name} must be finite, but got {value}")
    if real <= above or real < least:
        limit = f"above {above:g}" if real <= above else f"at least {least:g}"
        raise ValueError(f"{name} must be {limit}, but got {value}")
    return real


def sequence(name: str, values: Any) -> tuple[Any, ...]:
    """From a list, a tuple, an array or a tensor."""
    if not isinstance(values := values.tolist() if hasattr(values, "tolist") else values, Iterable):
        raise TypeError(f"{name} must be a list of numbers, but got {describe(values)}")
    return tuple(values)


def probability(name: str, value: Any) -> float:
    if (rate := number(name, value, least=0)) > 1:
        raise ValueError(f"{name} is a probability from 0 to 1, but got {value}")
    return rate


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, but got {describe(value)}")
    return value


def choice(name: str, value: Choice, options: Any) -> Choice:
    """`options` is a `Literal` or a collection of names."""
    names = get_args(options) or tuple(options)
    if value not in names:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(names)}")
    return value


def float_dtype(dtype: torch.dtype | None) -> torch.dtype:
    if dtype is None:
        return torch.get_default_dtype()
    if dtype not in FLOATS:
        raise TypeError(f"dtype must be torch.float16, bfloat16, float32 or float64, but got {dtype!r}")
    return dtype


def tensor(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, but got {describe(value)}; use torch.as_tensor({name})")
    return value


def floats(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor) and value.dtype in FLOATS:
        return value
    dtype = tensor(name, value).dtype
    hint = "; if these are token ids, pass them through an nn.Embedding first" if dtype in INTEGERS else ""
    raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, but has dtype {dtype}{hint}")


def integers(name: str, value: Any) -> Tensor:
    if tensor(name, value).dtype not in INTEGERS:
        raise TypeError(
            f"{name} must be integers here, but has dtype {value.dtype}; use {name}.long() if they are whole"
        )
    return value.long()  # type: ignore[no-any-return]


def elements(what: str, *shape: int) -> None:
    if not is_compiling() and math.prod(shape) > MAX_ELEMENTS:
        size = " x ".join(f"{n:,}" for n in shape)
        raise ValueError(f"{what} of {size} is over the limit of 2^36 = {MAX_ELEMENTS:,} elements; work in pieces")


def describe(value: Any) -> str:
    return repr(value) if isinstance(value, (str, int, float, type(None))) else f"a {type(value).__name__}"

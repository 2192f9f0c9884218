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
        if torch.jit.is_tracing() and isinstance(value, Tensor):  # type: ignore[attr-defined, no-untyped-call]
            return value  # type: ignore[return-value]  # this is how torch.jit.trace passes a size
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
    real = float(value)
    if not -math.inf < real < math.inf:
        raise ValueError(f"{name} must be finite, but got {value}")
    if real <= above or real < least:
        limit = f"above {above:g}" if real <= above else f"at least {least:g}"
        raise ValueError(f"{name} must be {limit}, but got {value}")
    return real


def sequence(name: str, values: Any) -> tuple[Any, ...]:
    """From a list, a tuple, an array or a tensor."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Iterable):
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


def sign(name: str, value: Any) -> int:
    if integer(name, value) not in (1, -1):
        raise ValueError(f"{name} must be 1 or -1, but got {value}")
    return int(value)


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
    if value.is_nested:
        raise TypeError(f"{name} is a nested tensor; pad it, or pass its values with positions.from_lengths(lengths)")
    return value


def floats(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor) and value.dtype in FLOATS and not value.is_nested:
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


def positions(value: Any, name: str = "positions") -> Tensor:
    """As int64, float32 or float64."""
    dtype = tensor(name, value).dtype
    if dtype == torch.int64 or dtype == torch.float32 or dtype == torch.float64:
        return value  # type: ignore[no-any-return]
    if dtype not in INTEGERS:
        why = " (16-bit floats merge neighbouring positions)" if dtype in FLOATS else ""
        raise TypeError(f"{name} has dtype {dtype}{why}; make them as integers, float32 or float64")
    return value.long()  # type: ignore[no-any-return]


def input_width(x: Tensor, dim: int, name: str = "x", option: str = "dim") -> None:
    if (found := x.shape[-1]) != dim:
        raise ValueError(
            f"{name} has width {found} but this encoding was built with {option}={dim}; "
            f"pass {option}={found} or project {name} first"
        )


def shape(name: str, value: Any, wanted: tuple[int, ...], what: str) -> Tensor:
    """A checkpoint's tensor, which `what` needs in this shape."""
    if floats(name, value).shape != wanted:
        raise ValueError(f"{name} has shape {tuple(value.shape)}, but {what} needs {wanted}")
    return value  # type: ignore[no-any-return]


def head_dim(given: int | None, dim: int, num_heads: int) -> int:
    """By default `dim / num_heads`."""
    if given is None and dim % num_heads:
        raise ValueError(f"dim={dim} is no multiple of num_heads={num_heads}; pass head_dim")
    return dim // num_heads if given is None else width("head_dim", given)


def heads(q: Any, what: str, *, num_heads: int | None = None, head_dim: int | None = None) -> None:
    """That the queries have the heads and width that `what` was built for."""
    found = tuple(floats("q", q).shape)
    if len(found) != 4 or (num_heads or found[1]) != found[1] or (head_dim or found[3]) != found[3]:
        wanted = f"(batch, {num_heads or 'heads'}, seq, {head_dim or 'head_dim'})"
        raise ValueError(f"q has shape {found}, but this {what} was built for {wanted}")


def returned(method: str, value: Tensor, shape: tuple[int, ...]) -> Tensor:
    """What a subclass's method gave, which broadcasting would otherwise stretch in silence."""
    if tensor(f"the result of {method}", value).shape != shape:
        raise ValueError(f"{method} returned shape {tuple(value.shape)}, but must return {shape}")
    return value


def device(name: str | torch.device) -> torch.device:
    """A device that can compute and hand back a number."""
    try:
        torch.zeros(1, device=name).add(1).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use device={name}: {str(error).splitlines()[0].partition('. ')[0]}") from None
    return torch.device(name)


def elements(what: str, *shape: int) -> None:
    if not is_compiling() and math.prod(shape) > MAX_ELEMENTS:
        size = " x ".join(f"{n:,}" for n in shape)
        raise ValueError(f"{what} of {size} is over the limit of 2^36 = {MAX_ELEMENTS:,} elements; work in pieces")


def describe(value: Any) -> str:
    return repr(value) if isinstance(value, (str, int, float, type(None))) else f"a {type(value).__name__}"

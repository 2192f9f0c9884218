"""Which implementation serves a call."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Literal, NamedTuple, cast

import torch
from torch import Tensor

from posenc import checks
from posenc._ops.angles import Source
from posenc._ops.engines.base import Engine
from posenc._ops.engines.eager import EAGER, Functional
from posenc._ops.engines.native import Kernels, Native
from posenc._ops.engines.traced import Traced
from posenc._ops.torch_compat import IN_DISPATCH_MODE, tracer

Backend = Literal["auto", "reference", "cpu", "triton"]

TRACED, FUNCTIONAL = Traced(), Functional()


class BackendStatus(NamedTuple):
    """Whether a backend can be used here, with what it is or why it cannot."""

    name: str
    available: bool
    detail: str


_REMEDIES = {
    "cpu": "reinstall posenc with GCC or Clang on the PATH; `pip install -v .` shows the compiler's errors",
    "triton": "it needs Triton 3.6 or later and a CUDA device",
}
_selected: Backend = "auto"


def set_backend(name: Backend) -> None:
    """Choose how the whole process computes sinusoids and rotations.

    `"auto"` takes the C kernels for CPU tensors where it can, and `"reference"`, plain PyTorch, otherwise. `"cpu"` and
    `"triton"` raise a `RuntimeError` on a call that they cannot serve.

    Examples:
        >>> set_backend("cuda")
        Traceback (most recent call last):
        ValueError: unknown backend 'cuda'; choose from auto, reference, cpu, triton
    """
    global _selected
    loaded = _load(name) if checks.choice("backend", name, Backend) in _REMEDIES else None
    if isinstance(loaded, str):
        raise RuntimeError(f"the {name} backend is not available: {loaded}")
    _selected = name


@contextmanager
def use_backend(name: Backend) -> Iterator[None]:
    """`set_backend` for the length of a `with` block. It is process-wide too, so other threads see it.

    Examples:
        >>> import posenc
        >>> with use_backend("reference"):
        ...     posenc.Sinusoidal(2).table(1, offset=1)
        tensor([[0.8415, 0.5403]])
    """
    previous = _selected
    set_backend(name)
    try:
        yield
    finally:
        set_backend(previous)


def backends() -> list[BackendStatus]:
    """The status of each backend, as `posenc info` prints it.

    Examples:
        >>> [status.name for status in backends()]
        ['reference', 'cpu', 'triton']
    """
    found = [BackendStatus("reference", True, "plain PyTorch, on any device")]
    for name in _REMEDIES:
        native = _load(name)
        found.append(
            BackendStatus(name, False, native)
            if isinstance(native, str)
            else BackendStatus(name, True, native.kernels.DETAIL)
        )
    return found


def choose(x: Tensor, read: Sequence[Tensor] = (), source: Source | None = None) -> Engine:
    """The one place where a call gets its engine.

    Args:
        x: a tensor on the call's device.
        read: those that a kernel would read, beside the angles in `source`.
    """
    if source is None or source[1] is None:  # its first two fields are turns and positions, or cos and sin
        obstacle = tracer(*read)
    elif (source[0].requires_grad or source[1].requires_grad) and torch.is_grad_enabled():
        obstacle = "a gradient with respect to positions, cos or sin"
    else:
        obstacle = tracer(*read, source[0], source[1])
    if read and obstacle in (None, IN_DISPATCH_MODE) and not (read[0].numel() and read[-1].numel()):
        return TRACED

    if _selected == "auto" or _selected == "reference":
        if obstacle:
            return FUNCTIONAL if obstacle == IN_DISPATCH_MODE else TRACED
        native = _load("cpu", True) if _selected == "auto" and x.is_cpu else None
        return native if isinstance(native, Native) else EAGER
    if not obstacle:
        if (named := cast(Native, _load(_selected))).kernels.serves(x):
            return named
        obstacle = f"tensors on {x.device}"
    raise RuntimeError(f'the {_selected} backend cannot serve {obstacle}; use set_backend("auto")')


@cache
def _load(name: str, is_cached: bool = False) -> Native | str:
    """A native engine, or why there is none. One that the user named uses no cache, so that it serves every call."""
    try:
        kernels = cast(Kernels, importlib.import_module(f"posenc._ops.engines.{name}"))
    except ImportError as error:
        return f"{error}; {_REMEDIES[name]}"
    return Native(kernels, name if is_cached else None)

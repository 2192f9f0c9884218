"""Which implementation serves a call."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Literal, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from posenc import checks
from posenc._ops.angles import Angles, Source
from posenc._ops.engines import eager
from posenc._ops.torch_compat import tracer

Backend = Literal["auto", "reference", "cpu", "triton"]


class Engine(Protocol):
    """Writes into outputs that are not empty. All tensors have adjacent channels; an output may be its own input."""

    def sinusoid(
        self, x: Tensor | None, out: Tensor, angles: Angles, layout: str, seq_axis: int, input_scale: float
    ) -> None: ...

    def rotate(
        self,
        xs: Sequence[Tensor],
        outs: Sequence[Tensor],
        source: Source,
        interleaved: bool,
        seq_axis: int,
        inverse: bool,
    ) -> None: ...


class _Native(Engine, Protocol):
    DETAIL: str

    def serves(self, x: Tensor) -> bool: ...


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
        >>> set_backend("auto")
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
        >>> with use_backend("reference"):
        ...     pass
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
            BackendStatus(name, False, native) if isinstance(native, str) else BackendStatus(name, True, native.DETAIL)
        )
    return found


def choose(xs: Sequence[Tensor], source: Source) -> Engine | None:
    """The engine for a call, or None where the expressions in `reference` must serve."""
    first, second = source[0], source[1]  # turns and positions, or cos and sin
    obstacle = tracer(*xs) if second is None else tracer(*xs, first, second)
    if (
        not obstacle
        and second is not None
        and (first.requires_grad or second.requires_grad)
        and torch.is_grad_enabled()
    ):
        obstacle = "a gradient with respect to positions, cos or sin"
    if _selected == "auto" or _selected == "reference":
        if obstacle:
            return None
        native = _load("cpu") if _selected == "auto" and xs[0].is_cpu else ""
        return eager if isinstance(native, str) else native
    if not obstacle:
        if (native := cast(_Native, _load(_selected))).serves(xs[0]):
            return native
        obstacle = f"tensors on {xs[0].device}"
    raise RuntimeError(f'the {_selected} backend cannot serve {obstacle}; use set_backend("auto")')


def is_named() -> bool:
    """Whether a kernel was chosen by name, so that it must serve every call or refuse it."""
    return _selected == "cpu" or _selected == "triton"


def is_plain_on(x: Tensor) -> bool | None:
    """Whether plain PyTorch serves this tensor and not the C kernels. None if a kernel was chosen by name."""
    if _selected == "auto":
        return not x.is_cpu or isinstance(_load("cpu"), str)
    return True if _selected == "reference" else None


@cache
def _load(name: str) -> _Native | str:
    """A native backend, or why there is none."""
    try:
        return cast(_Native, importlib.import_module(f"posenc._ops.engines.{name}"))
    except ImportError as error:
        return f"{error}; {_REMEDIES[name]}"

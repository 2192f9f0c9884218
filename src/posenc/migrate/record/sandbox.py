"""Running a user's module so that it leaves no trace."""

import logging
import math
import operator
import random
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from posenc._ops.torch_compat import DispatchMode, eager_only, tree_leaves, tree_map_only, written_by
from posenc.migrate.record.dense import DenseFlexAttention

_MOST_COPIED = 2**16  # values in a tensor; a larger one is copied only if a run writes to it
_MOST_OBJECTS = 2  # one inside another, as a cache and its layers
_CONTAINERS = (dict, list, set, deque)
_LOOKUPS = {nn.functional.embedding, torch.embedding, Tensor.__getitem__, torch.index_select, Tensor.index_select}


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def cloned(value: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), value)


def is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_nested


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """A module's parameters, buffers and tensor attributes, without those of its children."""
    found = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False)) | vars(module)
    return {name: value for name, value in found.items() if is_plain(value)}


def all_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {
        joined(path, name): tensor
        for path, child in module.named_modules()
        for name, tensor in own_tensors(child).items()
    }


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


@contextmanager
def with_noise(weights: Iterable[Tensor]) -> Iterator[None]:
    """Meanwhile these weights hold seeded random values. A sandbox must be made inside."""
    kept = {weight: weight.data for weight in weights}
    try:
        for weight in kept:
            weight.data = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(weight)
        yield
    finally:
        for weight, data in kept.items():
            weight.data = data


class Sandbox:
    """Remembers a module's attributes and tensors, and puts them back after each `with sandbox.run():`.

    Forward passes extend tables, fill caches, renormalise embeddings and count calls, in eval mode too.
    """

    def __init__(self, module: nn.Module, copies_all: bool = False, others: Iterable[Any] = ()) -> None:
        self.module, self.copies_all = module, copies_all
        held = _held([*(vars(child) for child in module.modules()), *others])
        self._containers = [(value, _content(value)) for value in held if isinstance(value, _CONTAINERS)]
        self._generators = [(value, value.get_state()) for value in held if isinstance(value, torch.Generator)]
        tensors = [value for value in held if is_plain(value) and not value.is_meta]
        self._tensors = [(tensor, tensor.data) for tensor in tensors]
        most = math.inf if copies_all else _MOST_COPIED
        self._copies = [(data, data.to("cpu", copy=True)) for _, data in self._tensors if data.numel() <= most]
        self._large = [data for _, data in self._tensors if data.numel() > most]
        self.devices = {tensor.device for tensor in tensors}

    @contextmanager
    def run(self, devices: set[torch.device], *, training: bool = False) -> Iterator[None]:
        """Every run starts from the same random state, which is that of the caller."""
        accelerators = [device for device in self.devices | devices if device.type != "cpu"]
        with ExitStack() as stack:
            stack.callback(self._restore)
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            kind = accelerators[0].type if accelerators else "cpu"
            stack.enter_context(torch.random.fork_rng(accelerators, device_type=kind))
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)  # a weight that an earlier run had cast would have no history
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            stack.enter_context(eager_only())
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            if accelerators:
                stack.enter_context(_CheckedLookups())
            stack.enter_context(DenseFlexAttention())
            if self._large:
                stack.enter_context(_CopyOnWrite(self._large, self._copies))
            for child in self.module.modules():
                child.training = training
            yield

    def _restore(self) -> None:
        for container, content in self._containers:
            now = _content(container)
            if len(now) != len(content) or any(map(operator.is_not, now, content)):
                container.clear()
                if isinstance(container, dict):  # not by update, with which a Counter would count the pairs
                    for key, value in zip(content[::2], content[1::2], strict=True):
                        container[key] = value
                else:
                    (container.update if isinstance(container, set) else container.extend)(content)
        for generator, state in self._generators:
            generator.set_state(state)
        for tensor, data in self._tensors:
            if not tensor.is_set_to(data):
                tensor.data = data
        for data, values in self._copies:
            if not torch.equal(data.cpu(), values):
                with torch.inference_mode(data.is_inference()):
                    data.copy_(values)


def _held(values: list[Any]) -> list[Any]:
    """The containers, generators and tensors within these values, each once. A cache may be an object of any class."""
    found: dict[int, Any] = {}
    waiting = [(value, _MOST_OBJECTS) for value in values]
    while waiting:
        value, objects = waiting.pop()
        if isinstance(value, (*_CONTAINERS, tuple, torch.Generator, Tensor)):
            if id(value) not in found and not isinstance(value, (torch.Generator, Tensor)):
                waiting += [(inner, objects) for inner in _content(value)]
            found[id(value)] = value
        elif objects and hasattr(value, "__dict__") and not _is_shared(value):
            waiting.append((vars(value), objects - 1))
    return list(found.values())


def _is_shared(value: Any) -> bool:
    """With the rest of the program, as posenc's cached tables are."""
    is_ours = type(value).__module__.startswith("posenc.")
    return is_ours or callable(value) or isinstance(value, (ModuleType, logging.Logger))


def advance_random_state(devices: set[torch.device]) -> None:
    random.random(), np.random.rand()
    for device in devices | {torch.device("cpu")}:
        torch.rand(7, device=device)


def _content(container: Any) -> list[Any]:
    """A dict's keys and values in turn, or the items of a list or a set."""
    return [part for item in container.items() for part in item] if isinstance(container, dict) else list(container)


class _CopyOnWrite(DispatchMode):
    """Moves a tensor from `large` to `copies` before anything writes to it."""

    def __init__(self, large: list[Tensor], copies: list[tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.large, self.copies = large, copies

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in filter(is_plain, tensors_in(written_by(func, args, kwargs or {}))):
            hit = [data for data in self.large if data.untyped_storage() is x.untyped_storage()]
            self.copies += [(data, data.to("cpu", copy=True)) for data in hit]
            self.large[:] = [data for data in self.large if not any(data is each for each in hit)]
        return func(*args, **(kwargs or {}))


class _CheckedLookups(TorchFunctionMode):
    """Try each lookup on the CPU first. On a GPU an index out of range is an assert that ruins the whole process."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _LOOKUPS and len(tensors_in((args, kwargs))) > 1:
            func(*tree_map_only(Tensor, Tensor.cpu, args), **tree_map_only(Tensor, Tensor.cpu, kwargs or {}))
        return func(*args, **(kwargs or {}))

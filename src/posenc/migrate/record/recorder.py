"""One run of a user's model, and what its modules were given and did."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from posenc.migrate.record.sandbox import Sandbox, advance_random_state, all_tensors, cloned, is_plain, tensors_in

Inputs = tuple[tuple[Any, ...], dict[str, Any]]

_MOST_CALLS = 8  # of one module; a decoding loop makes hundreds
_ADDS = {torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__, Tensor.__iadd__}
_WAVES = {torch.sin: "sin", Tensor.sin: "sin", Tensor.sin_: "sin", torch.cos: "cos", Tensor.cos: "cos"}
#: A module that holds one of these does more than encode positions.
_MIXERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase, nn.MultiheadAttention)


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def first(self) -> Any:
        return self.args[0] if self.args else next(iter(self.kwargs.values()), None)


class Addition(NamedTuple):
    """Rows of a stored table were added to `x`. `rows` is their shape, with as many axes as `x` has."""

    x: Tensor
    rows: tuple[int, ...]


@dataclass
class Recording:
    """`calls`, `queries` and `waves` are by the path of a module, and `additions` by that of a tensor."""

    outputs: list[Tensor] = field(default_factory=list)
    calls: dict[str, list[Call]] = field(default_factory=lambda: defaultdict(list))
    additions: dict[str, list[Addition]] = field(default_factory=lambda: defaultdict(list))
    queries: dict[str, torch.Size] = field(default_factory=dict)  # the shape that each attention layer was given
    waves: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))


class Recorder:
    """Runs a model in eval mode on copies of its inputs."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.sandbox = model, Sandbox(model)

    def run(self, inputs: Inputs, *, other_seed: bool = False) -> Recording:
        given = tensors_in(inputs)
        args, kwargs = copy.deepcopy(inputs, {id(tensor): tensor.detach().clone() for tensor in given})
        devices = {tensor.device for tensor in given}
        watcher = _Watcher(self.model)
        with self.sandbox.run(devices):
            if other_seed:
                advance_random_state(devices)
            for path, module in self.model.named_modules():
                if isinstance(module, (nn.Embedding, nn.MultiheadAttention)) or not is_builtin(module):
                    watcher.watch(path, module)
            with watcher:  # a function mode also keeps torch's Transformer layers off their fast path
                result = self.model(*args, **kwargs)
            outputs = tensors_in(result) or tensors_in(getattr(result, "__dict__", None))
            watcher.recording.outputs = [output.detach().clone() for output in outputs]
        return watcher.recording

    def attempt(self, inputs: Inputs, *, other_seed: bool = False) -> Recording | None:
        """For made-up inputs, which the model is free to refuse."""
        try:
            return self.run(inputs, other_seed=other_seed)
        except Exception:
            return None


def is_builtin(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.")


class _Watcher(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.recording, self.running = Recording(), [""]
        tables = {path: tensor for path, tensor in all_tensors(model).items() if tensor.ndim > 1}
        self.tables = {table.untyped_storage().data_ptr(): path for path, table in reversed(tables.items())}

    def watch(self, path: str, module: nn.Module) -> None:
        """Wrap `forward`, since a hook would miss code that calls it directly. The sandbox unwraps it."""
        forward = module.forward
        may_encode = not any(isinstance(child, _MIXERS) for child in module.modules())

        @functools.wraps(forward)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if may_encode and len(self.recording.calls[path]) < _MOST_CALLS:
                self.recording.calls[path].append(Call(*cloned((args, kwargs))))
            if isinstance(module, nn.MultiheadAttention) and isinstance(Call(args, kwargs).first, Tensor):
                self.recording.queries.setdefault(path, Call(args, kwargs).first.shape)
            self.running.append(path)
            try:
                return forward(*args, **kwargs)
            finally:
                self.running.pop()

        vars(module)["forward"] = recorded

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _WAVES:
            self.recording.waves[self.running[-1]].add(_WAVES[func])
        elif func in _ADDS and len(args) == 2 and all(map(is_plain, args)):
            self.note_addition(*args)
            self.note_addition(*reversed(args))
        return func(*args, **(kwargs or {}))

    def note_addition(self, x: Tensor, rows: Tensor) -> None:
        path = self.tables.get(rows.untyped_storage().data_ptr())
        if path is not None and x.ndim == 3 and rows.ndim <= 3 and len(self.recording.additions[path]) < _MOST_CALLS:
            sizes = [size if stride else 1 for size, stride in zip(rows.shape, rows.stride(), strict=True)]
            self.recording.additions[path].append(Addition(x.detach().clone(), (1, 1, 1, *sizes)[-3:]))

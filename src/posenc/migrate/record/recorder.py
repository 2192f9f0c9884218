"""One run of a user's model, and what its modules were given and did."""

import copy
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from posenc.migrate.record.example import Example
from posenc.migrate.record.flow import Flow, Trace, call_model
from posenc.migrate.record.sandbox import Sandbox, advance_random_state, all_tensors, cloned, is_plain, tensors_in

_MOST_CALLS = 8  # of one module; a decoding loop makes hundreds
_ADDS = {torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__, Tensor.__iadd__}
_RECURRENT = (nn.RNNBase, nn.RNNCellBase)
#: A module that holds one of these does more than encode positions.
_MIXERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase, nn.MultiheadAttention)


class ModuleCall(NamedTuple):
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
    """`calls` and `queries` are by the path of a module, and `additions` by that of a tensor."""

    outputs: list[Tensor] = field(default_factory=list)
    calls: dict[str, list[ModuleCall]] = field(default_factory=lambda: defaultdict(list))
    additions: dict[str, list[Addition]] = field(default_factory=lambda: defaultdict(list))
    queries: dict[str, torch.Size] = field(default_factory=dict)  # the shape that each attention layer was given
    has_recurrence: bool = False
    trace: Trace = field(default_factory=Trace)  # empty unless the flow was followed


class Recorder:
    """Runs a model in eval mode on copies of its inputs. With `flow`, the options of `Flow`, it follows that too."""

    def __init__(self, model: nn.Module, copies_all: bool = False) -> None:
        self.model, self.sandbox = model, Sandbox(model, copies_all)

    def run(self, example: Example, *, other_seed: bool = False, flow: dict[str, Any] | None = None) -> Recording:
        call, tokens = self._call_on(example)
        devices = {part.tensor.device for part in example.parts}
        with self.sandbox.run(devices):
            if other_seed:
                advance_random_state(devices)
            return self._watch(call, flow, tokens)

    def run_unwatched(self, example: Example) -> None:
        with self.sandbox.run({part.tensor.device for part in example.parts}):
            self._call_on(example)[0]()

    def attempt(self, example: Example, **options: Any) -> Recording | None:
        """For made-up inputs, which the model is free to refuse."""
        try:
            return self.run(example, **options)
        except Exception:
            return None

    def drive(self, run: Callable[[], Any], flow: dict[str, Any]) -> Recording:
        """Watch the user's own function call the model."""
        with Sandbox(self.model, self.sandbox.copies_all, _named_by(run)).run(set()):
            return self._watch(run, flow, [])

    def _call_on(self, example: Example) -> tuple[Callable[[], Any], list[Tensor]]:
        """The call on a copy of the example, and the tokens in that copy."""
        with torch.inference_mode(False):
            copies = {id(part.tensor): part.tensor.detach().clone() for part in example.parts}
            tokens = [copies[id(part.tensor)] for part in example.parts if part.role == "tokens"]
            args, kwargs = copy.deepcopy(example.inputs, copies)
        return lambda: self.model(*args, **kwargs), tokens

    def _watch(self, call: Callable[[], Any], options: dict[str, Any] | None, tokens: list[Tensor]) -> Recording:
        watcher = _Watcher(self.model, options)
        recording, flow = watcher.recording, watcher.flow
        for x in tokens if flow else ():
            flow.enter(x)  # type: ignore[union-attr]
        with (
            watcher,
            flow or nullcontext(),
        ):  # a function mode also keeps torch's Transformer layers off their fast path
            result = call_model(call)
        outputs = tensors_in(result) or tensors_in(getattr(result, "__dict__", None))
        recording.outputs = [output.detach() for output in outputs] if flow else cloned(outputs)
        recording.trace = flow.finish(outputs) if flow else recording.trace
        return recording


def _named_by(run: Callable[[], Any]) -> list[Any]:
    """The variables that a function uses, any of which may be a cache."""
    if isinstance(run, functools.partial):
        return [*run.args, *run.keywords.values(), *_named_by(run.func)]
    if not inspect.isfunction(function := inspect.unwrap(run)):
        return []
    codes = [function.__code__, *filter(inspect.iscode, function.__code__.co_consts)]
    used = [function.__globals__.get(name) for code in codes for name in code.co_names]
    return [*used, *inspect.getclosurevars(function).nonlocals.values()]


def is_builtin(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.")


class _Watcher(TorchFunctionMode):
    def __init__(self, model: nn.Module, flow: dict[str, Any] | None) -> None:
        super().__init__()
        self.recording, self.running = Recording(), [""]
        self.flow = None if flow is None else Flow(model, self.running, **flow)
        tables = {path: tensor for path, tensor in all_tensors(model).items() if tensor.ndim > 1 and flow is None}
        self.tables = {table.untyped_storage().data_ptr(): path for path, table in reversed(tables.items())}
        for path, module in model.named_modules():
            if isinstance(module, (nn.Embedding, nn.MultiheadAttention, *_RECURRENT)) or not is_builtin(module):
                self.watch(path, module)

    def watch(self, path: str, module: nn.Module) -> None:
        """Wrap `forward`, since a hook would miss code that calls it directly. The sandbox unwraps it."""
        forward = module.forward
        may_encode = not any(isinstance(child, _MIXERS) for child in module.modules())

        @functools.wraps(forward)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if may_encode and len(self.recording.calls[path]) < _MOST_CALLS:
                self.recording.calls[path].append(ModuleCall(*cloned((args, kwargs))))
            if isinstance(module, nn.MultiheadAttention) and isinstance(ModuleCall(args, kwargs).first, Tensor):
                self.recording.queries.setdefault(path, ModuleCall(args, kwargs).first.shape)
            self.recording.has_recurrence |= isinstance(module, _RECURRENT)
            self.running.append(path)
            try:
                result = forward(*args, **kwargs)
            finally:
                self.running.pop()
            if self.flow and may_encode:
                self.flow.credit(path, result)
            return result

        vars(module)["forward"] = recorded

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.tables and func in _ADDS and len(args) == 2 and all(map(is_plain, args)):
            self.note_addition(*args)
            self.note_addition(*reversed(args))
        return func(*args, **(kwargs or {}))

    def note_addition(self, x: Tensor, rows: Tensor) -> None:
        path = self.tables.get(rows.untyped_storage().data_ptr())
        if path is not None and x.ndim == 3 and rows.ndim <= 3 and len(self.recording.additions[path]) < _MOST_CALLS:
            sizes = [size if stride else 1 for size, stride in zip(rows.shape, rows.stride(), strict=True)]
            self.recording.additions[path].append(Addition(x.detach().clone(), (1, 1, 1, *sizes)[-3:]))

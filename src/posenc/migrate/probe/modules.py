"""Calling one module on made-up input, to learn what it is given and how its results are laid out."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from posenc.migrate.form import REQUIRED, Argument, Axis, Form, Output, Role
from posenc.migrate.record.reading import Reads
from posenc.migrate.record.recorder import ModuleCall
from posenc.migrate.record.sandbox import Sandbox, all_tensors, cloned, tensors_in

#: Sizes for the axes of a probe. None of them is 2n − 1 for another, so each axis of a result can be traced back.
_SIZES = (5, 6, 7, 8, 10, 12, 14, 16, 18, 20, 22, 24)
_LONG = 8192  # how far a module that shows no limit is followed
_MOST_VALUES = 2**26
_LONGEST_LITERAL = 2**16  # a larger number in the code is taken for a base, and not for a limit


class Unexplained(Exception):
    """The module has to do with positions, but is no sinusoid that posenc can equal. The message says why."""


class UnknownCall(Unexplained):
    """Its arguments mean something that a replacement could not follow."""


class ModuleProbe:
    """Calls a module with a chosen first argument. Its other arguments are at their defaults, or neutral."""

    def __init__(self, module: nn.Module, calls: Sequence[ModuleCall]) -> None:
        self.module, self.calls, self.sandbox = module, calls, Sandbox(module)
        self.defaults = _defaults(module, calls)
        self.example = self.named(calls[0])
        self.first: Any = next(iter(self.example.values()), None)
        self.devices = {tensor.device for tensor in tensors_in(calls)}
        self.swaps_axes = False  # if so, results are swapped back before anything reads them
        self.numbers = [value for value in vars(module).values() if type(value) is int]
        self.reads = Reads(module)

    def named(self, call: ModuleCall) -> dict[str, Any]:
        given = dict(zip(self.defaults, call.args, strict=False)) | call.kwargs
        return {name: given.get(name, default) for name, default in self.defaults.items()}

    def call(self, first: Any, **others: Any) -> ModuleCall:
        neutral = {
            name: _neutral(self.example[name], first, self.first)
            for name, default in list(self.defaults.items())[1:]
            if default is REQUIRED
        }
        return ModuleCall((first,), neutral | others)

    def run(
        self, call: ModuleCall, *, training: bool = False, stand_in: nn.Module | None = None, times: int = 1
    ) -> Any:
        """The result of the module, or of another in its place. None if it raises, as it may on made-up input."""
        module = self.module if stand_in is None else stand_in.train(training)
        with self.sandbox.run(self.devices, training=training):
            try:
                for _ in range(times):
                    args, kwargs = cloned(tuple(call))
                    result = module.forward(*args, **kwargs)
            except Exception:
                return None
            return cloned(result.transpose(0, 1) if self.swaps_axes and isinstance(result, Tensor) else result)

    def outputs(self, first: Any, **others: Any) -> list[Tensor]:
        return tensors_in(self.run(self.call(first, **others)))

    def filled(self, shape: Sequence[int], value: float = 0) -> Any:
        """A first argument of this shape. For a module that takes a length, the shape is `(length,)`."""
        return self.first.new_full(tuple(shape), value) if isinstance(self.first, Tensor) else shape[0]

    def resized(self, shape: Sequence[int], axis: int, size: int) -> list[int] | None:
        """The shape with one size changed, if the module takes that."""
        changed = list(shape)
        changed[axis] = size
        return changed if self.outputs(self.filled(changed)) else None


class Layout:
    """A module's `form`, as far as shapes show it, and a small `shape` of input for which it holds.

    `form` is None for a module whose result does not change along any axis of tokens.
    """

    def __init__(self, probe: ModuleProbe) -> None:
        self.probe = probe
        self.form: Form | None = None
        self.shape: list[int] = list(probe.first.shape) if isinstance(probe.first, Tensor) else [probe.first]
        probe.swaps_axes = self._swaps_axes()
        low, high = (probe.outputs(probe.filled(self.shape, value)) for value in (2, 3))
        if not low or len(low) != len(high) or not all(x.is_floating_point() and x.isfinite().all() for x in low):
            return
        self.reads_values = [not torch.equal(a, b) for a, b in zip(low, high, strict=True)]
        keeps_shape = all(list(x.shape) == self.shape for x, reads in zip(low, self.reads_values, strict=True) if reads)
        self.resized_axes: list[int] = []
        self._sizes = [n for n in _SIZES if not any({n, 2 * n - 1} & {*x.shape, *self.shape} for x in low)]
        if not any(self.reads_values) or (keeps_shape and probe.first.is_floating_point() and len(self.shape) > 1):
            self._read_counted("input" if isinstance(probe.first, Tensor) else "length")
        elif len(low) == 1 and low[0].numel() >= 4 * probe.first.numel() and self.shape:
            self._read_positions()
        else:
            self._refuse_if_varied(low[0])

    def table(self, length: int, shape: Sequence[int] | None = None) -> Tensor | None:
        """The vectors of `length` tokens as `(rows, dim)`, or None if the module cannot give them."""
        assert self.form is not None
        shape = list(self.shape if shape is None else shape)
        shape[self.rows_axis] = length
        first = self.probe.filled(shape, self.fill)
        if self.form.main == "positions":
            first = torch.arange(length).to(first).view([-1 if n == self.rows_axis else 1 for n in range(len(shape))])
            first = first.expand(shape).contiguous()
        outputs = self.probe.outputs(first)
        rows, channels = self.table_axes
        if len(outputs) != len(self.form.outputs) or outputs[self.form.encoded].ndim <= max(rows, channels):
            return None
        table = outputs[self.form.encoded].movedim((rows, channels), (-2, -1))
        expected = 2 * length - 1 if self.form.outputs[self.form.encoded].relative else length
        return table[(0,) * (table.ndim - 2)] if table.shape[-2] == expected and table.numel() else None

    def longest(self) -> tuple[Tensor, int | None]:
        """The longest table that the module gives, and the length past which it fails, if one was found."""
        good = self.shape[self.rows_axis]
        best = self.table(good)
        assert best is not None
        shape = self.narrow_shape()
        stored = {size for tensor in all_tensors(self.probe.module).values() for size in tensor.shape}
        literals = {n for n in self.probe.reads.numbers if n <= _LONGEST_LITERAL}
        hints = {n + extra for n in stored | set(self.probe.numbers) | literals for extra in (0, 1, 2)}
        powers = {2**n for n in range(_LONG.bit_length())}
        lengths = sorted(n for n in hints | powers if good < n <= _MOST_VALUES // best.shape[1])
        # The longest comes first, since some modules fill their table in Python loops at every call.
        if lengths and (table := self.table(lengths[-1], shape)) is not None:
            return table, None
        bad = None
        for length in lengths:
            if (table := self.table(length, shape)) is None:
                bad = length
                break
            good, best = length, table
        while bad is not None and bad - good > 1:
            middle = (good + bad) // 2
            table = self.table(middle, shape)
            good, bad, best = (good, middle, best) if table is None else (middle, bad, table)
        return best, None if bad is None else good

    def narrow_shape(self) -> list[int]:
        """`shape` with the fewest copies of each position that the module takes."""
        narrow = [1 if n in self.resized_axes and n != self.rows_axis else size for n, size in enumerate(self.shape)]
        return self.shape if self.table(self.shape[self.rows_axis], narrow) is None else narrow

    def _swaps_axes(self) -> bool:
        if len(self.shape) != 3 or not self.probe.first.is_floating_point():
            return False
        low, high = (self.probe.run(self.probe.call(self.probe.filled((2, 3, self.shape[2]), n))) for n in (0, 1))
        return isinstance(low, Tensor) and low.shape == (3, 2, self.shape[2]) and not torch.equal(low, high)

    def _resize(self, axis: int) -> None:
        shape = self.probe.resized(self.shape, axis, self._sizes[len(self.resized_axes)])
        if shape is not None:
            self.shape = shape
            self.resized_axes.append(axis)

    def _read_counted(self, role: Role) -> None:
        """The module counts positions itself, along an axis of its input or up to a length."""
        first, last = self.probe.first, len(self.shape) - 1
        is_embedded = isinstance(first, Tensor) and first.is_floating_point() and last > 0
        self.fill = 0 if is_embedded else 3  # as a token id, unlikely to mean padding
        for axis in range(min(last, 4) if is_embedded else min(last + 1, 4)):
            self._resize(axis)
        result = self.probe.run(self.probe.call(self.probe.filled(self.shape, self.fill)))
        if is_embedded and not any(self._follows(x, axis) for x in tensors_in(result) for axis in _varied_axes(x)):
            self._resize(last)
            result = self.probe.run(self.probe.call(self.probe.filled(self.shape, self.fill)))
        zeros = tensors_in(result)
        encoded = next((x for x in zeros if len(_varied_axes(x)) > 1), None)
        if encoded is None:
            self._refuse_if_varied(next(iter(self.probe.outputs(self.probe.filled(self.shape, 1))), None))
            return
        if not isinstance(result, Tensor) and (type(result) not in (tuple, list) or len(result) != len(zeros)):
            raise Unexplained("it returns more than tensors")
        index = next(n for n, x in enumerate(zeros) if x is encoded)
        rows, channels = self.table_axes = self._rows_and_channels(encoded)
        self.rows_axis = rows if self.reads_values[index] else self._source_of(encoded.shape[rows])
        outputs = tuple(map(self._output, zeros, self.reads_values))
        channel_axis = channels if self.reads_values[index] and channels != last else -1
        seq_axis = -2 if is_embedded and self.rows_axis == last - 1 and channel_axis == -1 else self.rows_axis
        container = None if isinstance(result, Tensor) else type(result)
        self.form = Form(
            self._arguments(role),
            outputs,
            container,
            seq_axis if role == "input" else None,
            channel_axis,
            swaps_axes=self.probe.swaps_axes,
        )

    def _read_positions(self) -> None:
        """The first argument holds the positions, or timesteps, themselves."""
        self.fill, self.rows_axis = 0, next((n for n, size in enumerate(self.shape) if size > 1), 0)
        for axis in range(min(len(self.shape), 4)):
            if self.shape[axis] > 1 or axis == self.rows_axis:
                self._resize(axis)
        result = self.probe.run(self.probe.call(self.probe.filled(self.shape, 1)))
        if not isinstance(result, Tensor) or result.numel() != torch.Size(self.shape).numel() * result.shape[-1]:
            return
        if _varied_axes(result) not in ([], [result.ndim - 1]):
            raise Unexplained("its result depends both on its input's values and on where they stand")
        sizes = result.shape[:-1]
        if self.shape[self.rows_axis] not in sizes or any(size not in (1, *self.shape) for size in sizes):
            return
        axes: tuple[Axis, ...] = (*(None if size == 1 else self.shape.index(size) for size in sizes), "channels")
        self.table_axes = sizes.index(self.shape[self.rows_axis]), result.ndim - 1
        output = Output("table", () if list(sizes) == self.shape else axes)
        self.form = Form(self._arguments("positions"), (output,), None, None)

    def _arguments(self, role: Role) -> tuple[Argument, ...]:
        (name, default), *others = self.probe.defaults.items()
        return Argument(name, role, default), *(Argument(name, "ignored", default) for name, default in others)

    def _follows(self, x: Tensor, axis: int) -> bool:
        return any(x.shape[axis] in (self.shape[n], 2 * self.shape[n] - 1) for n in self.resized_axes)

    def _source_of(self, size: int) -> int:
        for axis in self.resized_axes:
            if size in (self.shape[axis], 2 * self.shape[axis] - 1):
                return axis
        raise Unexplained("the size of its result does not follow its input")

    def _rows_and_channels(self, x: Tensor) -> tuple[int, int]:
        varied = _varied_axes(x)
        if len(varied) != 2:
            raise Unexplained("its result changes along more than one axis of positions, as on a grid")
        rows, channels = varied
        return (channels, rows) if self._follows(x, channels) and not self._follows(x, rows) else (rows, channels)

    def _output(self, zeros: Tensor, reads_values: bool) -> Output:
        if reads_values:
            return Output("sum" if zeros.any() else "input")
        rows, channels = self._rows_and_channels(zeros)
        axes: list[Axis] = [
            "rows" if axis == rows else "channels" if axis == channels else None if size == 1 else self._source_of(size)
            for axis, size in enumerate(zeros.shape)
        ]
        return Output("table", tuple(axes), relative=zeros.shape[rows] not in self.shape)

    def _refuse_if_varied(self, result: Tensor | None) -> None:
        """Equal tokens get different vectors from a rotation, a concatenation or a bias too."""
        if result is not None and len(tensors_in(self.probe.example)) <= 1 and len(_varied_axes(result)) > 1:
            raise Unexplained("its result depends on position, but is not its input plus a table")


def _varied_axes(x: Tensor) -> list[int]:
    if not x.is_floating_point() or not x.numel() or not x.isfinite().all():
        return []
    noise = 1e-5 * float(x.abs().max())
    return [axis for axis in range(x.ndim) if (x - x.narrow(axis, 0, 1)).abs().max() > noise]


def _defaults(module: nn.Module, calls: Sequence[ModuleCall]) -> dict[str, Any]:
    """The default of each parameter of `forward`. Of `**kwargs`, only those that the model was seen to pass."""
    parameters = inspect.signature(module.forward).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    return defaults | {name: None for call in calls for name in call.kwargs if name not in defaults}


def _neutral(value: Any, first: Any, example_first: Any) -> Any:
    """A value for a required argument that leaves the positions at 0, 1, 2, …, if it is an offset or holds them."""
    if type(value) is int:
        return 0
    if not isinstance(value, Tensor) or not isinstance(first, Tensor) or value.dtype == torch.bool:
        return value
    if value.ndim == 0:
        return torch.zeros_like(value)
    if first.ndim > 1 and value.shape == example_first.shape[-1 - value.ndim : -1]:
        return torch.arange(first.shape[-2]).to(value).expand(first.shape[-1 - value.ndim : -1]).contiguous()
    return value

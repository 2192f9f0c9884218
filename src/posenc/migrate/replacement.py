"""The module that takes a pasted one's place."""

import functools
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from posenc import Learned, Sinusoidal, checks
from posenc._ops.torch_compat import all_true
from posenc.identify import drop_stored_table, first_mismatch, rounding_of, tolerance
from posenc.migrate.form import REQUIRED, Axis, Form, Output
from posenc.migrate.record.reading import is_constant

_LOAD_FIRST = (
    "It is not what the replaced module held, so load this checkpoint first and call posenc.replace afterwards"
)
_NEGATIVE = "a position is negative, and the replaced module wrapped or clamped those; do that before the call"


class StoredTensor(NamedTuple):
    """A tensor of the pasted module. One that the formula gives is described, and any other is kept in `values`."""

    shape: tuple[int, ...]
    in_checkpoint: bool
    offset: int = 0  # the position of its first row
    blank: int | None = None  # a row of zeros
    values: Tensor | None = None
    matters: bool = True  # whether the module's result depended on it


class Replacement(nn.Module):
    """An exact `Sinusoidal` that is called as a pasted module was, and returns what it did. `posenc.replace` makes it.

    It has no length limit. The old module's plain attributes are still there, and its table is made when it is read.
    Changing anything that the old module read raises an error.

    Attributes:
        sinusoid: the formula, with the input scale. From `drop_in` it may be a `Learned` table.
        dropout: an `nn.Dropout`.
        save_table: whether `state_dict()` holds the old module's entries.
    """

    #: The global constants that the old module read, by the name of their Python module and their own.
    _variables: Mapping[tuple[str, str], Any] = {}
    #: From `drop_in`: the key and shape under which a learned table is stored, and keys that are passed over.
    _weight: tuple[str, tuple[int, ...]] | None = None
    _ignored: tuple[str, ...] = ()

    def __init__(self, sinusoid: Sinusoidal | Learned, form: Form, dropout: float = 0.0) -> None:
        super().__init__()
        self.sinusoid, self.dropout = sinusoid, nn.Dropout(dropout)
        self.save_table = False
        self._form = form
        self._fixed: set[str] = set()  # the attributes that the old module read
        self._stored: dict[str, StoredTensor] = {}
        self.register_load_state_dict_pre_hook(_check_stored)  # type: ignore[no-untyped-call]
        self.register_state_dict_post_hook(_write_stored)  # type: ignore[no-untyped-call]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._check_unchanged()
        given = self._by_role(args, kwargs)
        outputs = [self._output(output, given) for output in self._form.outputs]
        if self._form.container is None:
            return outputs[0].transpose(0, 1) if self._form.swaps_axes else outputs[0]
        return tuple(outputs) if self._form.container is tuple else outputs

    def extra_repr(self) -> str:
        arguments = ", ".join(argument.name for argument in self._form.arguments)
        return f"({arguments}) -> {', '.join(output.kind for output in self._form.outputs)}"

    def __getattr__(self, name: str) -> Any:
        if name in self.__dict__.get("_stored", ()):
            tensor = self._stored_tensor(name).clone()
            if not torch.compiler.is_compiling():
                self._check_unchanged()
                vars(self)["_lent"] = name, tensor, tensor.clone()
            return tensor
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_read = name in vars(self).get("_fixed", ()) or name in vars(self).get("_stored", ())
        if is_read and not (is_constant(value) and value == vars(self).get(name)):
            raise AttributeError(_cannot_change(name))
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name != "_lent"}

    def _check_unchanged(self) -> None:
        for (home, name), value in self._variables.items():
            now = getattr(sys.modules.get(home), name, value)
            if not (is_constant(now) and now == value):
                raise RuntimeError(_cannot_change(f"{home}.{name}"))
        if not torch.compiler.is_compiling() and (lent := vars(self).pop("_lent", None)):
            name, tensor, copy = lent  # the table that was last read, which may have been edited in place
            if not torch.equal(tensor.nan_to_num(), copy.nan_to_num()):
                raise RuntimeError(_cannot_change(name))

    def _by_role(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        arguments = self._form.arguments
        names = [argument.name for argument in arguments]
        if len(args) > len(names) or any(name not in names[len(args) :] for name in kwargs):
            raise TypeError(f"forward takes {', '.join(names)}, but got {len(args)} by position and {list(kwargs)}")
        given: dict[str, Any] = {}
        for index, argument in enumerate(arguments):
            value = args[index] if index < len(args) else kwargs.get(argument.name, argument.default)
            if value is REQUIRED:
                raise TypeError(f"forward is missing its argument {argument.name}")
            if value is not None:
                given[argument.role] = value
        first = given.get(self._form.main)
        if self._form.ranks and checks.tensor(names[0], first).ndim not in self._form.ranks:
            raise ValueError(
                f"{names[0]} has {first.ndim} axes, but posenc.replace found this module to equal "  # type: ignore[union-attr]
                f"the old one only for {' or '.join(map(str, self._form.ranks))}; reshape it"
            )
        return given

    def _output(self, output: Output, given: dict[str, Any]) -> Tensor:
        first = given[self._form.main]
        dtype = self.sinusoid.buffer_dtype
        if output.input_dtype:
            dtype = first.dtype
        elif output.kind != "table":
            dtype = torch.promote_types(first.dtype, dtype)
        if output.kind == "table":
            result = self._table(output.axes, output.relative, given, dtype)
        elif output.kind == "input":
            result = first.to(dtype) * self.sinusoid.input_scale
        else:
            result = self._sum(first if first.dtype == dtype else first.to(dtype), given)
        return self.dropout(result) if output.dropout else result

    def _sum(self, x: Tensor, given: dict[str, Any]) -> Tensor:
        form, offset = self._form, given.get("offset", 0)
        is_counted = "positions" not in given and "position" not in given and not isinstance(offset, Tensor)
        if is_counted and form.is_plain and form.channel_axis == -1:
            return self.sinusoid(x, offset=offset)  # type: ignore[no-any-return]
        checks.input_width(x.movedim(form.channel_axis, -1), self.sinusoid.dim)
        table = self._table(form.sum_axes(x.ndim), False, given, torch.promote_types(x.dtype, torch.float32))
        return (x.to(table.dtype) * self.sinusoid.input_scale + table).to(x.dtype)

    def _table(self, axes: tuple[Axis, ...], relative: bool, given: dict[str, Any], dtype: torch.dtype) -> Tensor:
        form, positions = self._form, self._positions(given, relative)
        vectors = self.sinusoid.encode(positions if form.period is None else positions % form.period, dtype=dtype)
        if form.blank is not None:
            vectors = vectors.masked_fill(positions[..., None] == form.blank, 0)
        if form.main == "positions":
            sizes = [self.sinusoid.dim if a == "channels" else 1 if a is None else positions.shape[a] for a in axes]  # type: ignore[index]
            return vectors.reshape(sizes) if axes else vectors
        if positions.ndim != 1:
            return vectors
        named = [axis for axis in axes if isinstance(axis, str)]
        vectors = vectors.T if named[0] == "channels" else vectors
        vectors = vectors[tuple(slice(None) if isinstance(axis, str) else None for axis in axes)]
        return vectors.repeat([given["input"].shape[axis] if isinstance(axis, int) else 1 for axis in axes])

    def _positions(self, given: dict[str, Any], relative: bool) -> Tensor:
        form, x = self._form, given.get("input")
        if "positions" in given:
            positions: Tensor = given["positions"]
            if not form.takes_negatives and not all_true(positions >= 0, _NEGATIVE):
                raise ValueError(_NEGATIVE)
            return positions.float() if positions.dtype in (torch.float16, torch.bfloat16) else positions
        if x is not None and form.padding_id is not None:
            real = x != form.padding_id
            return real.cumsum(form.seq_axis) * real - 1  # type: ignore[no-any-return]
        length = given["length"] if x is None else x.shape[form.seq_axis]
        device = given.get("device", self.sinusoid.default_device if x is None else x.device)
        positions = torch.arange(1 - length if relative else 0, length, device=device)
        positions = positions.flip(0) if form.descending else positions
        if "position" in given:
            return torch.zeros_like(positions) + given["position"]  # type: ignore[no-any-return]
        offset = given.get("offset", 0)
        if isinstance(offset, Tensor):
            offset = offset.reshape(()) if offset.numel() == 1 else offset[..., None]
        return positions + offset  # type: ignore[no-any-return]

    def _stored_tensor(self, key: str) -> Tensor:
        stored, sinusoid = self._stored[key], self.sinusoid
        if stored.values is not None:
            return stored.values.to(sinusoid.default_device)
        rows = torch.Size(stored.shape).numel() // sinusoid.dim
        table = sinusoid.table(rows, offset=stored.offset, dtype=sinusoid.buffer_dtype)
        if stored.blank is not None:
            table[stored.blank] = 0
        return table.view(stored.shape)

    def _problem_with(self, key: str, loaded: Tensor) -> str | None:
        stored = self._stored[key]
        if stored.values is None:
            table = loaded.squeeze((0, 1)) if loaded.ndim == 3 else loaded
            if table.shape[1:] != (self.sinusoid.dim,):
                return f"expected {stored.shape}, with any number of rows"
            assert isinstance(self.sinusoid, Sinusoidal)
            skipped = 0 if stored.blank is None else stored.blank + 1
            return first_mismatch(table[skipped:], self.sinusoid, stored.offset + skipped)
        if not stored.matters:
            return None
        if loaded.shape != stored.shape:
            return f"expected {stored.shape}"
        old, new = stored.values.cpu().double(), loaded.cpu().double()
        share = 2 * max(tolerance(rounding_of(values)) for values in (old, new))
        drift = tolerance(torch.float32, max(stored.shape) if len(stored.shape) > 1 else 0)
        return None if torch.allclose(new, old, share, drift) else "its values differ from the replaced module's"


def _cannot_change(name: str) -> str:
    return f"the replaced module read {name}, and its replacement does not, so it cannot change; set it before replace"


def _check_stored(module: Replacement, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
    def problem_with(key: str, loaded: Tensor) -> str | None:
        problem = module._problem_with(key, loaded)
        return problem and f"{problem}. {_LOAD_FIRST}"

    for key in module._stored:
        drop_stored_table(state_dict, prefix + key, functools.partial(problem_with, key))
    for key in module._ignored:
        state_dict.pop(prefix + key, None)
    if module._weight and prefix + module._weight[0] in state_dict:
        state_dict[f"{prefix}sinusoid.weight"] = state_dict.pop(prefix + module._weight[0]).flatten(0, -2)


def _write_stored(module: Replacement, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
    for key, stored in module._stored.items():
        if module.save_table and stored.in_checkpoint:
            state_dict[prefix + key] = module._stored_tensor(key)
    if module._weight:
        key, shape = module._weight
        state_dict[prefix + key] = state_dict.pop(f"{prefix}sinusoid.weight").view(shape)

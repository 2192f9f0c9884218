"""The tutorial's three spellings, so that changing one import is the whole migration."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch import Tensor

from posenc import checks
from posenc.encodings import Sinusoidal

__all__ = ["PositionalEncoding", "Positional_Encoding", "TableMismatchError", "positional_encoding"]

_Arguments = ParamSpec("_Arguments")
_MIGRATE = (
    "this is the sequence-first tutorial module, for (seq, batch, d_model) input, and posenc.compat is batch-first; "
    "use posenc.Sinusoidal(d_model, seq_dim=0, dropout=rate) and delete the 'pe' entry from old checkpoints"
)


class TableMismatchError(ValueError, RuntimeError):
    """A checkpoint's `pe` is not the sinusoid. It is a `RuntimeError` too, like other failures of `load_state_dict`."""


def _refusing_dropout(init: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """Catch every way of passing a dropout rate, before Python rejects some of them with a less helpful message."""

    @functools.wraps(init)
    def checked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        second = args[2] if len(args) > 2 else None
        if "dropout" in kwargs or (isinstance(second, (int, float)) and 0 <= second < 1):
            raise ValueError(f"got a dropout rate of {kwargs.get('dropout', second)}: {_MIGRATE}")
        init(*args, **kwargs)

    return checked


class PositionalEncoding(Sinusoidal):
    """Adds the sinusoid to `(batch, seq, d_model)` input of any length. `max_len` only sets the size of `pe`.

    An old checkpoint's `pe` is checked against the formula when it loads, and is not saved again.

    Examples:
        >>> PositionalEncoding(512).pe.shape
        torch.Size([1, 5000, 512])
    """

    d_model: int
    max_len: int

    @_refusing_dropout
    def __init__(self, d_model: int, max_len: int = 5000) -> None:
        super().__init__(checks.width("d_model", d_model))
        self.set_options(d_model=self.dim, max_len=checks.integer("max_len", max_len, 1))
        self.register_load_state_dict_pre_hook(_drop_stored_table)  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_home" in state:  # pickled by release 0.1.0, which had no hook
            self.register_load_state_dict_pre_hook(_drop_stored_table)  # type: ignore[no-untyped-call]

    @property
    def pe(self) -> Tensor:
        """The `(1, max_len, d_model)` table, made afresh, with the dtype and device that a buffer would have."""
        return self.table(self.max_len, dtype=self._device_anchor.dtype)[None]

    def _problem_with(self, stored: Tensor) -> str | None:
        if stored.ndim == 3 and stored.shape[0] != 1 and stored.shape[1] == 1:
            return _MIGRATE
        table = stored.squeeze(0) if stored.ndim == 3 else stored
        if table.ndim != 2 or table.shape[1] != self.d_model:
            return f"expected (1, any length, {self.d_model}); check d_model"
        # The table may have been through a narrower dtype than the one it is stored in.
        narrow = (dtype for dtype in (torch.bfloat16, torch.float16) if torch.equal(table.to(dtype).to(table), table))
        rounding = torch.finfo(next(narrow, torch.float32)).eps / 2
        # A float32 angle is off by a few parts in 2^24, and more for a slow pair, whose exponent is large.
        frequencies = self.frequencies().repeat_interleave(2)[: self.dim]
        drift = frequencies * (2 - frequencies.log()) * 2.0**-22
        for first in range(0, len(table), 4096):
            rows = table[first : first + 4096].cpu().double()
            positions = torch.arange(first, first + len(rows), device="cpu")
            exact = self.encode(positions, dtype=torch.float64)
            wrong = ~((rows - exact).abs() <= positions[:, None] * drift + rounding + 2.0**-22)
            if wrong.any():
                row, channel = wrong.nonzero()[0].tolist()
                return (
                    f"it is not the sinusoid: position {first + row}, channel {channel} holds "
                    f"{rows[row, channel]:.6g}, not {exact[row, channel]:.6g}; keep it with "
                    "posenc.Learned.from_weight(pe[0]), or name its convention with posenc.pretrained.identify(pe[0])"
                )
        return None


def _drop_stored_table(module: PositionalEncoding, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
    if (key := prefix + "pe") in state_dict:
        table = checks.floats(key, state_dict.pop(key)).detach()
        if problem := module._problem_with(table):
            raise TableMismatchError(f"cannot load {key!r} of shape {tuple(table.shape)}: {problem}")


class Positional_Encoding(PositionalEncoding):
    """`PositionalEncoding` with the length first.

    Examples:
        >>> Positional_Encoding(10, 4).pe.shape
        torch.Size([1, 10, 4])
    """

    seq_len: int

    @_refusing_dropout
    def __init__(self, seq_len: int, d_model: int) -> None:
        super().__init__(d_model, checks.integer("seq_len", seq_len, 1))
        self.set_options(seq_len=self.max_len)


def positional_encoding(seq_len: int, d_model: int) -> Tensor:
    """The `(seq_len, d_model)` table.

    Examples:
        >>> positional_encoding(2, 2)
        tensor([[0.0000, 1.0000],
                [0.8415, 0.5403]])
    """
    return Sinusoidal(checks.width("d_model", d_model)).table(checks.integer("seq_len", seq_len, 0))

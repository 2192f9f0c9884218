"""The tutorial's classes, for code that can change one import. `posenc.replace` serves any other pasted module."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from posenc import checks
from posenc.encodings import Sinusoidal
from posenc.identify import TableMismatchError, drop_stored_table, first_mismatch

__all__ = ["PositionalEncoding", "Positional_Encoding", "TableMismatchError", "positional_encoding"]

_WHICH_AXIS = (
    "Look at the forward of the class that you are replacing: for `x + self.pe[:, :x.size(1)]` pass batch_first=True, "
    "and for `x + self.pe[:x.size(0)]` pass batch_first=False. The wrong one removes word order with no error. "
    "posenc.replace(model, (example,)) works this out by running your model"
)


def _dropout_may_come_second(init: Callable[..., None]) -> Callable[..., None]:
    """Accept `(d_model, dropout, max_len)` too. A length is at least 1 and a rate is less, so neither is mistaken."""

    @functools.wraps(init)
    def reordered(self: Any, *args: Any, **kwargs: Any) -> None:
        if len(args) > 1 and isinstance(args[1], (int, float)) and 0 <= args[1] < 1:
            init(self, args[0], *args[2:], dropout=args[1], **kwargs)
        else:
            init(self, *args, **kwargs)

    return reordered


class PositionalEncoding(Sinusoidal):
    """Adds the sinusoid to input of any length. `max_len` only sets the size of `pe`.

    It returns `x + PE`, so it cannot stand in for a module that returns the table alone or scales `x` first. An old
    checkpoint's `pe` is checked against the formula when it loads, and is not saved again.

    Args:
        dropout: applied to the sum. It may come before `max_len` or after it.
        batch_first: True for `(batch, seq, d_model)`, and False for `(seq, batch, d_model)`. Pasted modules with a
            dropout rate come in both kinds, so with one it is required. Otherwise the input is batch-first.

    Examples:
        >>> PositionalEncoding(512).pe.shape
        torch.Size([1, 5000, 512])
        >>> PositionalEncoding(512, 0.1, 100, batch_first=False).pe.shape
        torch.Size([100, 1, 512])
    """

    d_model: int
    max_len: int
    batch_first: bool | None = None

    @_dropout_may_come_second
    def __init__(
        self, d_model: int, max_len: int = 5000, dropout: float | None = None, *, batch_first: bool | None = None
    ) -> None:
        rate = 0.0 if dropout is None else checks.probability("dropout", dropout)
        if batch_first is not None:
            checks.flag("batch_first", batch_first)
        elif dropout is not None:
            raise ValueError(f"with a dropout rate ({dropout}), batch_first= is required. {_WHICH_AXIS}")
        super().__init__(checks.width("d_model", d_model), dropout=rate, seq_dim=0 if batch_first is False else -2)
        self.set_options(d_model=self.dim, max_len=checks.integer("max_len", max_len, 1), batch_first=batch_first)
        self.register_load_state_dict_pre_hook(_drop_stored_table)  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_home" in state:  # pickled by release 0.1.0, which had no hook
            self.register_load_state_dict_pre_hook(_drop_stored_table)  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        return super().extra_repr().replace(", dropout=0.0", "")  # the default is None, which is stored as 0

    @property
    def pe(self) -> Tensor:
        """The table, made afresh, with the batch axis, dtype and device that a buffer would have."""
        return self.table(self.max_len, dtype=self.buffer_dtype).unsqueeze(1 if self.batch_first is False else 0)

    def _problem_with(self, stored: Tensor) -> str | None:
        sequence_first = checks.floats("pe", stored).ndim == 3 and stored.shape[0] != 1 and stored.shape[1] == 1
        if sequence_first and self.batch_first is None:
            return f"a table of this shape needs batch_first=. {_WHICH_AXIS}"
        table = stored.squeeze(1 if sequence_first else 0) if stored.ndim == 3 else stored
        if table.ndim != 2 or table.shape[1] != self.d_model:
            return f"expected (1, any length, {self.d_model}) or (any length, 1, {self.d_model}); check d_model"
        if mismatch := first_mismatch(table, self):
            return (
                f"it is not the sinusoid: {mismatch}; keep it with posenc.Learned.from_weight(pe.squeeze()), "
                "or name its convention with posenc.migrate.identify(pe)"
            )
        return None


def _drop_stored_table(module: PositionalEncoding, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
    drop_stored_table(state_dict, prefix + "pe", module._problem_with)


class Positional_Encoding(PositionalEncoding):
    """`PositionalEncoding` with the length first.

    Examples:
        >>> Positional_Encoding(10, 4).pe.shape
        torch.Size([1, 10, 4])
    """

    seq_len: int

    def __init__(
        self, seq_len: int, d_model: int, dropout: float | None = None, *, batch_first: bool | None = None
    ) -> None:
        if isinstance(d_model, (int, float)) and 0 <= d_model < 1:
            raise ValueError(f"d_model={d_model} looks like a dropout rate; use PositionalEncoding, with batch_first=")
        super().__init__(d_model, checks.integer("seq_len", seq_len, 1), dropout, batch_first=batch_first)
        self.set_options(seq_len=self.max_len)


def positional_encoding(seq_len: int, d_model: int) -> Tensor:
    """The `(seq_len, d_model)` table.

    Examples:
        >>> positional_encoding(2, 2)
        tensor([[0.0000, 1.0000],
                [0.8415, 0.5403]])
    """
    return Sinusoidal(checks.width("d_model", d_model)).table(checks.integer("seq_len", seq_len, 0))

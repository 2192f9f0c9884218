"""How a pasted module is called, and what it returns: all that is left of it once its formula is known."""

import inspect
from typing import Any, Literal, NamedTuple

#: What an argument means. `"input"` is a tensor whose shape gives the length, and `"position"` is one for all tokens.
Role = Literal["input", "length", "positions", "offset", "position", "device", "ignored"]
#: An axis of a returned table: its rows, its channels, size 1, or a copy for each index on that axis of the input.
Axis = Literal["rows", "channels"] | int | None
REQUIRED = inspect.Parameter.empty


class Argument(NamedTuple):
    name: str
    role: Role
    default: Any = REQUIRED


class Output(NamedTuple):
    """One returned tensor: the scaled input plus the table, the scaled input alone, or the table alone."""

    kind: Literal["sum", "input", "table"]
    axes: tuple[Axis, ...] = ()  # of a table; none means the shape of the positions, then channels
    relative: bool = False  # 2L − 1 rows, for distances from 1 − L to L − 1
    dropout: bool = False
    input_dtype: bool = False  # else it has the dtype of the table, or for a sum the wider of the two


class Form(NamedTuple):
    arguments: tuple[Argument, ...]
    outputs: tuple[Output, ...]
    container: type | None  # tuple or list, if the outputs come in one
    seq_axis: int | None  # of the input; None where the argument is a length or the positions
    channel_axis: int = -1
    ranks: tuple[int, ...] = ()  # the numbers of axes of the first argument for which this form was checked
    descending: bool = False
    period: int | None = None
    blank: int | None = None  # the position whose vector is zeros
    padding_id: int | None = None  # tokens with this id are not counted, and get zeros
    takes_negatives: bool = True  # False where negative positions were wrapped or clamped
    swaps_axes: bool = False  # takes (batch, seq, dim) and returns (seq, batch, dim), or the reverse

    @property
    def main(self) -> Role:
        return self.arguments[0].role

    @property
    def encoded(self) -> int:
        """The index of the first output with positions in it."""
        return next(index for index, output in enumerate(self.outputs) if output.kind != "input")

    def sum_axes(self, rank: int) -> tuple[Axis, ...]:
        """The axes of a table that is added to an input of this rank."""
        assert self.seq_axis is not None
        named: dict[int, Axis] = {self.seq_axis % rank: "rows", self.channel_axis % rank: "channels"}
        return tuple(named.get(axis) for axis in range(rank))

    @property
    def is_plain(self) -> bool:
        """Whether each row is the sinusoid at that row's index."""
        return not self.descending and self.period is None and self.blank is None and self.padding_id is None

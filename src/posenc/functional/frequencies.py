"""Rotary frequencies as values, including those that depend on the length of the sequence."""

import copy
import math
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from posenc import checks
from posenc._ops import table_cache
from posenc._ops.angles import RADIANS_PER_PHASE, Angles, geometric_turns, to_frequencies, to_turns
from posenc._ops.constant import Constant
from posenc._ops.torch_compat import capturing, tracer
from posenc._precise import inverse_frequencies, inverse_root, precisely
from posenc.scaling import DynamicNTK, LongRoPE, Scaling

Matrix = Sequence[Sequence[float | Decimal]]


class Frequencies:
    """Radians per position for each pair of channels, held exactly. Make one outside `torch.compile` and pass it in.

    Args:
        values: one number for each pair, or an axes × pairs matrix where positions are coordinates.
        gain: the attention factor.

    Examples:
        >>> Frequencies.from_base(4).values()
        tensor([1.0000, 0.0100], dtype=torch.float64)
    """

    depends_on_length = False

    def __init__(self, values: Tensor | Sequence[float | Decimal] | Matrix, *, gain: float = 1.0) -> None:
        if isinstance(values, Tensor) and values.requires_grad:
            raise ValueError(
                "frequencies are constants and would get no gradient; detach them, or compute cos and sin "
                "yourself and pass them to functional.rotate"
            )
        given: Any = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(given, Sequence) or not given:
            raise ValueError(f"frequencies must list one number for each pair, but got {given!r}")
        #: The width of a position's coordinates, or None where a position is one number.
        self.axes = len(given) if isinstance(given[0], Sequence) else None
        rows: list[Sequence[object]] = [given] if self.axes is None else list(given)
        self.pairs = len(rows[0])
        checks.width("the rotated width (two channels for each frequency)", 2 * self.pairs)
        if any(not isinstance(row, Sequence) or len(row) != self.pairs for row in rows):
            raise ValueError(f"frequencies must be an axes x pairs matrix, but not every row has {self.pairs} numbers")
        self.gain = checks.number("gain", gain, above=0)
        self.turns = to_turns([list(map(_as_decimal, row)) for row in rows])

    @staticmethod
    def from_base(dim: int, *, base: float = 10000.0, scaling: Scaling | None = None) -> "Frequencies":
        """`base^(−2k/dim)` for each pair `k`, under a scaling rule if one is given."""
        dim = checks.width("the rotated width", dim)
        if dim % 2:
            raise ValueError(
                f"channels rotate in pairs, but the rotated width is {dim}; make it even (rotary_dim={dim - 1})"
            )
        base = checks.number("base", base, above=0)
        rule = Scaling() if scaling is None else scaling
        if not isinstance(rule, Scaling):
            raise TypeError(f"scaling must be a rule such as posenc.scaling.Linear(2), but got {rule!r}")
        if isinstance(rule, (DynamicNTK, LongRoPE)) and type(rule).frequencies is Scaling.frequencies:
            return _ByLength(dim, base, rule)
        if rule.reads_length(dim, base):
            return _ByUsersRule(dim, base, rule)
        return Frequencies(rule.frequencies(dim, base), gain=rule.gain)

    def with_gain(self, gain: float) -> "Frequencies":
        """A copy with another attention factor."""
        new = copy.copy(self)
        new.gain = checks.number("attention_factor", gain, above=0)
        return new

    def values(self, length: int = 0) -> Tensor:
        """The frequencies in float64, on the CPU, for a sequence of `length` tokens."""
        turns = self.select(self.turns.master, None, 0, 0, checks.integer("length", length, 0))
        matrix = to_frequencies(turns, torch.float64)[0]
        return matrix[0] if self.axes is None else matrix

    def select(self, x: Tensor, positions: Tensor | None, offset: int, count: int, length: int | None) -> Tensor:
        """The turns, on the device of `x`, for `count` tokens at these positions."""
        return self.angles(x, positions, offset, count, length).turns

    def angles(self, x: Tensor, positions: Tensor | None, offset: int, count: int, length: int | None) -> Angles:
        """What the kernels need to compute the angles of `count` tokens."""
        return Angles(self.turns.on(x.device), positions, offset, self.gain, self.turns.key)

    def place_on(self, device: torch.device) -> None:
        """Copy the frequencies to a device now, so that no call has to."""
        self.turns.on(device)


class _ByLength(Frequencies):
    """Under `DynamicNTK` or `LongRoPE`."""

    depends_on_length = True

    def __init__(self, dim: int, base: float, rule: Any) -> None:
        super().__init__(rule.frequencies(dim, base, 1), gain=rule.gain)
        self.base, self.rule = base, rule
        if isinstance(rule, LongRoPE):
            self.just_past = to_turns([rule.frequencies(dim, base, rule.original_length + 1)])

    def angles(self, x: Tensor, positions: Tensor | None, offset: int, count: int, length: int | None) -> Angles:
        lengths = self._lengths_of_rows(positions, offset, count) if length is None else (length,)
        if torch.compiler.is_compiling() or type(lengths[0]) is not int:
            return Angles(self._in_graph(lengths[0]).to(x.device), positions, offset, self.gain)
        constant = self._at(lengths, remember=not tracer(x))
        turns = constant.on(x.device)
        if x.is_cuda and capturing(x):
            table_cache.pin(turns)
        recurs = constant is self.turns or (isinstance(self.rule, LongRoPE) and constant is self.just_past)
        return Angles(turns, positions, offset, self.gain, constant.key, recurs)

    def place_on(self, device: torch.device) -> None:
        super().place_on(device)
        if isinstance(self.rule, LongRoPE):
            self.just_past.on(device)

    def _lengths_of_rows(self, positions: Tensor | None, offset: int, count: int) -> Any:
        """One for each row, or only one if they are all the same."""
        spans = [(offset, offset + count)] if positions is None else self._spans(positions, offset)
        for first, end in spans:
            # A row that starts past 0 continues a cache, whose keys were rotated for a sequence of `first` tokens.
            if first > 0 and self._changes_between(first, end):
                raise ValueError(
                    f"{type(self.rule).__name__} gives these tokens other frequencies than it gave the tokens before "
                    "them, so they would not match the keys in a KV cache; pass the final length= at every step"
                )
        lengths = tuple(end for _, end in spans)
        return lengths if positions is None or len(set(lengths)) > 1 else lengths[:1]

    def _spans(self, positions: Tensor, offset: int) -> list[tuple[int, int]]:
        """For each row, how many tokens came before it, and one past its highest position."""
        if capturing(positions):
            raise ValueError(
                f"{type(self.rule).__name__} depends on the highest position, which cannot be read while a graph "
                "is traced or captured; pass length="
            )
        if not positions.numel():
            return [(0, 0)]
        rows, spans = positions.detach().flatten(1), []
        for first, lowest, highest in torch.stack((rows[:, 0], *rows.aminmax(dim=1)), 1).tolist():
            # Scattered positions, which do not begin with their lowest, continue nothing.
            before = math.floor(first) + offset if math.isfinite(first) and first == lowest else 0
            spans.append((before, math.ceil(highest) + offset + 1) if math.isfinite(highest) else (0, 0))
        return spans

    def _changes_between(self, shorter: int, longer: int) -> bool:
        if isinstance(self.rule, LongRoPE):
            return shorter <= self.rule.original_length < longer and self.just_past.key != self.turns.key
        return bool(longer > self.rule.original_length and longer > shorter)

    def _at(self, lengths: tuple[int, ...], remember: bool) -> Constant:
        """The turns for each of these lengths, as rows."""
        if max(lengths) <= self.rule.original_length:
            return self.turns
        if isinstance(self.rule, LongRoPE) and min(lengths) > self.rule.original_length:
            return self.just_past
        return (_by_rule if remember else _by_rule.__wrapped__)(self.rule, self.pairs, self.base, lengths)

    def _in_graph(self, length: int) -> Tensor:
        """The same from tensor operations on the CPU, since the length may be a symbol."""
        turns = self.turns.master
        excess = (torch.full((), length, dtype=torch.int64, device="cpu") - self.rule.original_length).clamp(min=0)
        if isinstance(self.rule, LongRoPE):
            return torch.where(excess > 0, self.just_past.master, turns)
        # Only the change in each frequency passes through float64, which keeps most of the precision.
        stretch = torch.log1p(excess.double() * (self.rule.factor / self.rule.original_length))
        power = torch.arange(self.pairs, dtype=torch.float64, device="cpu") / max(self.pairs - 1, 1)
        change = to_frequencies(turns, torch.float64) * torch.expm1(-stretch * power) / RADIANS_PER_PHASE
        return turns + torch.stack((change.long(), (change / 2.0**31).long()), 1)


class _ByUsersRule(_ByLength):
    def _changes_between(self, shorter: int, longer: int) -> bool:
        return self._at((shorter,), remember=False).key != self._at((longer,), remember=False).key

    def _at(self, lengths: tuple[int, ...], remember: bool) -> Constant:
        rows = {}
        for length in set(lengths):
            found = Frequencies(self.rule.frequencies(2 * self.pairs, self.base, max(length, 1)))
            checks.returned(f"{type(self.rule).__name__}.frequencies", found.values(), (self.pairs,))
            rows[length] = found.turns.master[0].tolist()
        return Constant([rows[length] for length in lengths], torch.int64)

    def _in_graph(self, length: int) -> Tensor:
        raise ValueError(
            f"{type(self.rule).__name__} works out frequencies in Python for each length, which a graph cannot hold; "
            "compile without fullgraph, or build Rotary(head_dim, frequencies=rule.frequencies(dim, base, length))"
        )


def _as_decimal(frequency: object) -> Decimal:
    return frequency if isinstance(frequency, Decimal) else Decimal(checks.number("each frequency", frequency))


@lru_cache(maxsize=8)
def _by_rule(rule: DynamicNTK | LongRoPE, pairs: int, base: float, lengths: tuple[int, ...]) -> Constant:
    """A pure function, remembered because every layer of a model asks for the same lengths in turn."""
    if type(rule) is DynamicNTK and base >= 1:
        # Each frequency is the last times a ratio, and stretching the base only changes that ratio.
        unscaled = inverse_frequencies(2, base, pairs)[1]
        with precisely():
            ratios = [unscaled * inverse_root(rule.stretch(n), max(pairs - 1, 1)) for n in lengths]
        return Constant([geometric_turns(ratio, pairs) for ratio in ratios], torch.int64)
    if isinstance(rule, LongRoPE):  # it has only two sets of frequencies
        lengths = tuple(1 if n <= rule.original_length else rule.original_length + 1 for n in lengths)
    rows = {n: to_turns([rule.frequencies(2 * pairs, base, n)]).master[0].tolist() for n in set(lengths)}
    return Constant([rows[n] for n in lengths], torch.int64)

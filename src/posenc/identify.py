"""Which formula, if any, made a table of position vectors or the frequencies of a rotation."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from posenc import checks, scaling
from posenc.encodings import Sinusoidal

NEAR = 0.25  # a trained table this close to a sinusoid began as one
_HEAD = 16  # rows that rule out most candidates, which spares building each in full
_FURTHEST_START = 2**16  # beyond it, float32 angles would excuse almost any values
_BLOCK_ROWS = 4096
_WAVE_ROWS = 512  # more than a row of any grid has


class TableMismatchError(ValueError, RuntimeError):
    """A stored table is not the sinusoid. It is a `RuntimeError` too, like other failures of `load_state_dict`."""


def drop_stored_table(state_dict: dict[str, Any], key: str, problem_with: Callable[[Tensor], str | None]) -> None:
    """For a hook of `load_state_dict`: take out a tensor that a formula now gives, and raise if the two differ."""
    if key in state_dict:
        stored = checks.tensor(key, state_dict.pop(key)).detach()
        if problem := problem_with(stored):
            raise TableMismatchError(f"cannot load {key!r} of shape {tuple(stored.shape)}: {problem}")


def tolerance(dtype: torch.dtype, angle: Any = 0.0) -> Any:
    """How far a number of size 1 may be off: by its rounding to `dtype`, and by that of a float32 `angle` behind it."""
    return max(torch.finfo(dtype).eps, 2.0**-23) / 2 + (angle + 1) * 2.0**-22


def noise(x: Tensor) -> float:
    """How far summing in another order can move the values of a model's tensor."""
    if not x.is_floating_point() or not x.numel():
        return 0.0
    return float(8 * tolerance(x.dtype, 10) * x.nan_to_num(0, 0, 0).abs().max())


def is_waves(x: Tensor) -> bool:
    """Whether along some axis all values follow sines, each with a frequency of its own, and not all are constant."""
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    if not x.is_floating_point() or not x.isfinite().all() or sum(size > 1 for size in x.shape) < 2:
        return False
    allowed = 6 * tolerance(rounding_of(x), _WAVE_ROWS) * float(x.abs().max())
    for axis in (axis for axis, size in enumerate(x.shape) if size >= 4):
        rows = x.movedim(axis, 0)[:_WAVE_ROWS].flatten(1).double()
        middle, around = rows[1:-1], rows[:-2] + rows[2:]  # for a sine, `around` is 2 cos(frequency) times `middle`
        factor = ((middle * around).sum(0) / middle.square().sum(0).clamp(min=1e-30)).clamp(-2, 2)
        if (around - factor * middle).abs().max() <= allowed < rows.diff(dim=0).abs().max():
            return len(rows.abs().unique()) > 2
    return False


def rounding_of(table: Tensor) -> torch.dtype:
    """The narrowest dtype that holds every value. A table may have been through it on its way to a wider one."""
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        if torch.equal(table.to(dtype).to(table.dtype), table):
            return dtype
    return torch.float64


def first_mismatch(table: Tensor, sinusoid: Sinusoidal, offset: int = 0) -> str | None:
    """Where `(rows, dim)` values differ from the formula by more than rounding and float32 angles explain."""
    rounding = rounding_of(table)
    frequencies = sinusoid.frequencies()
    frequencies = frequencies.repeat_interleave(2) if sinusoid.layout == "interleaved" else frequencies.repeat(2)
    frequencies = torch.cat((frequencies, frequencies.new_ones(1)))[: sinusoid.dim]  # an odd width may end in zeros
    # A float32 angle is off by a few parts in 2^24, and more for a slow pair, whose exponent is large.
    drift = frequencies * (2 + frequencies.log().abs())
    for first in range(0, len(table), _BLOCK_ROWS):
        rows = table[first : first + _BLOCK_ROWS].cpu().double()
        positions = torch.arange(len(rows), device="cpu") + first + offset
        exact = sinusoid.encode(positions, dtype=torch.float64)
        allowed = tolerance(rounding, (positions[:, None] + sinusoid.start).abs() * drift)
        wrong = ~((rows - exact).abs() <= allowed)
        if wrong.any():
            row, channel = wrong.nonzero()[0].tolist()
            return f"row {first + row}, channel {channel} holds {rows[row, channel]:.6g}, not {exact[row, channel]:.6g}"
    return None


@dataclass(frozen=True)
class Identity:
    """What `identify` found.

    Attributes:
        convention: the name of a `Sinusoidal.preset`, `"wrong_frequencies"` or `"learned"`.
        residual: the largest difference from the formula that fits, or else from the nearest sinusoid.
        rounding: the narrowest dtype that holds every value exactly.
        nearest: the name of that sinusoid's preset.
        base: its base.
        start: the position that the first row holds.
        formula: with wrong frequencies, the formula that the table does follow, and the bug that gives it.
    """

    convention: str
    residual: float
    rounding: str
    nearest: str
    base: float
    start: int
    formula: str | None = None

    @property
    def is_sinusoid(self) -> bool:
        return self.convention in Sinusoidal.PRESETS

    def sinusoid(self, dim: int) -> Sinusoidal:
        """The sinusoid that the table holds, or the nearest right one."""
        return Sinusoidal.preset(self.nearest, dim, base=self.base, start=self.start)

    def __str__(self) -> str:
        name = self.nearest + (f" with base {self.base:g}" if self.base != 10000 else "")
        name += f" from position {self.start}" if self.start else ""
        if self.formula:
            return f"wrong frequencies: {self.formula}"
        if self.is_sinusoid:
            return f"{name}, rounded to {self.rounding} (residual {self.residual:.1e})"
        return f"learned, within {self.residual:.2g} of {name}" if self.residual < NEAR else "learned"


class ExponentBug(NamedTuple):
    """A wrong exponent: `step · k / d` for one channel of pair `k`, and `(step · k + extra) / d` for the next."""

    step: int
    extra: int
    cause: str
    floored: bool = False
    first: int = 0  # what k starts at

    def exponents(self, pairs: Tensor, is_second: Tensor, dim: int) -> Tensor:
        exponents = (self.step * (pairs + self.first) + self.extra * is_second).double() / dim
        return exponents.floor() if self.floored else exponents

    def formula(self, base: float, cosine_first: bool) -> str:
        division = "//" if self.floored else "/"
        first = f"{self.step}(k{self.first}){division}d" if self.first else f"{self.step}k{division}d"
        second = f"({self.step}k+{self.extra}){division}d" if self.extra else first
        sine, cosine = (second, first) if cosine_first else (first, second)
        waves = f"sin(p / {base:g}^({sine})) and cos(p / {base:g}^({cosine}))"
        return f"{waves}, where both should have 2k/d; {self.cause}"


_EXPONENT_BUGS = (
    ExponentBug(4, 0, "an index that already counts in twos is doubled"),
    ExponentBug(4, 2, "each channel has its own frequency, and its index is doubled"),
    ExponentBug(2, 1, "each channel has its own frequency"),
    ExponentBug(2, 2, "half of each pair has the next pair's frequency"),
    ExponentBug(4, 1, "each channel has its own frequency, and an index that counts in twos is doubled"),
    ExponentBug(2, 0, "integer division gives every pair the same frequency", floored=True),
    ExponentBug(4, 0, "integer division leaves only two frequencies", floored=True),
    ExponentBug(-2, 0, "the exponent has the wrong sign"),
    ExponentBug(2, 0, "the exponent starts at -1, so the first frequency is above 1", first=-1),
)


def identify(table: Tensor) -> Identity:
    """Name the sinusoid that a table holds, or the mistake in its frequencies, or say that it is learned.

    The table is `(positions, dim)`, with or without a batch axis of size 1. It matches a formula if it differs by no
    more than its rounding and float32 angles explain. A row of zeros for padding is passed over.

    Examples:
        >>> found = identify(Sinusoidal.preset("whisper", 64).table(100).half().float())
        >>> found.convention, found.rounding
        ('whisper', 'float16')
        >>> identify(Sinusoidal(64, start=1).table(100)[:, None]).start
        1
        >>> identify(torch.randn(100, 64)).convention
        'learned'
    """
    table = checks.floats("table", table).detach().cpu().double()
    table = table.squeeze((0, 1)) if table.ndim == 3 else table
    if table.ndim != 2 or min(table.shape) < 4:
        raise ValueError(f"table must be (positions, dim), both at least 4, but has shape {tuple(table.shape)}")
    if not table.isfinite().all():
        raise ValueError("table holds NaN or infinity, so the checkpoint is damaged or its training diverged")
    with torch.device("cpu"):
        fit = _Fit(table)
        return fit.bug() or fit.sinusoid()


def with_options(sinusoid: Sinusoidal, **changes: Any) -> Sinusoidal:
    return Sinusoidal(**sinusoid.get_options() | changes)


class _Fit:
    def __init__(self, table: Tensor) -> None:
        self.table, self.dim = table, table.shape[1]
        self.dtype = rounding_of(table)
        self.rounding = str(self.dtype).removeprefix("torch.")
        self.filled = table.any(1)
        self.filled[2:] = True

    def residual(self, exact: Tensor) -> float:
        rows = len(exact)
        return float((exact - self.table[:rows])[self.filled[:rows]].abs().max())

    def tolerance(self, start: int, top_frequency: float = 1.0) -> float:
        return float(tolerance(self.dtype, (len(self.table) + abs(start) + 3) * top_frequency))

    def sinusoid(self) -> Identity:
        """The first candidate that fits, or else the nearest."""
        nearest: list[tuple[float, str, Sinusoidal]] = []
        for name, waves in self.candidates():
            residual = self.residual(waves.table(min(len(self.table), _HEAD), dtype=torch.float64))
            nearest.append((residual, name, waves))
            if residual <= self.tolerance(waves.start):
                residual = self.residual(waves.table(len(self.table), dtype=torch.float64))
            if residual <= self.tolerance(waves.start):
                return Identity(name, residual, self.rounding, name, waves.base, waves.start)
        near = [entry for entry in nearest if entry[0] < NEAR] or nearest[:1]
        least = min(residual for residual, _, _ in near)
        name, waves = next(
            entry[1:] for entry in near if entry[0] <= 1.5 * least + 1e-3
        )  # of near equals, the likeliest
        residual = self.residual(waves.table(len(self.table), dtype=torch.float64))
        return Identity("learned", residual, self.rounding, name, waves.base, waves.start)

    def candidates(self) -> Iterator[tuple[str, Sinusoidal]]:
        """The likeliest first, since some conventions agree at even widths."""
        names = [name for name in Sinusoidal.PRESETS if name != "whisper" or (self.filled.all() and self.dim % 2 == 0)]
        usual = {name: Sinusoidal.preset(name, self.dim, start=0) for name in names}
        yield from usual.items()
        yield "fairseq", Sinusoidal.preset("fairseq", self.dim)
        fitted = {name: self.fitted_base(waves) for name, waves in usual.items()}
        bases = [(name, 10000.0) for name in names]
        for digits in (1, 3, 5, 12):  # freq_shift=1 equals freq_shift=0 with another base, so the rounder base decides
            bases += [(name, float(f"{base:.{digits}g}")) for name, base in fitted.items() if 1 < base < 1e12]
        for name, base in dict.fromkeys(bases):
            start = self.fitted_start(Sinusoidal.preset(name, self.dim, base=base))
            yield name, Sinusoidal.preset(name, self.dim, base=base, start=start)

    def points(self, waves: Sinusoidal, rows: slice) -> Tensor:
        """Each whole pair of these rows as a point on the unit circle."""
        pairs, whole = len(waves.frequencies()), self.dim // 2
        values = self.table[rows]
        if waves.layout == "interleaved":
            return torch.complex(values[:, 1::2], values[:, : 2 * whole : 2])
        first, second = values[:, :whole], values[:, pairs : pairs + whole]
        return torch.complex(second, first) if waves.layout == "sin_cos" else torch.complex(first, second)

    def fitted_base(self, waves: Sinusoidal) -> float:
        """The base that gives the middle pair of channels the speed at which it turns in the table."""
        middle = self.dim // 4
        points = self.points(waves, slice(2, 1024))[:, middle]
        speed = (points[1:] * points[:-1].conj()).angle().mean()
        return float(waves.base ** (speed.log() / waves.frequencies()[middle].log()))

    def fitted_start(self, waves: Sinusoidal) -> int:
        """Read one row like a clock: the slowest pair gives its position roughly, and each faster one refines it."""
        angles = self.points(waves, slice(2, 3))[0].angle().tolist()
        position = 0.0
        for angle, frequency in reversed(list(zip(angles, waves.frequencies().tolist(), strict=False))):
            position += math.remainder(angle - position * frequency, math.tau) / frequency
        return round(position) - 2 if abs(position) <= _FURTHEST_START else 0

    def bug(self) -> Identity | None:
        channels, half = torch.arange(self.dim), (self.dim + 1) // 2
        layouts = [  # the preset that was meant, each channel's pair, and whether it is a cosine
            ("paper", channels // 2, channels % 2 == 1),
            ("paper", channels // 2, channels % 2 == 0),
            ("marian", channels % half, channels >= half),
            ("diffusers_unet", channels % half, channels < half),
        ]
        # A bug with its exponents doubled equals itself with another base, so the usual base is tried first.
        for fit_base, bug, layout, start in itertools.product((False, True), _EXPONENT_BUGS, layouts, (0, 1)):
            if fit_base and not bug.extra:  # with a free base, these are no mistakes that a table could show
                continue
            preset, pairs, is_cosine = layout
            exponents = bug.exponents(pairs, is_cosine != is_cosine[0], self.dim)
            base = self.base_under(exponents, is_cosine, start) if fit_base else 10000.0
            frequencies = base**-exponents
            for rows in (min(len(self.table), _HEAD), len(self.table)):
                angles = torch.arange(start, start + rows)[:, None] * frequencies
                residual = self.residual(torch.where(is_cosine, angles.cos(), angles.sin()))
                if not residual <= min(NEAR, self.tolerance(start, float(frequencies.max()))):
                    break
            else:
                return Identity(
                    "wrong_frequencies",
                    residual,
                    self.rounding,
                    preset,
                    base,
                    start,
                    bug.formula(base, bool(is_cosine[0])),
                )
        return None

    def base_under(self, exponents: Tensor, is_cosine: Tensor, start: int) -> float:
        """The base, to two digits, that gives the middle sine its value at position 3. NaN if none does."""
        sines = (~is_cosine).nonzero()[:, 0]
        channel = sines[len(sines) // 2]
        frequency = self.table[3 - start, channel].asin() / 3
        base = float(f"{frequency ** (-1 / exponents[channel]):.2g}")
        return base if 1 < base < 1e12 else math.nan


class FrequencyFit(NamedTuple):
    """A base and a rule. `digits` is how many their numbers needed: of two that fit, the rounder was meant."""

    digits: int
    base: float
    rule: scaling.Scaling | None


def identify_frequencies(frequencies: Tensor, errors: Tensor, attention_factor: float = 1.0) -> FrequencyFit | None:
    """The roundest formula that gives the frequency of each pair to within its error, if any does."""
    dim, turning = 2 * len(frequencies), int((frequencies > errors).sum())
    if turning == 0:
        return None
    spans = [(0, turning - 1), (0, turning // 4), (0, 1), (turning - 2, turning - 1)]
    ratios = [(frequencies[a] / frequencies[b]) ** (dim / 2 / (b - a)) for a, b in spans if 0 <= a < b < turning]
    for digits in (1, 2, 3, 5, 7):
        bases = [10000.0] * (digits == 1) + [_rounded(float(ratio), digits) for ratio in ratios]
        exponents = -2 * torch.arange(dim // 2, dtype=torch.float64, device="cpu") / dim
        plain = {base: base**exponents for base in bases if 1 < base < 1e15}
        for base, exact in plain.items():
            if ((exact - frequencies).abs() <= errors).all():
                return FrequencyFit(digits, base, None)
        for base, exact in plain.items():
            for rule in _rules(exact / frequencies, turning, attention_factor, digits):
                scaled = exact.new_tensor([float(f) for f in rule.frequencies(dim, base)])
                if ((scaled - frequencies).abs() <= errors).all():
                    return FrequencyFit(digits, base, rule)
    return None


def _rules(slowing: Tensor, turning: int, gain: float, digits: int) -> Iterator[scaling.Scaling]:
    """The rules that might have divided the plain frequencies by `slowing`."""
    first, last = (_rounded(float(slowing[k]), max(digits, 2)) for k in (0, turning - 1))
    if not (0 < first < math.inf and 0 < last < math.inf):
        return
    yield scaling.Linear(first)
    if turning < len(slowing):
        yield scaling.Proportional(math.ceil(turning / len(slowing) * 1e4) / 1e4, first)
    if first != 1 or last <= 1 or not (slowing.diff() > -0.02 * slowing[1:]).all():
        return
    for factor in dict.fromkeys((last, _rounded(math.exp(10 * min(max(gain - 1, 0), 2)), 2))):
        for length in (2**power for power in range(4, 20)):
            yield scaling.YaRN(factor, length)
            yield scaling.YaRN(factor, length, truncate=False)
            yield scaling.Llama3(factor, length)
            yield scaling.Llama3(factor, length, high_freq_factor=1)


def _rounded(number: float, digits: int) -> float:
    return float(f"{number:.{digits}g}")

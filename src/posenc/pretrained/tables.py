"""What the numbers in a stored table say about where it came from."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from posenc import Sinusoidal, checks

_ROUNDINGS = ("bfloat16", "float16", "float32", "float64")
_NEAR = 0.25  # a trained table this close to a sinusoid began as one
_FEWEST_UNTRAINED = 8
_ALIKE = 0.15  # between the cosine similarity of random rows, 0, and that of trained neighbours, 0.5 and more


@dataclass(frozen=True)
class Identity:
    """What `identify` found.

    Attributes:
        convention: the name of a `Sinusoidal.preset`, or `"learned"`.
        residual: the largest difference from the nearest sinusoid.
        rounding: the narrowest dtype that holds every value exactly.
        nearest: the name of that sinusoid's preset.
        base: its base.
        start: the position that the first row holds.
    """

    convention: str
    residual: float
    rounding: str
    nearest: str
    base: float
    start: int

    def __str__(self) -> str:
        name = self.nearest + (f" with base {self.base:g}" if self.base != 10000 else "")
        name += f" from position {self.start}" if self.start else ""
        if self.convention != "learned":
            return f"{name}, rounded to {self.rounding} (residual {self.residual:.1e})"
        return f"learned, within {self.residual:.2g} of {name}" if self.residual < _NEAR else "learned"


def identify(table: Tensor) -> Identity:
    """Name the sinusoid that a `(positions, dim)` table holds, or say that it is learned.

    A table matches if it differs from the formula by no more than its rounding and float32 angles explain. A row of
    zeros for padding is passed over.

    Examples:
        >>> found = identify(Sinusoidal.preset("whisper", 64).table(100).half().float())
        >>> found.convention, found.rounding
        ('whisper', 'float16')
        >>> identify(torch.randn(100, 64)).convention
        'learned'
    """
    table = checks.floats("table", table).detach().cpu().double()
    table = table.squeeze(0) if table.ndim == 3 else table
    if table.ndim != 2 or min(table.shape) < 4:
        raise ValueError(f"table must be (positions, dim), both at least 4, but has shape {tuple(table.shape)}")
    if not table.isfinite().all():
        raise ValueError("table holds NaN or infinity, so the checkpoint is damaged or its training diverged")
    rounding = next(name for name in _ROUNDINGS if torch.equal(table.to(getattr(torch, name)).double(), table))
    filled = table.any(1)
    filled[2:] = True

    def residual(candidate: tuple[str, float, int], rows: int) -> float:
        name, base, start = candidate
        waves = Sinusoidal.preset(name, table.shape[1], base=base, start=start)
        return float((waves.table(rows, dtype=torch.float64, device="cpu") - table[:rows])[filled[:rows]].abs().max())

    tolerance = torch.finfo(getattr(torch, rounding)).eps / 2 + (len(table) + 4) * 2.0**-22
    candidates = list(_candidates(table, padded=not filled.all()))
    # The first rows rule out most, which spares building each in full.
    plausible = [c for c in candidates if residual(c, 4) < _NEAR] or candidates[:1]
    residuals = {candidate: residual(candidate, len(table)) for candidate in plausible}
    for candidate, distance in residuals.items():
        if distance <= tolerance:
            return Identity(candidate[0], distance, rounding, *candidate)
    nearest = min(plausible, key=lambda candidate: round(residuals[candidate], 3))  # of near equals, the likeliest
    return Identity("learned", residuals[nearest], rounding, *nearest)


def first_untrained(rows: Tensor) -> int | None:
    """Where a table ends in rows that are no more like their neighbours than random ones are, if it does."""
    rows = rows.detach().float()
    if len(rows) <= _FEWEST_UNTRAINED:
        return None
    alike = torch.cosine_similarity(rows[1:], rows[:-1])
    count = int((_ALIKE - alike).flip(0).cumsum(0).argmax()) + 1
    if count < _FEWEST_UNTRAINED or alike[-count:].mean().abs() > 4 / math.sqrt(count * rows.shape[1]):
        return None
    return 0 if len(rows) - count < _FEWEST_UNTRAINED else len(rows) - count


def _candidates(table: Tensor, padded: bool) -> Iterator[tuple[str, float, int]]:
    """The likeliest first, since some conventions agree at even widths."""
    names = [name for name in Sinusoidal.PRESETS if name != "whisper" or not (padded or table.shape[1] % 2)]
    for name in names:
        yield name, 10000.0, 0
    yield "fairseq", 10000.0, 2
    fitted = {name: _fitted_base(table[2:], Sinusoidal.preset(name, table.shape[1])) for name in names}
    for digits in (1, 3, 12):  # freq_shift=1 equals freq_shift=0 with another base, so the rounder base decides
        yield from ((name, float(f"{base:.{digits}g}"), 0) for name, base in fitted.items() if 1 < base < 1e12)


def _fitted_base(rows: Tensor, waves: Sinusoidal) -> float:
    """The base that gives the middle pair of channels the speed at which it turns in these rows."""
    usual = waves.frequencies()
    pairs, middle = len(usual), rows.shape[1] // 4
    sine, cosine = {
        "interleaved": (2 * middle, 2 * middle + 1),
        "sin_cos": (middle, pairs + middle),
        "cos_sin": (pairs + middle, middle),
    }[waves.layout]
    points = torch.complex(rows[:, cosine], rows[:, sine])
    speed = (points[1:] * points[:-1].conj()).angle().mean()
    return float(waves.base ** (speed.log() / usual[middle].log()))

"""From one vector at each position to the rotation that moved it."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor, nn

from posenc import Rotary, RotaryBase, scaling
from posenc.functional import PairLayout
from posenc.identify import FrequencyFit, identify_frequencies, tolerance

FIRST_MERGE = 256  # bfloat16 holds every integer up to here, so equal rows before it are meant
_MOST_GROUPS = 8
_SAME_DIRECTION = 0.9999  # a cosine


@dataclass(frozen=True)
class Pairs:
    """Which of a head's channels turn together."""

    layout: PairLayout
    first: int
    width: int

    def points(self, x: Tensor) -> Tensor:
        """Each pair as a complex number."""
        x = x[..., self.first : self.first + self.width].double()
        return torch.complex(*x.chunk(2, -1)) if self.layout == "half" else torch.complex(x[..., ::2], x[..., 1::2])

    def rest(self, x: Tensor) -> Tensor:
        return torch.cat((x[..., : self.first], x[..., self.first + self.width :]), -1)


@dataclass(frozen=True)
class Rotation:
    """`frequencies` are in radians per position, with the sign of their direction, and right to within `errors`."""

    pairs: Pairs
    frequencies: Tensor
    errors: Tensor

    @property
    def direction(self) -> int:
        """That of the slower pairs, since a frequency above π looks like one of the other sign."""
        turning = self.frequencies[self.frequencies.abs() > self.errors]
        return -1 if turning[len(turning) // 2 :].sign().sum() < 0 else 1

    def trimmed(self) -> "Rotation":
        """Without the neighbouring pairs at either end that stand still."""
        turning = (self.frequencies.abs() > self.errors).nonzero()[:, 0]
        if self.pairs.layout == "half" or not len(turning):
            return self
        kept = slice(int(turning[0]), len(self.frequencies) if turning[0] else int(turning[-1]) + 1)
        pairs = replace(self.pairs, first=self.pairs.first + 2 * kept.start, width=2 * (kept.stop - kept.start))
        return Rotation(pairs, self.frequencies[kept], self.errors[kept])


def distance_error(q: Tensor, k: Tensor) -> Tensor:
    """How much each score differs from that of the same two vectors one position earlier, as a share of their sizes."""
    scores = q.double() @ k.double().mT
    sizes: Tensor = q.norm(dim=-1).amax(1) * k.norm(dim=-1).amax(1)
    error = torch.zeros_like(scores)
    for shift in (1, q.shape[1] // 2):
        change = (scores[:, shift:, shift:] - scores[:, :-shift, :-shift]).abs()
        error[:, shift:, shift:] = torch.maximum(error[:, shift:, shift:], change)
    return error / sizes.clamp(min=1e-30)[:, None, None]


def find_pairs(x: Tensor, dtype: torch.dtype) -> Pairs | None:
    """The widest pairing in which each pair keeps its length along `(groups, tokens, channels)`, and the rest stay."""
    x = x[:: max(len(x) // _MOST_GROUPS, 1), :32]
    allowed = 8 * tolerance(dtype) * x.abs().amax((1, 2), keepdim=True)
    for pairs in _pairings(x.shape[-1]):
        kept = torch.cat((pairs.points(x).abs(), pairs.rest(x)), -1)
        if ((kept - kept[:, :1]).abs() <= allowed).all():
            return pairs
    return None


def measure(x: Tensor, pairs: Pairs, dtype: torch.dtype) -> Rotation | None:
    """None unless each pair turns steadily, and alike in all groups."""
    points, steps = pairs.points(x), x.shape[1] - 1
    speeds = (points[:, 1:] * points[:, :-1].conj()).angle().mean(1)
    ends = points[:, [0, -1]]
    # Rounding is relative to each channel, so an angle near an axis is known far better than one between them.
    blur = ((ends.real * ends.imag).abs() / ends.abs().square()).sum(1).nan_to_num(torch.inf)
    least, group = blur.min(0)
    frequencies = speeds.gather(0, group[None])[0]
    errors = (4 * tolerance(dtype) * least + 1e-12) / steps + 2 * tolerance(dtype, 16) * frequencies.abs()
    positions = torch.arange(steps + 1, device="cpu")[:, None]
    expected = points[:, :1] * torch.polar(torch.ones_like(frequencies), positions * frequencies)
    allowed = (16 * tolerance(dtype) + positions * errors) * x.abs().amax((1, 2), keepdim=True) * 2
    return Rotation(pairs, frequencies, errors) if ((points - expected).abs() <= allowed).all() else None


def first_merge(x: Tensor) -> int | None:
    """The first position that is turned as the next is, while later ones move on."""
    repeats = (x[:, 1:] == x[:, :-1]).all(2).all(0)
    first = int(repeats.nonzero()[0]) if repeats.any() else 0
    return first if first >= FIRST_MERGE - 2 and not repeats[first:].all() else None


def slip(rotation: Rotation) -> str:
    """What is wrong with frequencies that no one would choose; empty if nothing is."""
    speeds, errors = rotation.trimmed().frequencies.abs(), rotation.trimmed().errors
    is_one = (speeds - 1).abs() <= errors
    if len(speeds) > 2 and is_one[1] and not is_one[0]:
        return "the second pair has the frequency 1 that the first should have, as when the exponent starts at -1"
    if len(speeds) > 1 and ((speeds - speeds[0]).abs() <= errors).all():
        return (
            f"every pair has the frequency {speeds[0]:.3g}, as after integer division or with one angle for each token"
        )
    if (speeds > 1 + errors).any():
        return f"a pair turns by {speeds.max():.3g} radians a position or more, and the fastest should turn by 1"
    return ""


def as_rotary(rotation: Rotation, head_dim: int, layout: PairLayout, gain: float) -> tuple[Rotation, Rotary, bool]:
    """The pairs that belong to the rotation, the scheme that equals it, and whether that has a formula."""
    fits = [
        (each, identify_frequencies(each.frequencies * each.direction, each.errors, gain))
        for each in {id(each): each for each in (rotation.trimmed(), rotation)}.values()
    ]
    rotation, formula = min(fits, key=lambda fit: fit[1].digits if fit[1] else 99)
    options: dict[str, Any] = {"layout": layout, "direction": rotation.direction, "rotary_dim": rotation.pairs.width}
    options |= {"channels": "last"} if rotation.pairs.first else {}
    return rotation, Rotary(head_dim, **options, **_frequency_options(rotation, formula, gain)), formula is not None


def fits(rotation: Rotation, rotary: RotaryBase, length: int = 0) -> bool:
    """Whether it has the scheme's frequencies."""
    exact = rotary.frequencies(length).cpu().double()
    speeds = rotation.frequencies * rotation.direction
    return exact.shape == speeds.shape and bool(((speeds - exact).abs() <= rotation.errors).all())


class Source(NamedTuple):
    """How a vector was made from a projection: by pairs in this layout, turned to this position, and scaled."""

    layout: PairLayout
    position: int
    scale: float


def source_of(first: Tensor, rotation: Rotation, projections: Iterable[Tensor]) -> Source | None:
    """That of the first token. Some code takes pairs in one layout and returns them in the other."""
    rotation = rotation.trimmed()
    points, width = rotation.pairs.points(first), rotation.pairs.width
    runs = [x.double().cpu().unfold(0, width, 1) for x in projections if len(x) >= width > 2]
    if not runs:
        return None
    windows = torch.cat(runs)
    centred = nn.functional.normalize(windows - windows.mean(1, keepdim=True))  # as a layer norm may have done
    best: tuple[float, Source | None] = _SAME_DIRECTION, None
    for position, layout in itertools.product((0, 1, -1, 2), get_args(PairLayout)):
        back = torch.view_as_real(points * torch.polar(torch.ones_like(points.real), -position * rotation.frequencies))
        x = (back.T if layout == "half" else back).flatten()
        likeness, index = (centred @ nn.functional.normalize(x - x.mean(), dim=0)).max(0)
        if likeness > best[0]:
            best = float(likeness), Source(layout, position, float(x.norm() / windows[index].norm()))
    return best[1]


def _pairings(head_dim: int) -> Iterator[Pairs]:
    for width in range(head_dim - head_dim % 2, 0, -2):
        for first in dict.fromkeys((0, head_dim - width)):
            yield from (Pairs("half", first, width), Pairs("interleaved", first, width))


def _frequency_options(rotation: Rotation, formula: FrequencyFit | None, gain: float) -> dict[str, Any]:
    rule = formula.rule if formula else None
    is_usual = abs(gain / (rule or scaling.Scaling()).gain - 1) <= float(
        (rotation.errors[0] / rotation.frequencies[0]).abs()
    )
    options: dict[str, Any] = {} if is_usual else {"attention_factor": float(f"{gain:.6g}")}
    if formula:
        return options | {"base": formula.base, "scaling": rule}
    speeds = torch.where(rotation.frequencies.abs() > rotation.errors, rotation.frequencies * rotation.direction, 0)
    return options | {"frequencies": [float(f"{speed:.7g}") for speed in speeds]}

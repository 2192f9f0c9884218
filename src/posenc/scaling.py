"""Rules that change rotary frequencies so that a model reaches past its trained length.

Below, `r` is the rotated width and `θ_k = base^(−2k/r)` is the frequency of pair `k`. Each rule is a frozen value, and
gives the frequencies of the transformers rule of the same name.
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from decimal import Decimal
from typing import NoReturn

from posenc import checks
from posenc._precise import TAU, inverse_frequencies, precisely

__all__ = ["NTK", "DynamicNTK", "Linear", "Llama3", "LongRoPE", "Proportional", "Scaling", "YaRN"]


class _UnusableLength:
    """Can be passed on, and nothing else. Arithmetic and ordering already fail on a plain object."""

    def __eq__(self, *other: object) -> NoReturn:
        raise TypeError("the length was read")

    __bool__ = __eq__


class Scaling:
    """The base of all rules. Alone, it changes nothing. A subclass overrides `frequencies`, `gain` or both."""

    #: Whether `frequencies` reads `length`. `reads_length` also notices a rule that does so without saying.
    depends_on_length = False

    @property
    def gain(self) -> float:
        """The attention factor in force, which multiplies the rotated channels of both queries and keys."""
        return 1.0

    def frequencies(self, dim: int, base: float, length: int = 0) -> list[Decimal]:
        """Radians per position for each of `dim / 2` pairs, in a sequence of `length` tokens."""
        with precisely():
            return self._rescale(inverse_frequencies(dim // 2, base, dim / 2), Decimal(base), length)

    def reads_length(self, dim: int, base: float) -> bool:
        """Whether the frequencies must be worked out again for each length."""
        if self.depends_on_length or type(self).__module__ == __name__:
            return self.depends_on_length
        try:
            return list(self.frequencies(dim, base, _UnusableLength())) != list(self.frequencies(dim, base, 2**31))  # type: ignore[arg-type]
        except Exception:  # any other fault is raised again by the next call, which has a real length
            return True

    def _rescale(self, theta: list[Decimal], base: Decimal, length: int) -> list[Decimal]:
        return theta

    def _check_numbers(self, *names: str, optional: bool = False, **bounds: float) -> None:
        for name in names:
            if not (optional and getattr(self, name) is None):
                vars(self)[name] = checks.number(name, getattr(self, name), **bounds)

    def _check_length(self, name: str, least: int = 1) -> None:
        vars(self)[name] = checks.integer(name, getattr(self, name), least)


@dataclass(frozen=True)
class Linear(Scaling):
    """Position interpolation (Chen et al., 2023): every frequency is divided by `factor`.

    Examples:
        >>> [round(float(f), 6) for f in Linear(4).frequencies(4, 10000)]
        [0.25, 0.0025]
    """

    factor: float

    def __post_init__(self) -> None:
        self._check_numbers("factor", above=0)

    def _rescale(self, theta: list[Decimal], base: Decimal, length: int) -> list[Decimal]:
        return [f / Decimal(self.factor) for f in theta]


@dataclass(frozen=True)
class NTK(Scaling):
    """The base becomes `base · factor^(r/(r−2))`: the fastest pair is unchanged, the slowest is divided by `factor`.

    Examples:
        >>> [round(float(f), 6) for f in NTK(4).frequencies(4, 10000)]
        [1.0, 0.0025]
    """

    factor: float

    def __post_init__(self) -> None:
        self._check_numbers("factor", above=0)

    def _rescale(self, theta: list[Decimal], base: Decimal, length: int) -> list[Decimal]:
        return _stretch_base(theta, Decimal(self.factor))


@dataclass(frozen=True)
class DynamicNTK(Scaling):
    """`NTK` by `factor · length / original_length − factor + 1`, once a sequence is longer than `original_length`.

    Examples:
        >>> [round(float(f), 6) for f in DynamicNTK(1, 64).frequencies(4, 10000, length=128)]
        [1.0, 0.005]
    """

    factor: float
    original_length: int
    depends_on_length = True

    def __post_init__(self) -> None:
        self._check_numbers("factor", least=1)
        self._check_length("original_length")

    def stretch(self, length: int) -> Decimal:
        """The factor of `NTK` at this length."""
        return 1 + Decimal(self.factor) * max(length - self.original_length, 0) / self.original_length

    def _rescale(self, theta: list[Decimal], base: Decimal, length: int) -> list[Decimal]:
        return _stretch_base(theta, self.stretch(length))


@dataclass(frozen=True)
class YaRN(Scaling):
    """Peng et al. (2023): fast pairs are kept, slow pairs are divided by `factor`, and those between are blended.

    Args:
        beta_fast: a pair that turns more often than this over `original_length` is kept.
        beta_slow: a pair that turns less often than this is divided.
        truncate: round the ends of the blend outwards to whole pairs.
        attention_factor: by default `m(1)`, where `m(μ) = 1 + 0.1 · μ · ln(factor)`.
        mscale: with `mscale_all_dim`, makes the default `m(mscale) / m(mscale_all_dim)`. Give both or neither.
        mscale_all_dim: DeepSeek's models also multiply the softmax scale by `m(mscale_all_dim)²`, which is no part of
            the rotation: pass it to `attend` in `scale`.

    Examples:
        >>> round(YaRN(16, 4096).gain, 6), YaRN(16, 4096, mscale=1, mscale_all_dim=1).gain
        (1.277259, 1.0)
    """

    factor: float
    original_length: int
    _: KW_ONLY
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    def __post_init__(self) -> None:
        self._check_numbers("factor", "beta_fast", "beta_slow", above=0)
        self._check_numbers("attention_factor", "mscale", "mscale_all_dim", optional=True, above=0)
        self._check_length("original_length")
        checks.flag("truncate", self.truncate)
        if self.beta_fast < self.beta_slow:
            raise ValueError(f"beta_fast={self.beta_fast} must be at least beta_slow={self.beta_slow}")
        if (self.mscale is None) != (self.mscale_all_dim is None):
            raise ValueError(
                f"mscale={self.mscale} and mscale_all_dim={self.mscale_all_dim} only act together; give both or neither"
            )

    @property
    def gain(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        slope = 0.1 * math.log(max(self.factor, 1))
        return (1 + slope * (self.mscale or 1)) / (1 + slope * (self.mscale_all_dim or 0))

    def _rescale(self, theta: list[Decimal], base: Decimal, length: int) -> list[Decimal]:
        if base <= 1:
            raise ValueError(f"YaRN needs a base above 1, but got {base}")
        low, high = (
            len(theta) * (self.original_length / (TAU * Decimal(turns))).ln() / base.ln()
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = Decimal(math.floor(low)), Decimal(math.ceil(high))
        # The upper limit counts channels, not pairs. Checkpoints were trained with it so.
        low, high = max(low, Decimal(0)), min(high, Decimal(2 * len(theta) - 1))
        span = (high - low) or Decimal("0.001")
        return [_blend(f, self.factor, (k - low) / span) for k, f in enumerate(theta)]


@dataclass(frozen=True)
class Llama3(Scaling):
    """Llama 3.1's rule, which blends by how many turns a pair makes over `original_length`.

    A pair with more than `high_freq_factor` turns is kept. One with fewer than `low_freq_factor` is divided by
    `factor`.

    Examples:
        >>> [round(float(f), 6) for f in Llama3(8, 64).frequencies(4, 10000)]
        [1.0, 0.00125]
    """

    factor: float
    original_length: int
    _: KW_ONLY
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    def __post_init__(self) -> None:
        self._check_numbers("factor", "low_freq_factor", "high_freq_factor", above=0)
        self._check_length("original_length")
        if self.high_freq_factor < self.low_freq_factor:
            raise ValueError(
                f"high_freq_factor={self.high_freq_factor} must be at least low_freq_factor={self.low_freq_factor}"
            )

    def _rescale(self, theta: list[Decimal], base: Decimal, length: int) -> list[Decimal]:
        low, high = Decimal(self.low_freq_factor), Decimal(self.high_freq_factor)
        # Equal bounds, as in Llama 4, make a step: the quotient is then infinite, and the blend clips it.
        return [_blend(f, self.factor, (high - self.original_length * f / TAU) / (high - low)) for f in theta]


@dataclass(frozen=True)
class LongRoPE(Scaling):
    """Ding et al. (2024), as in Phi-3: pair `k` is divided by `short_factor[k]`, or by `long_factor[k]` in a sequence
    longer than `original_length`.

    Args:
        factor: the extended length over `original_length`. It sets the attention factor, at every length, to
            `√(1 + ln(factor) / ln(original_length))`.
        attention_factor: that factor itself. One of the two is needed.

    Examples:
        >>> rule = LongRoPE([1, 1], [2, 4], 64, factor=4)
        >>> [round(float(f), 6) for f in rule.frequencies(4, 10000, length=65)]
        [0.5, 0.0025]
    """

    short_factor: Sequence[float]
    long_factor: Sequence[float]
    original_length: int
    _: KW_ONLY
    factor: float | None = None
    attention_factor: float | None = None
    depends_on_length = True

    def __post_init__(self) -> None:
        for name in ("short_factor", "long_factor"):
            values = checks.sequence(name, getattr(self, name))
            vars(self)[name] = tuple(checks.number(f"each {name}", value, above=0) for value in values)
        self._check_numbers("factor", "attention_factor", optional=True, above=0)
        self._check_length("original_length", least=2)
        if len(self.short_factor) != len(self.long_factor):
            raise ValueError(
                f"short_factor has {len(self.short_factor)} numbers and long_factor {len(self.long_factor)}; "
                "each needs one for every pair"
            )
        if self.factor is None and self.attention_factor is None:
            raise ValueError("LongRoPE needs factor (the extended length over original_length) or attention_factor")

    @property
    def gain(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        return math.sqrt(1 + math.log(max(self.factor or 1, 1)) / math.log(self.original_length))

    def _rescale(self, theta: list[Decimal], base: Decimal, length: int) -> list[Decimal]:
        factors = self.long_factor if length > self.original_length else self.short_factor
        if len(factors) != len(theta):
            raise ValueError(
                f"LongRoPE has {len(factors)} factors, but a rotated width of {2 * len(theta)} has {len(theta)} pairs"
            )
        return [f / Decimal(factor) for f, factor in zip(theta, factors, strict=True)]


@dataclass(frozen=True)
class Proportional(Scaling):
    """Gemma 4's rule: the fastest `fraction` of the pairs turn, divided by `factor`, and the rest stand still.

    Unlike with `rotary_dim`, the frequencies and the pairing remain those of the whole head.

    Examples:
        >>> [float(f) for f in Proportional(0.5).frequencies(4, 10000)]
        [1.0, 0.0]
    """

    fraction: float
    factor: float = 1.0

    def __post_init__(self) -> None:
        self._check_numbers("fraction", least=0)
        self._check_numbers("factor", above=0)
        if self.fraction > 1:
            raise ValueError(f"fraction is the share of pairs that turn, at most 1, but got {self.fraction}")

    def _rescale(self, theta: list[Decimal], base: Decimal, length: int) -> list[Decimal]:
        turning = int(self.fraction * len(theta))
        return [f / Decimal(self.factor) if k < turning else Decimal(0) for k, f in enumerate(theta)]


def _stretch_base(theta: list[Decimal], factor: Decimal) -> list[Decimal]:
    return [f * g for f, g in zip(theta, inverse_frequencies(len(theta), factor, max(len(theta) - 1, 1)), strict=True)]


def _blend(frequency: Decimal, factor: float, share: Decimal) -> Decimal:
    share = min(max(share, Decimal(0)), Decimal(1))
    return frequency * (1 - share + share / Decimal(factor))

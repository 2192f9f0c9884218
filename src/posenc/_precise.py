"""Frequencies to 50 digits. float64 is not enough: its last bit, times a position of 2^31, is an angle of 2e-7."""

from contextlib import AbstractContextManager
from decimal import Context, Decimal, localcontext
from itertools import accumulate, repeat
from operator import mul

TAU = Decimal("6.2831853071795864769252867665590057683943387987502")


def precisely() -> AbstractContextManager[Context]:
    """Decimal arithmetic that does not depend on the caller's settings."""
    return localcontext(Context(prec=50, traps=[]))


def inverse_frequencies(pairs: int, base: float | Decimal, steps: float) -> list[Decimal]:
    """`base ** (-k / steps)` for each pair `k`."""
    with precisely():
        ratio = (-Decimal(base).ln() / Decimal(steps)).exp()
        return list(accumulate(repeat(ratio, pairs), mul, initial=Decimal(1)))[:pairs]


def inverse_root(value: Decimal, degree: int) -> Decimal:
    """`value ** (-1 / degree)`, by two steps of Newton's method from float64. `ln` and `exp` take ten times as long."""
    root = Decimal(float(value) ** (-1 / degree))
    for _ in range(2):
        root += root * (1 - value * root**degree) / degree
    return root

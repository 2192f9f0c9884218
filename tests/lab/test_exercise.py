import math

import numpy as np
import pytest
import torch

from posenc.lab import check_sinusoid


def by_cell(value):
    return lambda length, dim: [[value(p, c, dim) for c in range(dim)] for p in range(length)]


def angle(p, c, dim, base=10000):
    return p / base ** (2 * (c // 2) / dim)


def wave(c, x):
    return math.cos(x) if c % 2 else math.sin(x)


right = by_cell(lambda p, c, dim: wave(c, angle(p, c, dim)))


def halves(length, dim):
    table = torch.tensor(right(length, dim))
    return torch.cat((table[:, ::2], table[:, 1::2]), 1)


MISTAKES = [
    ("nothing", lambda length, dim: None),
    ("nothing", lambda length, dim: ...),
    ("shape", lambda length, dim: right(length, dim // 2)),
    ("shape", lambda length, dim: right(length, 16)),
    ("not_a_table", lambda length, dim: [[0.0] * (1 + p) for p in range(length)]),
    ("transposed", lambda length, dim: np.array(right(length, dim)).T),
    ("integers", lambda length, dim: torch.tensor(right(length, dim)).long()),
    ("not_finite", lambda length, dim: torch.zeros(length, dim) / 0),
    ("zeros", lambda length, dim: np.zeros((length, dim))),
    ("one_row", by_cell(lambda p, c, dim: 0.0 if p else wave(c, 0))),
    ("brackets", by_cell(lambda p, c, dim: wave(c, p / 10000**2 * (c // 2) / dim))),
    ("fixed_width", by_cell(lambda p, c, dim: wave(c, angle(p, c, 512)))),
    ("constant", by_cell(lambda p, c, dim: wave(c, angle(1, c, dim)))),
    ("half_filled", by_cell(lambda p, c, dim: 0.0 if c % 2 else wave(c, angle(p, c, dim)))),
    ("one_wave", by_cell(lambda p, c, dim: math.sin(angle(p, c, dim)))),
    ("no_waves", by_cell(angle)),
    ("swapped", by_cell(lambda p, c, dim: wave(c + 1, angle(p, c, dim)))),
    ("by_position", by_cell(lambda p, c, dim: wave(p, angle(p, c, dim)))),
    ("degrees", by_cell(lambda p, c, dim: wave(c, math.radians(angle(p, c, dim))))),
    ("halves", halves),
    ("start", by_cell(lambda p, c, dim: wave(c, angle(p + 1, c, dim)))),
    ("exponent", by_cell(lambda p, c, dim: wave(c, p / 10000 ** (c // 2 / dim)))),
    ("frequencies", by_cell(lambda p, c, dim: wave(c, p / 10000 ** (2 * (c - c % 2) / dim)))),
    ("base", by_cell(lambda p, c, dim: wave(c, angle(p, c, dim, 1000)))),
    ("frequencies", by_cell(lambda p, c, dim: wave(c, p / 10000 ** (2 * c / dim)))),
    ("frequencies", by_cell(lambda p, c, dim: wave(c, p / 10000 ** (c / dim)))),
    ("frequencies", by_cell(lambda p, c, dim: wave(c, p * 10000 ** (2 * (c // 2) / dim)))),
    ("unknown", by_cell(lambda p, c, dim: wave(c, angle(p, c, dim)) + ((p, c) == (7, 3)))),
]


@pytest.mark.parametrize(
    "convert", [list, np.array, torch.tensor, lambda rows: torch.tensor([rows]), lambda rows: list(torch.tensor(rows))]
)
def test_a_right_attempt_in_any_container(convert):
    assert check_sinusoid(lambda length, dim: convert(right(length, dim)))


@pytest.mark.parametrize(("mistake", "attempt"), MISTAKES, ids=[mistake for mistake, _ in MISTAKES])
def test_a_usual_mistake_is_named(mistake, attempt):
    verdict = check_sinusoid(attempt)
    assert not verdict
    assert verdict.mistake == mistake, verdict


def test_another_mistake_is_located():
    assert "position 7, channel 3" in check_sinusoid(MISTAKES[-1][1]).message


def test_a_table_in_place_of_a_function():
    with pytest.raises(TypeError, match="a function of"):
        check_sinusoid(torch.zeros(4, 4))

"""A rotation by row and column, for which the order of the tokens on the grid must be found too."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from posenc import MultiAxisRotary
from posenc.identify import tolerance
from posenc.migrate.fit.rotation import Pairs

MOST_PREFIX_TOKENS = 5  # a class token and its registers
_WIDEST = 128


class Grid(NamedTuple):
    """`order` says in words where each token stands."""

    rotary: MultiAxisRotary
    order: str


def fit_grid(x: Tensor, pairs: Pairs, dtype: torch.dtype) -> Grid | None:
    """From one vector at each token, `(groups, tokens, channels)`. None unless each pair turns steadily on a grid."""
    points = pairs.points(x)[:, :-1]  # a class token may come last
    allowed = 32 * tolerance(dtype, _WIDEST) * float(x.abs().max())
    for prefix, width, block in _orders(points.shape[1]):
        patches = points[:, prefix:]
        cells = _cells(patches.shape[1], width, block)
        below, beside = (
            int((cells == torch.tensor(step, device="cpu")).all(1).int().argmax()) for step in ((1, 0), (0, 1))
        )
        frequencies = (patches[:, [below, beside]] * patches[:, :1].conj()).sum(0).angle()
        turns = torch.polar(torch.ones(()).to(frequencies), cells.to(frequencies) @ frequencies)
        # The first group alone rules out most orders.
        if all((part[:, :1] * turns - part).abs().max() <= allowed for part in (patches[:1], patches)):
            frequencies = frequencies * (frequencies.abs() > 8 * tolerance(dtype))
            if not frequencies.any(1).all() or _is_one_axis(frequencies, width, dtype):
                return None
            channels = "last" if pairs.first else "first"
            rounded = [[float(f"{each:.6g}") for each in row] for row in frequencies]
            rotary = MultiAxisRotary(x.shape[-1], frequencies=rounded, layout=pairs.layout, channels=channels)  # type: ignore[arg-type]
            order = f"rows of {width}" + f" in blocks of {block} by {block}" * (block > 1)
            return Grid(rotary, order + f", after {prefix} other token{'s' * (prefix > 1)}" * bool(prefix))
    return None


def _orders(tokens: int) -> Iterator[tuple[int, int, int]]:
    """Tokens before the grid, its width, and the side of the blocks whose patches follow one another, as in Qwen-VL."""
    for prefix, block in itertools.product(range(MOST_PREFIX_TOKENS + 1), (1, 2)):
        widest = min((tokens - prefix) // (2 * block), _WIDEST)
        yield from ((prefix, width, block) for width in range(2 * block, widest + 1, block))


def _cells(tokens: int, width: int, block: int) -> Tensor:
    """The row and column of each token."""
    index = torch.arange(tokens, device="cpu")
    outer, inner, across = index // block**2, index % block**2, width // block
    return torch.stack((outer // across * block + inner // block, outer % across * block + inner % block), 1)


def _is_one_axis(frequencies: Tensor, width: int, dtype: torch.dtype) -> bool:
    """A rotation by the flat index fits a grid of any width."""
    rest = torch.polar(torch.ones_like(frequencies[0]), frequencies[0] - width * frequencies[1]).angle()
    return bool((rest.abs() <= 16 * width * tolerance(dtype)).all())

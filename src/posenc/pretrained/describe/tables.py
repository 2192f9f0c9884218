"""What the numbers in a stored table say about where it came from."""

import math

import torch
from torch import Tensor

from posenc.identify import Identity, identify

__all__ = ["Identity", "first_untrained", "identify"]

_FEWEST_UNTRAINED = 8
_ALIKE = 0.15  # between the cosine similarity of random rows, 0, and that of trained neighbours, 0.5 and more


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

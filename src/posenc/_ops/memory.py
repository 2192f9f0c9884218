"""Whether writing to tensors would write to some address twice."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor


def overlap(x: Tensor, other: Tensor | None = None) -> bool:
    """Slices of one fused projection do not overlap, although they interleave."""
    if _overlaps_itself(x) or (other is not None and _overlaps_itself(other)):
        return True
    return other is not None and bool(x.numel() and other.numel()) and np.shares_memory(_layout(x), _layout(other))


def _layout(x: Tensor) -> Any:
    """An array with the addresses of `x`. Nothing reads it, so they may be on any device."""
    strides = tuple(stride * x.itemsize for stride in x.stride())
    interface = {"data": (x.data_ptr(), True), "shape": tuple(x.shape), "strides": strides, "typestr": f"V{x.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _overlaps_itself(x: Tensor) -> bool:
    """False where each stride steps over all that the shorter ones reach, as for any slice or transpose."""
    reach = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < reach:
            return x.numel() > 0
        reach += stride * (size - 1)
    return False

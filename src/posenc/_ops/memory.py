"""Whether writing to tensors would write to some address twice."""

from torch import Tensor


def overlap(x: Tensor, other: Tensor | None = None) -> bool:
    """Slices of one fused projection do not overlap, although they interleave."""
    if other is None:
        return _overlaps_itself(x)
    if _overlaps_itself(x) or _overlaps_itself(other):
        return True
    if not x.numel() or not other.numel():
        return False
    # They share an element if steps forwards in x and backwards in the other can cover the gap between their starts.
    steps: dict[int, list[int]] = {}
    for side, tensor in enumerate((other, x)):
        for stride, size in zip(tensor.stride(), tensor.shape, strict=True):
            if size > 1:
                steps.setdefault(stride, [0, 0])[side] = size - 1
    return _covers(sorted(steps.items()), (other.data_ptr() - x.data_ptr()) // x.itemsize)


def _overlaps_itself(x: Tensor) -> bool:
    """False where each stride steps over all that the shorter ones reach, as for any slice or transpose."""
    reach = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < reach:
            return x.numel() > 0
        reach += stride * (size - 1)
    return False


def _covers(steps: list[tuple[int, list[int]]], gap: int) -> bool:
    if not steps:
        return gap == 0
    *shorter, (stride, (back, forth)) = steps
    behind, ahead = (sum(length * counts[side] for length, counts in shorter) for side in (0, 1))
    counts = range(max(-back, -((ahead - gap) // stride)), min(forth, (gap + behind) // stride) + 1)
    return any(_covers(shorter, gap - count * stride) for count in counts)

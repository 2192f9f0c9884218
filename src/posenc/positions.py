"""Position ids for padded, packed and gridded input."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.types import Device

from posenc import checks

__all__ = ["from_documents", "from_lengths", "from_mask", "grid", "multimodal", "normalized"]


def from_mask(mask: Tensor) -> Tensor:
    """Number the real tokens of each row from 0, whichever side the padding is on. Padding gets 0.

    Args:
        mask: `(..., seq)`, True or 1 on real tokens, as a tokenizer's `attention_mask`.

    Examples:
        >>> from_mask(torch.tensor([0, 0, 1, 1, 1]))
        tensor([0, 0, 0, 1, 2])
    """
    real = _real_tokens(mask)
    return (real.cumsum(-1) - 1) * real


def from_lengths(lengths: Sequence[int] | Tensor) -> Tensor:
    """Positions for documents of these lengths packed end to end.

    Examples:
        >>> from_lengths([3, 2])
        tensor([0, 1, 2, 0, 1])
    """
    if not isinstance(lengths, Tensor):
        counts = [checks.integer("each length", n, 0) for n in checks.sequence("lengths", lengths)]
        lengths = torch.tensor(counts, dtype=torch.int64)
    lengths = checks.integers("lengths", lengths)
    readable = not torch.compiler.is_compiling()  # in a graph, repeat_interleave refuses a negative count itself
    if lengths.ndim != 1 or (readable and bool((lengths < 0).any())):
        raise ValueError(f"lengths must be one row of counts, none negative, but got {lengths}")
    if readable:
        checks.elements("a sequence", int(lengths.sum()))
    starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
    return torch.arange(starts.shape[0], device=lengths.device) - starts


def from_documents(ids: Tensor, mask: Tensor | None = None) -> Tensor:
    """Positions that restart from 0 wherever the document id changes.

    Args:
        ids: `(..., seq)` integers, one for each token.
        mask: as in `from_mask`, where the rows are padded as well as packed.

    Examples:
        >>> from_documents(torch.tensor([7, 7, 7, 9, 9]))
        tensor([0, 1, 2, 0, 1])
    """
    ids = checks.integers("ids", ids)
    if ids.ndim == 0 or (mask is not None and checks.tensor("mask", mask).shape != ids.shape):
        other = "" if mask is None else f" and mask {tuple(mask.shape)}"
        raise ValueError(f"ids, and mask if given, must have one shape (..., seq), but got {tuple(ids.shape)}{other}")
    real = torch.ones_like(ids) if mask is None else _real_tokens(mask)
    before = real.cumsum(-1) - real
    before_document = (before * (ids != ids.roll(1, -1))).cummax(-1).values
    return (before - before_document) * real


def grid(*shape: int, device: Device = None) -> Tensor:
    """The coordinates of a grid's cells in row-major order, `(cells, axes)`.

    Examples:
        >>> grid(2, 3).tolist()
        [[0, 0], [0, 1], [0, 2], [1, 0], [1, 1], [1, 2]]
    """
    if not shape:
        raise ValueError("grid needs the size of each axis, as in grid(height, width)")
    sizes = [checks.integer("each size of a grid", n, 0) for n in shape]
    checks.elements("a grid", *sizes)
    axes = torch.meshgrid([torch.arange(n, device=device) for n in sizes], indexing="ij")
    return torch.stack(axes, -1).flatten(0, -2)


def normalized(mask: Tensor) -> Tensor:
    """DETR's coordinates for a padded map: they reach 2π at the last real cell of each axis. `(batch, cells, axes)`.

    Args:
        mask: `(batch, *grid)`, True or 1 on real cells.

    Examples:
        >>> normalized(torch.tensor([[True, True, False]])).flatten()
        tensor([3.1416, 6.2832, 6.2832])
    """
    real = _real_tokens(mask)
    if real.ndim < 2:
        raise ValueError(f"mask must have shape (batch, *grid), but got {tuple(mask.shape)}")
    shares = [real.cumsum(axis).float() / (real.sum(axis, keepdim=True).float() + 1e-6) for axis in range(1, real.ndim)]
    return torch.stack(shares, -1).flatten(1, -2) * math.tau


def multimodal(segments: Sequence[int | Sequence[int]], *, device: Device = None) -> Tensor:
    """The `(frame, row, column)` coordinates of a sequence that mixes text and images, as Qwen2-VL counts them.

    A text token has one number on all three axes. Each segment starts one past the highest coordinate before it.

    Args:
        segments: a count of text tokens, an image's `(height, width)` or a video's `(frames, height, width)`, measured
            in tokens after patch merging.

    Examples:
        >>> multimodal([1, (1, 2), 1]).tolist()
        [[0, 0, 0], [1, 1, 1], [1, 1, 2], [3, 3, 3]]
    """
    parts, start = [torch.empty(0, 3, dtype=torch.int64, device=device)], 0
    for segment in segments:
        if not isinstance(segment, Sequence):
            cells, extent = grid(segment, device=device).expand(-1, 3), segment
        elif len(segment) in (2, 3):
            cells, extent = grid(*(1, *segment)[-3:], device=device), max(segment) if all(segment) else 0
        else:
            raise ValueError(f"a segment is a token count, (height, width) or (frames, height, width), not {segment}")
        parts.append(cells + start)
        start += extent
    return torch.cat(parts)


def _real_tokens(mask: Tensor) -> Tensor:
    if checks.tensor("mask", mask).dtype != torch.bool and mask.dtype not in checks.INTEGERS:
        # An additive mask holds 0 on real tokens, so reading floats as flags would invert it.
        raise TypeError(f"mask must be boolean or integer, True or 1 on real tokens, but has dtype {mask.dtype}")
    if mask.ndim == 0:
        raise ValueError("mask must have shape (..., seq), but is a scalar")
    return (mask != 0).long()

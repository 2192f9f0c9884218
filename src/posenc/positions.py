"""Position ids for padded, packed and gridded input."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from posenc import checks

__all__ = [
    "cogvideox",
    "dinov3",
    "eva02",
    "from_documents",
    "from_lengths",
    "from_mask",
    "grid",
    "in_blocks",
    "llama4_vision",
    "multimodal",
    "normalized",
    "qwen_image",
    "sam",
]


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


def in_blocks(height: int, width: int, *, block: int = 2, device: Device = None) -> Tensor:
    """A grid's cells one square block after another, as Qwen-VL orders the patches that it will merge.

    Examples:
        >>> in_blocks(2, 4).tolist()
        [[0, 0], [0, 1], [1, 0], [1, 1], [0, 2], [0, 3], [1, 2], [1, 3]]
    """
    cells, block = grid(height, width, device=device), checks.integer("block", block, 1)
    if height % block or width % block:
        raise ValueError(f"a grid of {height} x {width} is no whole number of blocks of {block} x {block}")
    return cells.view(height // block, block, width // block, block, 2).transpose(1, 2).reshape(-1, 2)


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


def multimodal(
    segments: Sequence[int | Sequence[int]], *, time_step: float | Sequence[float] = 1, device: Device = None
) -> Tensor:
    """The `(frame, row, column)` coordinates of a sequence that mixes text and images, as Qwen2-VL counts them.

    A text token has one number on all three axes. Each segment starts one past the highest coordinate before it.

    Args:
        segments: a count of text tokens, an image's `(height, width)` or a video's `(frames, height, width)`, measured
            in tokens after patch merging.
        time_step: how far apart a video's frames are, for all videos or for each. Times are rounded down. In Qwen2.5-VL
            it is `tokens_per_second * second_per_grid_t`.

    Examples:
        >>> multimodal([1, (1, 2), 1]).tolist()
        [[0, 0, 0], [1, 1, 1], [1, 1, 2], [3, 3, 3]]
    """
    segments = list(segments)
    videos = sum(isinstance(segment, Sequence) and len(segment) == 3 for segment in segments)
    given: Any = time_step.tolist() if hasattr(time_step, "tolist") else time_step
    steps = list(given) if isinstance(given, Sequence) else [given] * videos
    if len(steps) != videos:
        raise ValueError(f"time_step has {len(steps)} numbers, but there are {videos} videos; give one, or one each")
    parts, start = [torch.empty(0, 3, dtype=torch.int64, device=device)], 0
    for segment in segments:
        if not isinstance(segment, Sequence):
            cells, extent = grid(segment, device=device).expand(-1, 3), segment
        elif len(segment) in (2, 3):
            cells, extent = grid(*(1, *segment)[-3:], device=device), max(segment) if all(segment) else 0
            step = checks.number("time_step", steps.pop(0), least=0) if len(segment) == 3 else 1
            if step != 1 and extent:
                times = (torch.arange(segment[0], dtype=torch.float32, device="cpu") * step).long()
                cells[:, 0] = times.to(cells.device)[cells[:, 0]]
                extent = max(int(times[-1]) + 1, *segment[1:])
        else:
            raise ValueError(f"a segment is a token count, (height, width) or (frames, height, width), not {segment}")
        parts.append(cells + start)
        start += extent
    return torch.cat(parts)


def dinov3(height: int, width: int, *, prefix_tokens: int = 5, device: Device = None) -> Tensor:
    """The centres of the patches, from −2π to 2π. The class token and registers come first, at 0: unrotated."""
    return _after_zeros((2 * _centres(height, width, device) - 1) * math.tau, prefix_tokens)


def eva02(height: int, width: int, *, trained: int = 16, prefix_tokens: int = 1, device: Device = None) -> Tensor:
    """Rows and columns, scaled to the side of the grid in pretraining. The class token comes first, at 0."""
    cells = grid(height, width, device=device).float() * checks.integer("trained", trained, 1)
    return _after_zeros(cells / cells.new_tensor([height, width]), prefix_tokens)


def llama4_vision(height: int, width: int, *, device: Device = None) -> Tensor:
    """Rows and columns counted from 1. The class token comes last, at 0.

    Examples:
        >>> llama4_vision(1, 2).tolist()
        [[1, 1], [1, 2], [0, 0]]
    """
    return torch.nn.functional.pad(grid(height, width, device=device) + 1, (0, 0, 0, 1))


def cogvideox(
    frames: int, height: int, width: int, *, crop: Sequence[Sequence[float]], device: Device = None
) -> Tensor:
    """CogVideoX 1.0's rows and columns, spread over `((top, left), (bottom, right))`. Version 1.5 takes `grid`."""
    cells = grid(frames, height, width, device=device).float()
    corners = torch.tensor(crop, dtype=torch.float32, device=device)
    if corners.shape != (2, 2):
        raise ValueError(f"crop must be ((top, left), (bottom, right)), but got {crop}")
    sizes = cells.new_tensor([height, width])
    first, last = corners[0], corners[1] * (sizes - 1) / sizes
    cells[:, 1:] = first + cells[:, 1:] * (last - first) / (sizes - 1).clamp(min=1)
    return cells


def qwen_image(images: Sequence[Sequence[int]], text_tokens: int = 0, *, device: Device = None) -> Tensor:
    """The text, and then each `(frames, height, width)`, centred on 0. Image `n` starts at frame `n`.

    Examples:
        >>> qwen_image([(1, 1, 2)], text_tokens=1).tolist()
        [[1, 1, 1], [0, -1, -1], [0, -1, 0]]
    """
    if not images or any(not isinstance(image, Sequence) or len(image) != 3 for image in images):
        raise ValueError(f"images must be a list of (frames, height, width), but got {images}")
    start = max(max(height, width) // 2 for _, height, width in images)
    parts = [grid(text_tokens, device=device).expand(-1, 3) + start]
    for index, (frames, height, width) in enumerate(images):
        cells = grid(frames, height, width, device=device)
        parts.append(cells + cells.new_tensor([index, -math.ceil(height / 2), -math.ceil(width / 2)]))
    return torch.cat(parts)


def sam(height: int, width: int, *, device: Device = None) -> Tensor:
    """The centres of the cells, from 0 to 1, for SAM's `FourierFeatures`. Like its points they are `(x, y)`.

    Examples:
        >>> sam(1, 2).tolist()
        [[0.25, 0.5], [0.75, 0.5]]
    """
    return _centres(height, width, device).flip(-1)


def _centres(height: int, width: int, device: Device) -> Tensor:
    cells = grid(height, width, device=device).float()
    return (cells + 0.5) / cells.new_tensor([height, width])


def _after_zeros(coordinates: Tensor, count: int) -> Tensor:
    return torch.nn.functional.pad(coordinates, (0, 0, checks.integer("prefix_tokens", count, 0), 0))


def _real_tokens(mask: Tensor) -> Tensor:
    if checks.tensor("mask", mask).dtype != torch.bool and mask.dtype not in checks.INTEGERS:
        # An additive mask holds 0 on real tokens, so reading floats as flags would invert it.
        raise TypeError(f"mask must be boolean or integer, True or 1 on real tokens, but has dtype {mask.dtype}")
    if mask.ndim == 0:
        raise ValueError("mask must have shape (..., seq), but is a scalar")
    return (mask != 0).long()

"""The rotation of queries and keys."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from posenc import checks
from posenc._ops import dispatch, reference, shortcuts
from posenc._ops.angles import Angles, Source, Tables, working_dtype
from posenc._ops.engines.base import Pairing
from posenc._ops.memory import overlap
from posenc._ops.torch_compat import tracer
from posenc.functional._arguments import (
    Offset,
    check_coordinates,
    locate,
    or_arange,
    per_token,
    sequence_axis,
)
from posenc.functional.frequencies import Frequencies

PairLayout = Literal["half", "interleaved"]
Channels = Literal["first", "last"]


def rotary(
    xs: Sequence[Tensor],
    frequencies: Frequencies,
    positions: Tensor | None = None,
    *,
    offset: Offset = 0,
    length: int | None = None,
    layout: PairLayout = "half",
    seq_dim: int = -2,
    inplace: bool = False,
    channels: Channels = "first",
    direction: int = 1,
    gain: float | None = None,
) -> Sequence[Tensor]:
    """Rotate `(x,)` or `(q, k)` in one kernel call that computes the angles as it goes. See `Rotary`.

    `gain` replaces the attention factor of `frequencies`.
    """
    if not isinstance(xs, (tuple, list)) or not 1 <= len(xs) <= 2:
        raise TypeError(f"xs must be the tuple (x,) or (q, k), but got {checks.describe(xs)}")
    is_usual = length is None and inplace is False and channels == "first" and direction == 1 and gain is None
    if is_usual and type(frequencies) is Frequencies and frequencies.axes is None:
        turns = frequencies.turns
        found = shortcuts.rotate(xs, turns, frequencies.pairs, frequencies.gain, layout, positions, offset, seq_dim)
        if found is not None:
            return found
    x = xs[0]
    seq_axis = sequence_axis(x, seq_dim, "q" if len(xs) == 2 else "x")
    if len(xs) == 2:
        _check_partners(x, xs[1], seq_axis)
    positions, offset = locate(x, seq_axis, positions, offset, frequencies.axes)
    if frequencies.axes is not None:
        positions = or_arange(x, seq_axis, positions, frequencies.axes).expand(-1, -1, frequencies.axes)
    if positions is not None and len(xs) == 2 and positions.shape[0] != 1:
        per_token("positions", positions, xs[1], seq_axis, True)
    angles = frequencies.angles(x, positions, offset, x.shape[seq_axis], _length(length))
    if gain is not None:
        gain = checks.number("gain", gain, above=0)  # the compiler of torch 2.7 cannot trace _replace
        angles = Angles(angles.turns, angles.positions, angles.offset, gain, angles.formula, angles.recurs)
    return _rotate(xs, angles, frequencies.pairs, layout, seq_axis, inplace, channels, direction)


def shifted_scores(
    q: Tensor,
    k: Tensor,
    frequencies: Frequencies,
    deltas: Tensor,
    *,
    layout: PairLayout = "half",
    channels: Channels = "first",
    direction: int = 1,
) -> Tensor:
    """`q @ k.mT` in at least float32, as if each rotated key's position had been higher by its delta.

    On the CPU it makes no copy of the keys, which for a few queries would take longer than their attention.

    Args:
        q: `(batch, heads, queries, head_dim)`.
        k: `(batch, heads, keys, head_dim)`, with the same heads.
        deltas: `(keys,)` or `(batch, keys)`.

    Examples:
        >>> q, k = torch.tensor([[[[1.0, 0.0]]]]), torch.tensor([[[[1.0, 0.0], [1.0, 0.0]]]])
        >>> shifted_scores(q, k, Frequencies([1.0]), torch.tensor([0, 1])).flatten()
        tensor([1.0000, 0.5403])
    """
    q_shape, k_shape = checks.floats("q", q).shape, checks.floats("k", k).shape
    if not len(q_shape) == len(k_shape) == 4 or q_shape[:2] != k_shape[:2] or q_shape[3] != k_shape[3]:
        raise ValueError(f"q and k must have the same batch, heads and head_dim, but got {q_shape} and {k_shape}")
    if frequencies.axes is not None or frequencies.depends_on_length or q.device != k.device:
        raise ValueError("shifted_scores needs q and k on one device, and fixed frequencies for one axis")
    positions = per_token("deltas", checks.positions(deltas, "deltas"), k, 2, False)
    angles = Angles(frequencies.turns.on(k.device), positions, 0, 1.0)
    pairing = _pairing(k, frequencies.pairs, layout, 2, channels, direction)
    return dispatch.scores(q.to(working_dtype(k.dtype)), k, angles, pairing)


def cos_sin(
    positions: Tensor, frequencies: Frequencies, *, length: int | None = None, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """The cosines and sines for `rotate`, attention factor included. See `Rotary.cos_sin`."""
    positions, pairs, axes = checks.positions(positions), frequencies.pairs, frequencies.axes
    if axes is not None:
        check_coordinates(positions, axes)
    shape = positions.shape if axes is None else positions.shape[:-1]
    checks.elements("an encoding", *shape, 2 * pairs)
    count = shape[-1] if shape else 1
    positions = positions.reshape(math.prod(shape[:-1]), count, axes or 1)
    angles = frequencies.angles(positions, positions, 0, count, _length(length))
    both = dispatch.sinusoid(angles, (*shape, 2 * pairs), count, "cos_sin", checks.float_dtype(dtype))
    return both[..., :pairs].contiguous(), both[..., pairs:].contiguous()


def rotate(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    layout: PairLayout = "half",
    seq_dim: int = -2,
    inplace: bool = False,
    channels: Channels = "first",
) -> Tensor:
    """Turn each pair of channels `(u, v)` into `(u·cos − v·sin, u·sin + v·cos)`, with angles computed beforehand.

    Args:
        x: `(..., seq, head_dim)`, or as `seq_dim` says. The channels that no pair covers pass through.
        cos: `(seq, pairs)` or `(batch, seq, pairs)`, from `Rotary.cos_sin`. Keep it float32 for 16-bit `x`.
        sin: the same.
        channels: whether the pairs are the first channels or the last.

    Examples:
        >>> rotate(torch.tensor([[1.0, 0.0]]), cos=torch.tensor([[0.0]]), sin=torch.tensor([[1.0]]))
        tensor([[0., 1.]])
    """
    seq_axis = sequence_axis(x, seq_dim)
    if checks.floats("cos", cos).shape != checks.floats("sin", sin).shape:
        raise ValueError(f"cos and sin must have one shape, but got {tuple(cos.shape)} and {tuple(sin.shape)}")
    tables = Tables(per_token("cos", cos, x, seq_axis, True), per_token("sin", sin, x, seq_axis, True))
    return _rotate((x,), tables, cos.shape[-1], layout, seq_axis, inplace, channels, 1)[0]


def scale_tokens(x: Tensor, factors: Tensor, *, seq_dim: int = -2) -> Tensor:
    """Multiply each token by its factor, and round once to the dtype of `x`. `factors` is `(1 or batch, seq)`."""
    seq_axis = sequence_axis(x, seq_dim)
    factors = per_token("factors", checks.floats("factors", factors), x, seq_axis, False)
    return (x * reference.align(factors, x.ndim, seq_axis)).to(x.dtype)


def convert_layout(
    weight: Tensor,
    head_dim: int,
    *,
    source: PairLayout,
    target: PairLayout,
    rotary_dim: int | None = None,
    channels: Channels = "first",
) -> Tensor:
    """Reorder a query or key projection for the other pair layout, leaving the attention logits unchanged.

    Apply it to the query and key weights, their biases, and any per-channel query or key norm. The head count follows
    from `head_dim`, so grouped keys need nothing more. Values and the output projection stay as they are.

    Args:
        weight: `(heads · head_dim, ...)`, as `nn.Linear` holds it. Split a fused qkv weight first.

    Examples:
        >>> convert_layout(torch.arange(6), 6, source="interleaved", target="half")
        tensor([0, 2, 4, 1, 3, 5])
    """
    head_dim = checks.width("head_dim", head_dim)
    width = head_dim if rotary_dim is None else checks.integer("rotary_dim", rotary_dim, 2, head_dim)
    if width % 2:
        raise ValueError(f"channels rotate in pairs, but the rotated width is {width}; pass an even rotary_dim")
    if checks.tensor("weight", weight).ndim == 0 or weight.shape[0] % head_dim:
        raise ValueError(
            f"weight must have a multiple of head_dim={head_dim} rows, but has shape {tuple(weight.shape)}"
        )
    order = torch.arange(head_dim, device=weight.device)
    if checks.choice("source", source, PairLayout) != checks.choice("target", target, PairLayout):
        first = 0 if checks.choice("channels", channels, Channels) == "first" else head_dim - width
        pairs = order[first : first + width].view((-1, 2) if target == "half" else (2, -1))
        order = torch.cat((order[:first], pairs.T.flatten(), order[first + width :]))
    return torch.unflatten(weight, 0, (-1, head_dim))[:, order].flatten(0, 1)


def _length(length: int | None) -> int | None:
    return None if length is None else checks.integer("length", length, 0)


def _rotate(
    xs: Sequence[Tensor],
    source: Source,
    pairs: int,
    layout: PairLayout,
    seq_axis: int,
    inplace: bool,
    channels: Channels,
    direction: int,
) -> Sequence[Tensor]:
    pairing = _pairing(xs[0], pairs, layout, seq_axis, channels, direction)
    if inplace is not False and checks.flag("inplace", inplace):
        _check_writable(xs, source)
    return dispatch.rotate(xs, source, pairing, inplace)


def _pairing(x: Tensor, pairs: int, layout: PairLayout, seq_axis: int, channels: Channels, direction: int) -> Pairing:
    if layout != "half" and layout != "interleaved":
        checks.choice("layout", layout, PairLayout)
    if not 0 < 2 * pairs <= x.shape[-1]:
        raise ValueError(
            f"angles for {pairs} pairs do not fit an input of width {x.shape[-1]}; there is one angle for each "
            "pair of channels, so halve tables that repeat each angle, as those of transformers do"
        )
    if channels != "first" and channels != "last":
        checks.choice("channels", channels, Channels)
    skipped = x.shape[-1] - 2 * pairs if channels == "last" else 0
    inverse = direction != 1 and checks.sign("direction", direction) < 0
    return Pairing(layout == "interleaved", seq_axis, inverse, skipped)


def _check_partners(q: Tensor, k: Tensor, seq_axis: int) -> None:
    if checks.tensor("k", k).dtype != q.dtype or k.device != q.device:
        raise TypeError(f"q is {q.dtype} on {q.device} but k is {k.dtype} on {k.device}; make them the same")
    q_shape, k_shape = q.shape, k.shape
    if len(q_shape) != len(k_shape) or q_shape[seq_axis] != k_shape[seq_axis] or q_shape[-1] != k_shape[-1]:
        raise ValueError(
            f"q and k must have the same tokens along axis {seq_axis} and the same width, but got {tuple(q_shape)} "
            f"and {tuple(k_shape)}; rotate new keys before they join the cache, and check seq_dim"
        )


def _check_writable(xs: Sequence[Tensor], source: Source) -> None:
    if torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in (*xs, *source)):
        raise ValueError("inplace=True is for inference, but an input needs a gradient; use torch.no_grad()")
    if not tracer(*xs) and not xs[0].is_meta and overlap(*xs):
        raise ValueError("inplace=True would rotate some memory twice, since the inputs overlap; pass inplace=False")

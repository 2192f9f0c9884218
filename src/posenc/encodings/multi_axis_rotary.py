"""Rotary encoding for images, video and mixed sequences."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from torch import Tensor

from posenc import checks
from posenc.encodings.rotary_base import RotaryBase
from posenc.functional import Channels, Frequencies, Matrix, PairLayout
from posenc.scaling import Scaling

Assignment = Literal["sectioned", "interleaved", "axial", "alternating"]

#: From the width of a head to the options.
PRESETS: dict[str, Callable[[int], dict[str, Any]]] = {
    "qwen2_vl": lambda d: {"sections": (16, 24, 24), "assignment": "sectioned", "base": 1e6},
    "qwen3_vl": lambda d: {"sections": (24, 20, 20), "assignment": "interleaved", "base": 5e5},
    "qwen2_vl_vision": lambda d: {},
    "flux": lambda d: {"sections": (8, 28, 28), "layout": "interleaved"},
    "dinov3": lambda d: {"base": 100.0},
    "eva02": lambda d: {"layout": "interleaved"},
    "pixtral": lambda d: {"assignment": "alternating"},
    "llama4_vision": lambda d: {"order": (1, 0), "layout": "interleaved"},
    "wan": lambda d: {"sections": (d // 2 - 2 * (d // 6), d // 6, d // 6), "layout": "interleaved"},
    "hunyuan_video": lambda d: {"sections": (8, 28, 28), "layout": "interleaved", "base": 256.0},
    "cogvideox": lambda d: {"sections": (d // 8, 3 * d // 16, 3 * d // 16), "layout": "interleaved"},
    "qwen_image": lambda d: {"sections": (8, 28, 28), "layout": "interleaved"},
}


class MultiAxisRotary(RotaryBase):
    """`Rotary` where a position is several coordinates: pair `k` turns by `Σ coordinate[a] · F[a, k]`.

    `positions` is `(seq, axes)` or `(batch, seq, axes)`. None means text: 0, 1, 2, … on every axis.

    Args:
        sections: how many pairs each axis owns, or a number of axes to share the pairs equally. They add up to
            `rotary_dim / 2`.
        assignment: `"axial"` gives each axis a run of pairs with the full range of frequencies. `"sectioned"` and
            `"interleaved"` share out the frequencies of `Rotary`, in runs or in turn, so that equal coordinates give
            plain `Rotary`. `"alternating"` deals them in turn, and then gathers each axis's pairs into a run.
        order: the axis that owns each section; `(1, 0)` puts the column's pairs first.
        frequencies: the matrix `F`, axes × pairs, in place of `sections`, `assignment`, `order`, `base` and `scaling`.

    Examples:
        >>> import torch, posenc
        >>> MultiAxisRotary(16)(torch.ones(1, 4, 6, 16), posenc.positions.grid(2, 3)).shape
        torch.Size([1, 4, 6, 16])
    """

    axes: int
    sections: int | tuple[int, ...]
    assignment: Assignment
    base: float
    scaling: Scaling | None

    def __init__(
        self,
        head_dim: int,
        sections: int | Sequence[int] = 2,
        *,
        assignment: Assignment = "axial",
        base: float = 10000.0,
        layout: PairLayout = "half",
        rotary_dim: int | None = None,
        scaling: Scaling | None = None,
        seq_dim: int = -2,
        frequencies: Tensor | Matrix | None = None,
        order: Sequence[int] | None = None,
        channels: Channels = "first",
        direction: int = 1,
        attention_factor: float | None = None,
    ) -> None:
        width = checks.width("head_dim", head_dim) if rotary_dim is None else checks.width("rotary_dim", rotary_dim)
        sections = tuple(sections) if isinstance(sections, Sequence) else sections
        if frequencies is not None and (sections, assignment, base, scaling, order) != (2, "axial", 10000, None, None):
            raise ValueError("frequencies leave no use for sections, assignment, order, base or scaling; give only one")
        base = checks.number("base", base, above=0)
        checks.choice("assignment", assignment, Assignment)
        order = None if order is None else checks.sequence("order", order)
        given: Any = frequencies
        if frequencies is None:
            given = _share(_pair_counts(sections, width), assignment, order, base, scaling)
        super().__init__(
            head_dim,
            given,
            layout=layout,
            seq_dim=seq_dim,
            channels=channels,
            direction=direction,
            attention_factor=attention_factor,
        )
        if not self.axes or rotary_dim not in (None, self.rotary_dim):
            shape = tuple(self.frequencies().shape)
            raise ValueError(f"frequencies must be axes x {width // 2}, but have shape {shape}")
        self.set_options(sections=sections, assignment=assignment, base=base, scaling=scaling, order=order)
        self.set_options(rotary_dim=None if self.rotary_dim == head_dim else self.rotary_dim)
        self.set_options(frequencies=None if frequencies is None else self.frequencies().tolist())

    @classmethod
    def preset(cls, name: str, head_dim: int = 128, **overrides: Any) -> "MultiAxisRotary":
        """A model family's convention, by a name in `PRESETS`. `posenc.positions` has the coordinates that it uses.

        `base` and `sections` are the defaults of the defining library; pass those of your checkpoint's config.
        """
        width = checks.width("head_dim", overrides.get("rotary_dim") or head_dim)
        return cls(head_dim, **PRESETS[checks.choice("preset", name, PRESETS)](width) | overrides)


def _pair_counts(sections: int | tuple[int, ...], width: int) -> list[int]:
    if not isinstance(sections, tuple):
        if width % (2 * checks.width("sections", sections)):
            raise ValueError(
                f"a rotated width of {width} cannot be split into pairs over {sections} axes; "
                f"use a multiple of {2 * sections}, or give sections"
            )
        return [width // (2 * sections)] * sections
    counts = [checks.width("each of sections (an axis needs a pair)", n) for n in sections]
    if 2 * sum(counts) != width:
        raise ValueError(
            f"sections={sections} count {sum(counts)} pairs, but a rotated width of {width} has {width / 2:g}; "
            "pass sections that add up to it, or rotary_dim"
        )
    return counts


def _share(
    counts: list[int], assignment: Assignment, order: Sequence[int] | None, base: float, scaling: Scaling | None
) -> Frequencies:
    """The axes × pairs matrix in which each pair has a frequency on one axis."""
    axes, pairs = len(counts), sum(counts)
    rule = Scaling() if scaling is None else scaling
    if not isinstance(rule, Scaling) or rule.reads_length(2 * (counts[0] if assignment == "axial" else pairs), base):
        raise TypeError(f"scaling must be a rule that does not depend on length, but got {scaling!r}")
    if assignment == "axial":
        theta = [f for count in counts for f in rule.frequencies(2 * count, base)]
    else:
        theta = rule.frequencies(2 * pairs, base)
    if assignment in ("interleaved", "alternating"):
        owners = [k % axes if k // axes < counts[k % axes] else 0 for k in range(pairs)]
        if (dealt := [owners.count(axis) for axis in range(axes)]) != counts:
            raise ValueError(f"dealt in turn, sections={counts} come out as {dealt}; give the first axis the most")
    else:
        owners = [axis for axis, count in enumerate(counts) for _ in range(count)]
    if assignment == "alternating":
        theta = [f for axis in range(axes) for f, owner in zip(theta, owners, strict=True) if owner == axis]
        owners = sorted(owners)
    if order is not None:
        if sorted(order) != list(range(axes)):
            raise ValueError(f"order must name each of the {axes} axes once, counting from 0, but got {order}")
        owners = [order[section] for section in owners]
    matrix = [[f if owner == axis else 0 for f, owner in zip(theta, owners, strict=True)] for axis in range(axes)]
    return Frequencies(matrix, gain=rule.gain)

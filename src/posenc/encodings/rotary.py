"""Rotary position encoding."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from posenc import _checks, functional
from posenc._ops.constant import Constant
from posenc.encodings.base import Encoding
from posenc.functional._arguments import Offset, check_width
from posenc.functional.rotation import PairLayout
from posenc.scaling import Scaling


class Rotating(Encoding):
    """What `Rotary` and `MultiAxisRotary` share: everything but the choice of frequencies."""

    head_dim: int
    layout: PairLayout
    seq_dim: int

    def __init__(self, head_dim: int, frequencies: functional.Frequencies, layout: PairLayout, seq_dim: int) -> None:
        super().__init__()
        if 2 * frequencies.pairs > _checks.width("head_dim", head_dim):
            raise ValueError(f"{frequencies.pairs} pairs of channels do not fit head_dim={head_dim}; rotate fewer")
        self._frequencies = frequencies
        self._fix(
            head_dim=int(head_dim),
            layout=_checks.choice("layout", layout, PairLayout),
            seq_dim=_checks.integer("seq_dim", seq_dim),
        )

    @property
    def rotary_dim(self) -> int:
        """How many channels of a head turn."""
        return 2 * self._frequencies.pairs

    @property
    def attention_factor(self) -> float:
        """What the scaling rule multiplies the rotated channels by."""
        return self._frequencies.gain

    def frequencies(self, length: int = 0) -> Tensor:
        """Radians per position for each pair, in float64 on the CPU, in a sequence of `length` tokens."""
        return self._frequencies.values(length)

    def forward(
        self,
        x: Tensor,
        positions: Tensor | None = None,
        *,
        offset: Offset = 0,
        length: int | None = None,
        inplace: bool = False,
    ) -> Tensor:
        """Rotate one tensor, as `rotate` does two."""
        return self._rotate((x,), positions, offset, length, inplace)[0]

    def rotate(
        self,
        q: Tensor,
        k: Tensor,
        positions: Tensor | None = None,
        *,
        offset: Offset = 0,
        length: int | None = None,
        inplace: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Rotate the queries and keys of the same tokens. Keys may have fewer heads.

        Args:
            length: the sequence length that `DynamicNTK` and `LongRoPE` scale for. Without it each row uses its own
                highest position, so keys cached earlier go stale: when decoding, pass the final length at every step.
            inplace: overwrite `q` and `k`, for inference.
        """
        q, k = self._rotate((q, k), positions, offset, length, inplace)
        return q, k

    def cos_sin(
        self, positions: Tensor, *, length: int | None = None, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        """Angles for `functional.rotate`: a value for each position and pair, attention factor included."""
        return functional.cos_sin(positions, self._frequencies, length=length, dtype=dtype)

    def _rotate(
        self, xs: tuple[Tensor, ...], positions: Tensor | None, offset: Offset, length: int | None, inplace: bool
    ) -> Sequence[Tensor]:
        if isinstance(xs[0], Tensor) and xs[0].ndim:
            check_width(xs[0], self.head_dim, "the input", "head_dim")
        return functional.rotary(
            xs, self._frequencies, positions,
            offset=offset, length=length, layout=self.layout, seq_dim=self.seq_dim, inplace=inplace,
        )  # fmt: skip

    def _constants(self) -> Iterable[Constant]:
        return (self._frequencies.turns,)


class Rotary(Rotating):
    """Turns pair `k` of each query and key by `position · base^(−2k/rotary_dim)` (RoPE; Su et al., 2021).

    `q·k` then depends on the distance between two tokens, and not on where they are.

    Args:
        head_dim: the width of the input, `(batch, heads, seq, head_dim)`.
        layout: pair `k` is channels `(k, k + rotary_dim/2)` as in Llama and GPT-NeoX, or `(2k, 2k+1)` as in GPT-J.
        rotary_dim: turn only the first so many channels.
        scaling: a rule from `posenc.scaling`.
        seq_dim: the axis of the tokens; 1 for `(batch, seq, heads, head_dim)`.
        frequencies: radians per position for each pair, in place of `base` and `scaling`.

    Examples:
        >>> Rotary(4)(torch.tensor([[1.0, 0.0, 0.0, 0.0]]), offset=1)
        tensor([[0.5403, 0.0000, 0.8415, 0.0000]])
    """

    base: float
    scaling: Scaling | None

    def __init__(
        self,
        head_dim: int,
        *,
        base: float = 10000.0,
        layout: PairLayout = "half",
        rotary_dim: int | None = None,
        scaling: Scaling | None = None,
        seq_dim: int = -2,
        frequencies: Tensor | Sequence[float] | None = None,
    ) -> None:
        width = _checks.width("head_dim", head_dim) if rotary_dim is None else _checks.width("rotary_dim", rotary_dim)
        if frequencies is None:
            found = functional.Frequencies.from_base(width, base=base, scaling=scaling)
        else:
            found = functional.Frequencies(frequencies)
            if base != 10000 or scaling is not None:
                raise ValueError(
                    f"frequencies leave no use for base={base} and scaling={scaling}; give one or the other"
                )
            if found.axes is not None or (rotary_dim is not None and rotary_dim != 2 * found.pairs):
                raise ValueError(
                    f"frequencies must be {width // 2} numbers, but have shape {tuple(found.values().shape)}"
                )
        super().__init__(head_dim, found, layout, seq_dim)
        self._fix(base=float(base), scaling=scaling)
        # For the repr only: on the module, these two names are a property and a method.
        self._options["rotary_dim"] = None if self.rotary_dim == head_dim else self.rotary_dim
        self._options["frequencies"] = None if frequencies is None else [float(f) for f in frequencies]

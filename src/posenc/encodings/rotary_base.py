"""What the schemes that rotate queries and keys share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from posenc import checks, functional
from posenc.encodings.base import Encoding
from posenc.functional import Channels, Frequencies, Matrix, Offset, PairLayout, without_autocast


class RotaryBase(Encoding):
    """Rotates pair `k` of each query and key by `position · frequencies[k]`. A subclass gives the frequencies.

    One whose angles are learned, or are not linear in position, overrides `cos_sin` too, with one value a pair.
    It can `shift` keys only if it sets `has_linear_angles`.

    Args:
        head_dim: the width of the input, `(batch, heads, seq, head_dim)`. Channels that no pair covers pass through.
        frequencies: radians per position for each pair, or an axes × pairs matrix where positions are coordinates.
        layout: of `n` pairs, pair `k` is channels `(k, k + n)` as in Llama and GPT-NeoX, or `(2k, 2k+1)` as in GPT-J.
        seq_dim: the axis of the tokens; 1 for `(batch, seq, heads, head_dim)`.
        channels: whether the pairs are the first channels of a head, or the last as in DeepSeek.
        direction: −1 turns the other way, which with the reciprocal attention factor undoes a rotation.
        attention_factor: multiplies the rotated channels, in place of the factor of a scaling rule.

    Examples:
        >>> class Harmonic(RotaryBase):
        ...     def __init__(self, head_dim):
        ...         super().__init__(head_dim, [1 / (k + 1) for k in range(head_dim // 2)])
        >>> Harmonic(4)(torch.tensor([[1.0, 1.0, 0.0, 0.0]]), offset=1)
        tensor([[0.5403, 0.8776, 0.8415, 0.4794]])
    """

    head_dim: int
    layout: PairLayout
    seq_dim: int
    channels: Channels = "first"  # pickles of release 0.1.0 lack these two
    direction: int = 1
    #: Whether an overridden `cos_sin` still turns each pair in proportion to the position.
    has_linear_angles: bool = False
    _frequencies: Frequencies

    def __init__(
        self,
        head_dim: int,
        frequencies: Frequencies | Tensor | Sequence[float] | Matrix,
        *,
        layout: PairLayout = "half",
        seq_dim: int = -2,
        channels: Channels = "first",
        direction: int = 1,
        attention_factor: float | None = None,
    ) -> None:
        super().__init__()
        if isinstance(frequencies, Tensor) and frequencies.is_meta:
            frequencies = self._rebuilt_on_cpu("frequencies")._frequencies
        if not isinstance(frequencies, Frequencies):
            frequencies = Frequencies(frequencies)
        if attention_factor is not None:
            frequencies = frequencies.with_gain(attention_factor)
        if 2 * frequencies.pairs > checks.width("head_dim", head_dim):
            raise ValueError(f"{frequencies.pairs} pairs of channels do not fit head_dim={head_dim}; rotate fewer")
        self.register_constant("_frequencies", frequencies)
        self.set_options(
            head_dim=int(head_dim),
            axes=frequencies.axes,
            layout=checks.choice("layout", layout, PairLayout),
            seq_dim=checks.integer("seq_dim", seq_dim),
            channels=checks.choice("channels", channels, Channels),
            direction=checks.sign("direction", direction),
            attention_factor=None if attention_factor is None else frequencies.gain,
        )

    @property
    def rotary_dim(self) -> int:
        """How many channels of a head turn."""
        return 2 * self._frequencies.pairs

    @property
    def attention_factor(self) -> float:
        """What the rotated channels are multiplied by."""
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
                highest position, and tokens whose frequencies would differ from those of the tokens before them are
                refused. When decoding, pass the final length at every step.
            inplace: overwrite `q` and `k`, for inference.
        """
        q, k = self._rotate((q, k), positions, offset, length, inplace)
        return q, k

    def shift(self, k: Tensor, delta: float | Tensor, *, length: int | None = None, inplace: bool = False) -> Tensor:
        """Move keys that are already rotated, as if their positions had been `delta` higher.

        Unlike a second `rotate`, it does not apply the attention factor again.

        Args:
            delta: a number, or a tensor that broadcasts to `(batch, seq)`, or on a grid to `(batch, seq, axes)`.
            length: that which the keys were rotated for. A rule that depends on length requires it.
            inplace: overwrite `k`, which may be a slice of a cache.
        """
        if type(self).cos_sin is not RotaryBase.cos_sin and not self.has_linear_angles:
            raise ValueError(
                f"{type(self).__name__} has angles of its own; if they are proportional to the position, "
                "set has_linear_angles = True in the class, and otherwise rotate the keys afresh"
            )
        if length is None and self._frequencies.depends_on_length:
            raise ValueError("these frequencies depend on the length; pass the length= that the keys were rotated for")
        deltas = functional.token_deltas(k, delta, seq_dim=self.seq_dim, axes=self.axes)
        return self._rotate((k,), deltas, 0, length, inplace, gain=1.0)[0]

    def shifted_scores(self, q: Tensor, k: Tensor, deltas: Tensor) -> Tensor:
        """`q @ shift(k, deltas).mT` in at least float32, on the CPU without a copy of the keys."""
        if type(self).cos_sin is not RotaryBase.cos_sin or type(self).shift is not RotaryBase.shift:
            wide = torch.promote_types(k.dtype, torch.float32)
            return q.to(wide) @ self.shift(k, deltas).to(wide).mT
        checks.input_width(k, self.head_dim, "the input", "head_dim")
        return functional.shifted_scores(
            q, k, self._frequencies, deltas, layout=self.layout, channels=self.channels, direction=self.direction
        )

    def cos_sin(
        self, positions: Tensor, *, length: int | None = None, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        """Angles for `functional.rotate`: one for each position and pair, with attention factor and direction."""
        cos, sin = functional.cos_sin(positions, self._frequencies, length=length, dtype=dtype)
        return cos, sin if self.direction == 1 else -sin

    def _rotate(
        self,
        xs: tuple[Tensor, ...],
        positions: Tensor | None,
        offset: Offset,
        length: int | None,
        inplace: bool,
        gain: float | None = None,
    ) -> Sequence[Tensor]:
        if checks.floats("the input", xs[0]).ndim:
            checks.input_width(xs[0], self.head_dim, "the input", "head_dim")
        if type(self).cos_sin is not RotaryBase.cos_sin:
            at = functional.token_positions(xs[0], positions, offset=offset, seq_dim=self.seq_dim, axes=self.axes)
            with without_autocast(xs[0]):
                cos, sin = self.cos_sin(at, length=length, dtype=torch.promote_types(xs[0].dtype, torch.float32))
            checks.returned(f"{type(self).__name__}.cos_sin", cos, (*at.shape[:2], self.rotary_dim // 2))
            if gain is not None:
                cos, sin = (x * (gain / self.attention_factor) for x in (cos, sin))
            options: dict[str, Any] = {"layout": self.layout, "seq_dim": self.seq_dim, "channels": self.channels}
            return [functional.rotate(x, cos, sin, inplace=inplace, **options) for x in xs]
        return functional.rotary(
            xs, self._frequencies, positions, offset=offset, length=length, layout=self.layout, seq_dim=self.seq_dim,
            inplace=inplace, channels=self.channels, direction=self.direction, gain=gain,
        )  # fmt: skip

"""Rotary position encoding."""

from collections.abc import Sequence

from torch import Tensor

from posenc import checks
from posenc.encodings.rotary_base import RotaryBase
from posenc.functional import Channels, Frequencies, PairLayout
from posenc.scaling import Scaling


class Rotary(RotaryBase):
    """Turns pair `k` of each query and key by `position · base^(−2k/rotary_dim)` (RoPE; Su et al., 2021).

    `q·k` then depends on the distance between two tokens, and not on where they are.

    Args:
        head_dim: as in `RotaryBase`, and so are `layout`, `seq_dim`, `channels`, `direction` and `attention_factor`.
        rotary_dim: turn only so many channels.
        scaling: a rule from `posenc.scaling`.
        frequencies: radians per position for each pair, in place of `base` and `scaling`.

    Examples:
        >>> import torch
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
        channels: Channels = "first",
        direction: int = 1,
        attention_factor: float | None = None,
    ) -> None:
        width = checks.width("head_dim", head_dim) if rotary_dim is None else checks.width("rotary_dim", rotary_dim)
        if frequencies is not None and (base != 10000 or scaling is not None):
            raise ValueError(f"frequencies leave no use for base={base} and scaling={scaling}; give one or the other")
        given = Frequencies.from_base(width, base=base, scaling=scaling) if frequencies is None else frequencies
        super().__init__(
            head_dim,
            given,
            layout=layout,
            seq_dim=seq_dim,
            channels=channels,
            direction=direction,
            attention_factor=attention_factor,
        )
        if frequencies is not None and (self.axes or rotary_dim not in (None, self.rotary_dim)):
            shape = tuple(self.frequencies().shape)
            raise ValueError(f"frequencies must be {width // 2} numbers, but have shape {shape}")
        self.set_options(
            base=float(base),
            scaling=scaling,
            rotary_dim=None if self.rotary_dim == head_dim else self.rotary_dim,
            frequencies=None if frequencies is None else [float(f) for f in frequencies],
        )

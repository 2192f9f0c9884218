"""The sinusoid of "Attention Is All You Need"."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.types import Device

from posenc import checks, functional
from posenc.encodings.additive import Additive
from posenc.functional import Odd, Offset, WaveLayout, Waves


class Sinusoidal(Additive):
    """Adds `PE(p, 2i) = sin(p / base^(2i/dim))` and `PE(p, 2i+1) = cos(p / base^(2i/dim))` (Vaswani et al., 2017).

    It has no maximum length and no buffer. Positions may be negative or fractional.

    Args:
        dim: the width of the input, `(..., seq, dim)`.
        layout: sines and cosines in turn, or all of one and then all of the other.
        freq_shift: makes frequency `i` `base^(−i / (dim/2 − freq_shift))`. With 1 the slowest is exactly `1 / base`.
        start: the position of the first token.
        odd: for an odd `dim`, drop the last channel of a full last pair, or end on a channel of zeros.
        input_scale: as in `Additive`, and so are `dropout` and `seq_dim`.

    Examples:
        >>> Sinusoidal(4)(torch.zeros(2, 4))
        tensor([[0.0000, 1.0000, 0.0000, 1.0000],
                [0.8415, 0.5403, 0.0100, 0.9999]])
    """

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "paper": {},
        "marian": {"layout": "sin_cos"},
        "whisper": {"layout": "sin_cos", "freq_shift": 1},
        "fairseq": {"layout": "sin_cos", "freq_shift": 1, "odd": "pad", "start": 2},
        "musicgen": {"layout": "cos_sin", "freq_shift": 1, "odd": "pad"},
        "diffusers_unet": {"layout": "cos_sin", "odd": "pad"},
    }
    base: float
    layout: WaveLayout
    freq_shift: float
    start: int
    odd: Odd
    _waves: Waves

    def __init__(
        self,
        dim: int,
        *,
        base: float = 10000.0,
        layout: WaveLayout = "interleaved",
        freq_shift: float = 0,
        start: int = 0,
        odd: Odd = "truncate",
        input_scale: float = 1.0,
        dropout: float = 0.0,
        seq_dim: int = -2,
    ) -> None:
        waves = Waves(dim, base=base, layout=layout, freq_shift=freq_shift, start=start, odd=odd)
        super().__init__(dim, input_scale=input_scale, dropout=dropout, seq_dim=seq_dim)
        self.register_constant("_waves", waves)
        self.set_options(base=float(base), layout=layout, freq_shift=freq_shift, start=waves.start, odd=odd)

    @classmethod
    def preset(cls, name: str, dim: int, **overrides: Any) -> "Sinusoidal":
        """A model family's convention: paper, marian, whisper, fairseq, musicgen or diffusers_unet.

        Examples:
            >>> Sinusoidal.preset("whisper", 384)
            Sinusoidal(dim=384, layout='sin_cos', freq_shift=1)
        """
        options = cls.PRESETS[checks.choice("preset", name, cls.PRESETS)] | overrides
        if name == "whisper" and checks.width("dim", dim) % 2 and "odd" not in options:
            raise ValueError(f"Whisper defines no odd width, but got dim={dim}; use an even one")
        return cls(dim, **options)

    def forward(self, x: Tensor, positions: Tensor | None = None, *, offset: Offset = 0) -> Tensor:
        """`x * input_scale + PE(positions + offset)`, with the shape, dtype and device of `x`."""
        if type(self).encode is not Sinusoidal.encode:
            return super().forward(x, positions, offset=offset)
        out = functional.add_sinusoid(
            x, self._waves, positions, offset=offset, input_scale=self.input_scale, seq_dim=self.seq_dim
        )
        return torch.dropout(out, self.dropout, True) if self.dropout and self.training else out

    def table(self, length: int, *, offset: int = 0, dtype: torch.dtype | None = None, device: Device = None) -> Tensor:
        """`(length, dim)`, by default in torch's default dtype on the module's device."""
        if type(self).encode is not Sinusoidal.encode:
            return super().table(length, offset=offset, dtype=dtype, device=device)
        device = self.default_device if device is None else device
        return functional.sinusoid_table(length, self._waves, offset=offset, dtype=dtype, device=device)

    def encode(self, positions: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
        """`positions.shape + (dim,)`, on the device of `positions`. It serves for diffusion timesteps too."""
        return functional.sinusoid(positions, self._waves, dtype=dtype)

    def frequencies(self) -> Tensor:
        """Radians per position for each sine, in float64 on the CPU."""
        return self._waves.frequencies()

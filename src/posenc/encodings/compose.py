"""Several schemes as one."""

from typing import Any

import torch
from torch import Tensor, nn

from posenc import checks
from posenc.encodings.base import Encoding
from posenc.encodings.relative_bias import RelativeBias
from posenc.functional import Offset


class Compose(Encoding):
    """Applies each scheme's `embed` and `rotate` in turn, and adds their biases up. `parts` holds the schemes.

    Examples:
        >>> import posenc
        >>> Compose(posenc.Rotary(8), posenc.ALiBi(2)).parts[1]
        ALiBi(num_heads=2)
    """

    def __init__(self, *encodings: Encoding) -> None:
        super().__init__()
        parts: list[Any] = []
        for encoding in encodings:
            if not isinstance(encoding, Encoding):
                raise TypeError(f"each argument must be a posenc.Encoding, but got {checks.describe(encoding)}")
            parts += encoding.parts if isinstance(encoding, Compose) else [encoding]
        axes = {part.axes for part in parts if type(part) is not Encoding}
        if len(axes) > 1:
            raise ValueError(f"the schemes must take the same positions, but have axes={[p.axes for p in parts]}")
        self.parts: Any = nn.ModuleList(parts)
        self.axes = next(iter(axes), None)
        self.extra_channels = sum(part.extra_channels for part in parts)
        self.attends_by_position = any(part.attends_by_position for part in parts)
        self._sum: list[_BiasSum] = []  # a list is no submodule, so each weight keeps one name in the state dict
        self._attender()

    def embed(self, x: Tensor, positions: Tensor | None = None, *, offset: Offset = 0) -> Tensor:
        for part in self.parts:
            x = part.embed(x, positions, offset=offset)
        return x

    def rotate(self, q: Tensor, k: Tensor, positions: Tensor | None = None, **options: Any) -> tuple[Tensor, Tensor]:
        for part in self.parts:
            q, k = part.rotate(q, k, positions, **options)
        return q, k

    def attend(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None = None, **options: Any) -> Tensor:
        attender = self._attender()
        if attender is None:
            return super().attend(q, k, v, positions, **options)
        if "dropout" in options:  # a sum of biases is no submodule, so eval() does not reach it
            options["dropout"] = self.dropout_rate(options["dropout"])
        return attender.attend(q, k, v, positions, **options)

    def reset_parameters(self) -> None:
        for part in self.parts:
            part.reset_parameters()

    def _attender(self) -> Encoding | None:
        """It is looked up at each call, since `parts` can be edited."""
        parts = [part for part in self.parts if isinstance(part, RelativeBias) or _overrides_attend(part)]
        if len(parts) < 2:
            return parts[0] if parts else None
        summed = list(self._sum[0].biases) if self._sum else []
        if len(summed) != len(parts) or any(old is not new for old, new in zip(summed, parts, strict=True)):
            self._sum = [_BiasSum(parts)]
        return self._sum[0]


class _BiasSum(RelativeBias):
    def __init__(self, biases: list[Any]) -> None:
        if own := [type(bias).__name__ for bias in biases if _overrides_attend(bias)]:
            raise ValueError(f"{own[0]} has an attend of its own, so it cannot share one attend with another bias")
        if len({bias.num_heads for bias in biases}) > 1:
            raise ValueError(f"only biases with the same num_heads can share one attend, but got {biases}")
        super().__init__(biases[0].num_heads)
        self.biases: Any = nn.ModuleList(biases)

    def at(self, distances: Tensor, dtype: torch.dtype) -> Tensor:
        shape = self.num_heads, *distances.shape
        terms = [checks.returned(f"{type(bias).__name__}.at", bias.at(distances, dtype), shape) for bias in self.biases]
        return sum(terms[1:], terms[0])


def _overrides_attend(encoding: Encoding) -> bool:
    return type(encoding).attend is not Encoding.attend

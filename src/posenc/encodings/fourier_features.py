"""Sines and cosines of points in space, as in SAM and NeRF."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from posenc import checks, functional
from posenc.encodings.additive import Additive
from posenc.functional import Offset

Kind = Literal["gaussian", "nerf", "shap_e"]


class FourierFeatures(Additive):
    """`encode` takes points, `(..., axes)`, to their features, `(..., dim)`. Calling it adds them to tokens.

    | `kind` | Features of a point `v` | `dim` |
    |---|---|---|
    | `"gaussian"` (SAM) | `sin A`, `cos A`, where `A = 2π (2v − 1) @ weight` for `v` from 0 to 1 | `2 · bands` |
    | `"nerf"` | `v`, `sin v`, `cos v`, `sin 2v`, `cos 2v`, `sin 4v`, … | `axes · (2 · bands + 1)` |
    | `"shap_e"` | `v`, then all those sines, then all those cosines | the same |

    Args:
        std: the deviation of `weight`, which is `(axes, bands)`. It is random, and saved but not trained.
            Like any weight, it is rounded by a cast to 16 bits.

    Examples:
        >>> FourierFeatures(1, 2, kind="nerf").encode(torch.tensor([0.5]))
        tensor([0.5000, 0.4794, 0.8776, 0.8415, 0.5403])
    """

    axes: int
    bands: int
    kind: Kind
    std: float

    def __init__(self, axes: int, bands: int, *, kind: Kind = "gaussian", std: float = 1.0) -> None:
        is_random = checks.choice("kind", kind, Kind) == "gaussian"
        axes, bands = (
            checks.width("axes", axes),
            checks.integer("bands", bands, 1, checks.MAX_WIDTH if is_random else 64),
        )
        super().__init__(2 * bands if is_random else axes * (2 * bands + 1))
        self.set_options(axes=axes, bands=bands, kind=kind, std=checks.number("std", std, above=0))
        if std != 1 and not is_random:
            raise ValueError(f"std={std} is for random features, and kind={kind!r} has none")
        if is_random:
            self.weight = nn.Parameter(torch.empty(axes, bands), requires_grad=False)
        else:
            self.register_constant(
                "_octaves", torch.tensor([[2.0**n] for n in range(bands)], dtype=torch.float32, device="cpu")
            )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.kind == "gaussian":
            nn.init.normal_(self.weight, std=self.std)

    @classmethod
    def from_weight(cls, weight: Tensor) -> "FourierFeatures":
        """A module with a copy of SAM's `positional_embedding`. Its points are `(x, y)`, as from `positions.sam`."""
        if checks.floats("weight", weight).ndim != 2:
            raise ValueError(f"weight has shape {tuple(weight.shape)}, but must be (axes, bands)")
        with torch.device("meta"):
            new = cls(*weight.shape)
        new.weight = nn.Parameter(weight.detach().clone(), requires_grad=False)
        return new

    def forward(self, x: Tensor, positions: Tensor | None = None, *, offset: Offset = 0) -> Tensor:
        """Add the features of one point to each token."""
        if positions is None:
            raise ValueError("FourierFeatures needs a point for each token; posenc.positions.sam gives those of a grid")
        return super().forward(x, positions, offset=offset)

    def encode(self, positions: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
        """The features of each point, computed in at least float32."""
        points = checks.positions(positions)
        if points.shape[-1:] != (self.axes,):
            raise ValueError(f"points have shape {tuple(points.shape)}, but need {self.axes} axes: (..., {self.axes})")
        dtype = checks.float_dtype(dtype)
        points = points.to(torch.promote_types(torch.promote_types(points.dtype, dtype), torch.float32))
        if self.kind == "gaussian":
            with functional.without_autocast(points):
                angles = math.tau * ((2 * points - 1) @ self.weight.to(points.dtype))
            return torch.cat((angles.sin(), angles.cos()), -1).to(dtype)
        angles = points[..., None, :] * self.get_constant("_octaves", points.device)  # exact, for powers of two
        waves = torch.stack((angles.sin(), angles.cos()), -2 if self.kind == "nerf" else -3)
        return torch.cat((points, waves.flatten(-3)), -1).to(dtype)

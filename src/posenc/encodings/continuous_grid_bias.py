"""Swin V2's bias, which a small network makes from the offsets."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from posenc import checks
from posenc.encodings.grid_bias import GridBiasBase
from posenc.functional import grids
from posenc.positions import grid


class ContinuousGridBias(GridBiasBase):
    """Adds `16 · sigmoid(mlp(offset))`, with offsets on a logarithmic scale (Liu et al., 2022).

    `mlp` loads the state dict of `continuous_position_bias_mlp`. Swin V2 also normalises `q` and `k`, multiplies `q` by
    its own logit scale, and so attends with `scale=1.0`.

    Args:
        trained_shape: the window in pretraining, which sets the unit of the offsets; None or zeros mean `shape`.

    Examples:
        >>> ContinuousGridBias((8, 8), 3).resized((16, 16)).bias().shape
        torch.Size([3, 256, 256])
    """

    trained_shape: tuple[int, ...]
    hidden: int

    def __init__(
        self, shape: Sequence[int], num_heads: int, *, trained_shape: Sequence[int] | None = None, hidden: int = 512
    ) -> None:
        super().__init__(shape, num_heads)
        given = () if trained_shape is None else grids.grid_shape(trained_shape, self.axes, least=0)
        trained = grids.grid_shape(given) if any(given) else self.shape
        self.set_options(trained_shape=trained, hidden=checks.width("hidden", hidden))
        self.mlp = nn.Sequential(nn.Linear(self.axes, hidden), nn.ReLU(), nn.Linear(hidden, num_heads, bias=False))

        with torch.device("cpu"):
            offsets = grid(*(2 * size - 1 for size in self.shape)) - (torch.tensor(self.shape) - 1)
            scaled = 8 * offsets.double() / (torch.tensor(trained) - 1).clamp(min=1)
        self.register_constant("_offsets", (scaled.sign() * (scaled.abs() + 1).log2() / 3).float())

    def reset_parameters(self) -> None:
        for layer in self.mlp:
            if isinstance(layer, nn.Linear):
                layer.reset_parameters()

    def resized(self, shape: Sequence[int]) -> "ContinuousGridBias":
        """A module for another window that shares this one's network. Offsets that both have keep their values."""
        shape = grids.grid_shape(shape, self.axes)
        with torch.device("meta"):
            new = ContinuousGridBias(shape, self.num_heads, trained_shape=self.trained_shape, hidden=self.hidden)
        new.mlp = self.mlp
        return new.to(self.default_device).train(self.training)

    def table(self) -> Tensor:
        weight = next(self.mlp.parameters())
        logits: Tensor = self.mlp(self.get_constant("_offsets", weight.device).to(weight.dtype))
        return 16 * logits.to(torch.promote_types(logits.dtype, torch.float32)).sigmoid()

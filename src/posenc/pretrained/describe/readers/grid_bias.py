"""Swin's and BEiT's bias: a number for each head and offset on a grid. Swin V2 makes it with a small network."""

from dataclasses import dataclass
from typing import Any

import torch

from posenc import ContinuousGridBias, GridBias, checks
from posenc.pretrained.describe.readers.base import ConfigReader, Part, part_name
from posenc.pretrained.source.keys import Config, Key


@dataclass(frozen=True, kw_only=True)
class GridBiasReader(ConfigReader):
    tensor: str  # with a {} for the stage and one for the layer, where each has its own
    heads: Key  # a list, where there are stages
    window: Key | None = None  # without it, the whole image
    image_size: Key
    patch_size: Key
    layers: Key | None = None  # a list, where there are stages
    prefix_tokens: int = 0

    def read(self, config: Config) -> list[Part]:
        if self.layers is None:
            return [self._part(config, (), self.heads.get(config))]
        if not isinstance(self.layers.default, (list, tuple)):
            return [self._part(config, (layer,), self.heads.get(config)) for layer in range(self.layers.read(config))]
        depths, heads = (checks.sequence(str(key.name), key.get(config)) for key in (self.layers, self.heads))
        if len(heads) < len(depths):
            raise ValueError(f"{self.heads.name} needs a number for each of the {len(depths)} stages, but is {heads}")
        counts = [checks.integer(str(self.layers.name), depth, 0) for depth in depths]
        return [self._part(config, (stage, i), heads[stage]) for stage, n in enumerate(counts) for i in range(n)]

    def methods(self, part: Part) -> tuple[str, ...]:
        return ()

    def _part(self, config: Config, place: tuple[int, ...], heads: int) -> Part:
        heads = checks.integer(str(self.heads.name), heads, 1)
        words = zip(("stage", "layer")[2 - len(place) :], place, strict=True)
        name = part_name(self.name, *(f"{word}{index}" for word, index in words))
        return Part(
            reader=self, name=name, unit="pixels", image_size=self.image_size.pair(config),
            **self._bias(config, place, heads),
        )  # fmt: skip

    def _bias(self, config: Config, place: tuple[int, ...], heads: int) -> dict[str, Any]:
        shape = self.window.pair(config) if self.window else self._patches(config)
        return {
            "scheme": "grid bias",
            "encoding": GridBias(shape, heads, prefix_tokens=self.prefix_tokens, device="meta"),
            "shown": ("shape", "num_heads", "prefix_tokens"),
            "ending": self.tensor.format(*place),
            "remarks": () if self.window else ("for another size of image, use .resized((rows, columns), 'bilinear')",),
        }

    def _patches(self, config: Config) -> tuple[int, int]:
        size, patch = self.image_size.pair(config), self.patch_size.pair(config)
        return size[0] // patch[0], size[1] // patch[1]


@dataclass(frozen=True, kw_only=True)
class ContinuousGridBiasReader(GridBiasReader):
    """`tensor` is the name of the small network."""

    trained_windows: Key | None = None  # a list with one for each stage
    downsamples: bool = True  # each stage halves the grid, and no window is larger than that

    def _bias(self, config: Config, place: tuple[int, ...], heads: int) -> dict[str, Any]:
        assert self.window is not None
        stage = place[0]
        shrinkage = 2**stage if self.downsamples else 1
        side = min(self.window.read(config), self._patches(config)[0] // shrinkage)
        given = self.trained_windows.get(config) if self.trained_windows else None
        sides = checks.sequence("pretrained_window_sizes", given or ())
        trained = sides[stage] if stage < len(sides) else 0
        with torch.device("meta"):
            bias = ContinuousGridBias((side, side), heads, trained_shape=(trained, trained))
        return {
            "scheme": "continuous grid bias",
            "encoding": bias,
            "shown": ("shape", "num_heads", "trained_shape"),
            "weights": {f"mlp.{name}": f"{self.tensor.format(*place)}.{name}" for name in bias.mlp.state_dict()},
            "remarks": ("normalise q and k, multiply q by exp(min(logit_scale, ln 100)), and attend with scale=1.0",),
        }

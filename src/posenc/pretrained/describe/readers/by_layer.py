"""Terms that depend on content, whose weights each layer has for itself: Shaw's, Transformer-XL's and Inkling's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch

from posenc import Encoding, ProfileBias, ShawBias, TransformerXL, checks
from posenc.pretrained.describe.readers.base import Part, Unit, part_name
from posenc.pretrained.describe.readers.rotary.spec import Heads
from posenc.pretrained.source.keys import Config, Key

_FULL_EVERY = 6  # of Inkling's layers, where its config does not list them


@dataclass(frozen=True, kw_only=True)
class LayerReader(Heads):
    """It gives a part for each layer. A subclass defines `encoding`."""

    layers: Key
    weights: Mapping[str, str]  # as in `Part`, with {} for the layer
    unit: Unit = "tokens"
    scheme: ClassVar[str]
    shown: ClassVar[tuple[str, ...]]

    def read(self, config: Config) -> list[Part]:
        parts = []
        for layer in range(self.layers.read(config)):
            with torch.device("meta"):
                encoding = self.encoding(config, layer)
            parts.append(
                Part(
                    reader=self, name=part_name(self.name, f"layer{layer}"), scheme=self.scheme, encoding=encoding,
                    shown=self.shown, unit=self.unit, remarks=self.remarks(config, layer),
                    weights={name: ending.format(layer) for name, ending in self.tensors(config).items()},
                )
            )  # fmt: skip
        return parts

    def encoding(self, config: Config, layer: int) -> Encoding:
        raise NotImplementedError

    def tensors(self, config: Config) -> Mapping[str, str]:
        return self.weights

    def remarks(self, config: Config, layer: int) -> tuple[str, ...]:
        return ()


@dataclass(frozen=True, kw_only=True)
class ShawReader(LayerReader):
    left: Key
    right: Key
    direction: int = 1
    scheme = "shaw"
    shown = ("head_dim", "left", "right", "direction")

    def encoding(self, config: Config, layer: int) -> Encoding:
        left, right = self.left.read(config, 0), self.right.read(config, 0)
        return ShawBias(self.head_width(config), left=left, right=right, direction=self.direction)


@dataclass(frozen=True, kw_only=True)
class TransformerXLReader(LayerReader):
    width: Key
    heads: Key
    scheme = "transformer-xl"
    shown = ("dim", "num_heads", "head_dim", "layout")

    def encoding(self, config: Config, layer: int) -> Encoding:
        return TransformerXL(self.width.read(config), self.heads.read(config), self.head_width(config))


@dataclass(frozen=True, kw_only=True)
class ProfileReader(LayerReader):
    profiles: Key
    extent: Key
    window: Key  # the extent of the sliding layers
    local_layers: Key | None = None  # a list of those, for a config without layer_types
    strength: Key  # of a factor on the queries and the bias of the other layers
    floor: Key  # the length from which it grows; without one there is no factor
    mixes: str  # the module that makes them
    scheme = "profile bias"
    shown = ("profiles", "extent")

    def encoding(self, config: Config, layer: int) -> Encoding:
        extent = self.window if self._slides(config, layer) else self.extent
        return ProfileBias(self.profiles.read(config), extent.read(config))

    def remarks(self, config: Config, layer: int) -> tuple[str, ...]:
        mixes = f"its mixes come from the layer's {self.mixes}"
        if self._slides(config, layer) or self.floor.get(config) is None:
            return (mixes,)
        strength = checks.number(str(self.strength.name), self.strength.get(config))
        factor = f"1 + {strength:g} * ln(max(1, (p + 1) / {self.floor.read(config)}))"
        return mixes, f"the model scales the query and the bias at position p by {factor}"

    def _slides(self, config: Config, layer: int) -> bool:
        if config.get("layer_types") is not None:
            return checks.sequence("layer_types", config["layer_types"])[layer : layer + 1] == ("hybrid_sliding",)
        if self.local_layers is not None and (listed := self.local_layers.get(config)) is not None:
            return layer in checks.sequence(str(self.local_layers.name), listed)
        return (layer + 1) % _FULL_EVERY != 0

"""Swin's and BEiT's bias: a learned number for each head and offset on a grid."""

from dataclasses import dataclass

from posenc import GridBias, checks
from posenc.pretrained.describe.readers.base import ConfigReader, Part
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
        size, patch = self.image_size.pair(config), self.patch_size.pair(config)
        shape = self.window.pair(config) if self.window else (size[0] // patch[0], size[1] // patch[1])
        heads = checks.integer(str(self.heads.name), heads, 1)
        bias = GridBias(shape, heads, prefix_tokens=self.prefix_tokens, device="meta")
        layer = ".".join(
            f"{word}{index}" for word, index in zip(("stage", "layer")[2 - len(place) :], place, strict=True)
        )
        return Part(
            reader=self, name=".".join(filter(None, (self.name, layer))), scheme="grid bias", encoding=bias,
            shown=("shape", "num_heads", "prefix_tokens"), unit="pixels", image_size=size,
            ending=self.tensor.format(*place),
        )  # fmt: skip

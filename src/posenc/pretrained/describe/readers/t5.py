"""T5's bias: a learned number for each head and bucket of distances."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from posenc import T5Bias
from posenc.pretrained.describe.readers.alibi import raise_recorded_length, recorded_length
from posenc.pretrained.describe.readers.base import Change, ConfigReader, Part, Request, part_name
from posenc.pretrained.describe.readers.table import verify_loaded
from posenc.pretrained.source.keys import Config, Key


@dataclass(frozen=True, kw_only=True)
class T5Reader(ConfigReader):
    tensor: str  # with {} for the layer, where each has its own
    heads: Key
    buckets: Key
    distance: Key
    bidirectional: bool
    layers: Key | None = None
    trained: Key | None = None  # where the config may record the length that it was trained at

    def read(self, config: Config) -> list[Part]:
        if self.layers is None:
            return [self._part(config, self.name, self.tensor)]
        # The decoder is as deep as the encoder unless the config says otherwise.
        layers = self.layers if self.layers.get(config) is not None else Key("num_layers", self.layers.default)
        names = {layer: part_name(self.name, f"layer{layer}") for layer in range(layers.read(config))}
        return [self._part(config, name, self.tensor.format(layer)) for layer, name in names.items()]

    @classmethod
    def lengthen(cls, parts: Sequence[Part], request: Request, change: Change) -> None:
        for part in parts:
            assert isinstance(part.reader, T5Reader)
            raise_recorded_length(part.reader.trained, change.config, request.size)

    def verify(self, part: Part, tower: nn.Module) -> str | None:
        return verify_loaded(part, tower)

    def _part(self, config: Config, name: str, ending: str) -> Part:
        bias = T5Bias(
            self.heads.read(config),
            num_buckets=self.buckets.read(config),
            max_distance=self.distance.read(config),
            bidirectional=self.bidirectional,
            device="meta",
        )
        shown = ("num_heads", "num_buckets", "max_distance", "bidirectional")
        trained = recorded_length(self.trained, config)
        return Part(
            reader=self, name=name, scheme="t5", encoding=bias, shown=shown, trained_length=trained, ending=ending
        )

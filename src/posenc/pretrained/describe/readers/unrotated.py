"""Attention that is told nothing about positions: in some layers of a rotary model, or in all of a hybrid one."""

from dataclasses import dataclass

from posenc import Encoding, QueryTemperature, checks
from posenc.pretrained.describe.readers.base import ConfigReader, Part
from posenc.pretrained.source.keys import Config, Key

_LIST = "no_rope_layers"  # 1 for a layer that rotates, despite the name


@dataclass(frozen=True, kw_only=True)
class UnrotatedReader(ConfigReader):
    layers: Key | None = None  # how many there are, with `interval`
    interval: Key | None = None  # between those that do not rotate, where the config does not list them
    window: Key | None = None  # without this sliding window, every layer rotates
    strength: Key | None = None  # of a temperature on the queries, with `period`
    period: Key | None = None

    def read(self, config: Config) -> list[Part]:
        remarks: tuple[str, ...] = ()
        if self.window and self.window.get(config) is None:
            return []
        if self.layers and self.interval:
            every = self.interval.read(config)
            rotates = config.get(_LIST) or [(layer + 1) % every for layer in range(self.layers.read(config))]
            layers = [str(layer) for layer, flag in enumerate(checks.sequence(_LIST, rotates)) if not flag]
            if not layers:
                return []
            remarks = (f"in place of the rotation in layers {', '.join(layers)}, counted from 0",)
        if not (self.strength and self.period):
            return [Part(reader=self, name=self.name, scheme="none", encoding=Encoding(), remarks=remarks)]
        strength = checks.number(str(self.strength.name), self.strength.get(config))
        encoding = QueryTemperature(strength, self.period.read(config), start=1)
        shown = ("strength", "length", "start")
        return [
            Part(reader=self, name=self.name, scheme="temperature", encoding=encoding, shown=shown, remarks=remarks)
        ]

    def keys(self) -> set[str]:
        return super().keys() | ({_LIST} if self.interval else set())

"""A plain rotation for each half of a head: the first by a patch's column, and the last by its row."""

from dataclasses import dataclass

from posenc import Rotary
from posenc.functional import Channels
from posenc.pretrained.describe.readers.axial import PatchRotation
from posenc.pretrained.describe.readers.base import Part, part_name
from posenc.pretrained.source.keys import Config

_HALVES: dict[str, Channels] = {"column": "first", "row": "last"}


@dataclass(frozen=True, kw_only=True)
class AxisRotaryReader(PatchRotation):
    def read(self, config: Config) -> list[Part]:
        width, base = self.head_width(config), self.base_in(config)
        if width % 4:
            raise ValueError(f"each half of a head turns in pairs, so its width must be a multiple of 4, not {width}")
        return [
            Part(
                reader=self, name=part_name(self.name, axis), scheme="rotary", unit="pixels",
                encoding=Rotary(width, base=base, layout=self.layout, rotary_dim=width // 2, channels=half),
                shown=("head_dim", "rotary_dim", "base", "layout", "channels"),
                remarks=(f"its position is a patch's {axis}; apply it and the other axis's rotation in turn",),
            )
            for axis, half in _HALVES.items()
        ]  # fmt: skip

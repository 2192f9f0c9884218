"""A learned table for the column of a patch and one for its row, stacked in one tensor."""

from dataclasses import dataclass

from torch import Tensor

from posenc import Learned
from posenc.pretrained.describe.readers.base import ConfigReader, Part, as_table, part_name
from posenc.pretrained.source.keys import Config, Key

_AXES = ("column", "row")


@dataclass(frozen=True, kw_only=True)
class AxisTableReader(ConfigReader):
    tensor: str
    width: Key
    length: Key  # in patches, along either axis

    def read(self, config: Config) -> list[Part]:
        length, dim = self.length.read(config), self.width.read(config)
        return [
            Part(
                reader=self, name=part_name(self.name, axis), scheme="learned", unit="pixels",
                encoding=Learned(length, dim, device="meta"), shown=("max_length", "dim"),
                length=length, hard_limit=True, ending=self.tensor,
                remarks=(f"its position is a patch's {axis}; add it and the other axis's table",),
            )
            for axis in _AXES
        ]  # fmt: skip

    def filled(self, part: Part, stored: Tensor) -> Part:
        table = part.encoding
        assert isinstance(table, Learned)
        both = as_table(part, stored, (len(_AXES), table.max_length, table.dim))
        axis = part.name.rpartition(".")[2]
        return super().filled(part, both[_AXES.index(axis)].clone())

    def methods(self, part: Part) -> tuple[str, ...]:
        return ()

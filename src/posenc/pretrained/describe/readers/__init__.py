"""One module for each kind of encoding, with the `ConfigReader` that finds it in a config."""

from typing import Any

from posenc.pretrained.describe.readers.alibi import ALiBiReader
from posenc.pretrained.describe.readers.axial import AxialReader
from posenc.pretrained.describe.readers.axis_rotary import AxisRotaryReader
from posenc.pretrained.describe.readers.axis_table import AxisTableReader
from posenc.pretrained.describe.readers.base import EXTRAPOLATE, REPEAT, Change, ConfigReader, Part, Request
from posenc.pretrained.describe.readers.by_layer import ProfileReader, ShawReader, TransformerXLReader
from posenc.pretrained.describe.readers.disentangled import DisentangledReader
from posenc.pretrained.describe.readers.grid import GridReader
from posenc.pretrained.describe.readers.grid_bias import ContinuousGridBiasReader, GridBiasReader
from posenc.pretrained.describe.readers.plain_rotary import PlainRotaryReader
from posenc.pretrained.describe.readers.rotary import RotaryReader
from posenc.pretrained.describe.readers.t5 import T5Reader
from posenc.pretrained.describe.readers.table import TableReader
from posenc.pretrained.describe.readers.temperature import TemperatureReader
from posenc.pretrained.describe.readers.unrotated import UnrotatedReader

__all__ = ["EXTRAPOLATE", "REPEAT", "Change", "ConfigReader", "Part", "Request", "RotaryReader", "reader_from"]

#: By the `kind` of a row in the table of families.
READERS: dict[str, type[ConfigReader]] = {
    "alibi": ALiBiReader,
    "axial": AxialReader,
    "axis_rotary": AxisRotaryReader,
    "axis_table": AxisTableReader,
    "continuous_grid_bias": ContinuousGridBiasReader,
    "disentangled": DisentangledReader,
    "grid": GridReader,
    "grid_bias": GridBiasReader,
    "plain_rotary": PlainRotaryReader,
    "profiles": ProfileReader,
    "rotary": RotaryReader,
    "shaw": ShawReader,
    "t5": T5Reader,
    "table": TableReader,
    "temperature": TemperatureReader,
    "transformer_xl": TransformerXLReader,
    "unrotated": UnrotatedReader,
}


def reader_from(row: dict[str, Any]) -> ConfigReader:
    return READERS[row["kind"]].from_data({name: value for name, value in row.items() if name != "kind"})

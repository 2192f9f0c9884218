"""The checked, stateless functions behind the modules.

`Waves` and `Frequencies` are the values that say which angles to use. Making one takes arithmetic beyond float64 on the
host, so make it once, outside any compiled region.
"""

from posenc.functional.attention import attend
from posenc.functional.biases import alibi, alibi_slopes, t5_bias, t5_buckets
from posenc.functional.frequencies import Frequencies
from posenc.functional.grids import resize_grid
from posenc.functional.index import append_index
from posenc.functional.rotation import convert_layout, cos_sin, rotary, rotate
from posenc.functional.sinusoids import Waves, add_sinusoid, sinusoid, sinusoid_table
from posenc.functional.tables import add_rows, resize_table, rows

__all__ = [
    "Frequencies",
    "Waves",
    "add_rows",
    "add_sinusoid",
    "alibi",
    "alibi_slopes",
    "append_index",
    "attend",
    "convert_layout",
    "cos_sin",
    "resize_grid",
    "resize_table",
    "rotary",
    "rotate",
    "rows",
    "sinusoid",
    "sinusoid_table",
    "t5_bias",
    "t5_buckets",
]

"""The checked, stateless functions behind the modules.

`Waves` and `Frequencies` are the values that say which angles to use. Making one takes arithmetic beyond float64 on the
host, so make it once, outside any compiled region.
"""

from posenc._ops.torch_compat import all_true
from posenc.functional import grids
from posenc.functional._arguments import Offset, token_positions
from posenc.functional.attention import attend
from posenc.functional.biases import alibi, alibi_slopes, t5_bias, t5_buckets
from posenc.functional.frequencies import Frequencies, Matrix
from posenc.functional.grids import resize_grid
from posenc.functional.index import append_index
from posenc.functional.rotation import PairLayout, convert_layout, cos_sin, rotary, rotate
from posenc.functional.sinusoids import Odd, WaveLayout, Waves, add_sinusoid, sinusoid, sinusoid_table
from posenc.functional.tables import add_rows, add_vectors, check_table, resize_table, row_range, rows

__all__ = [
    "Frequencies",
    "Matrix",
    "Odd",
    "Offset",
    "PairLayout",
    "WaveLayout",
    "Waves",
    "add_rows",
    "add_sinusoid",
    "add_vectors",
    "alibi",
    "alibi_slopes",
    "all_true",
    "append_index",
    "attend",
    "check_table",
    "convert_layout",
    "cos_sin",
    "grids",
    "resize_grid",
    "resize_table",
    "rotary",
    "rotate",
    "row_range",
    "rows",
    "sinusoid",
    "sinusoid_table",
    "t5_bias",
    "t5_buckets",
    "token_positions",
]

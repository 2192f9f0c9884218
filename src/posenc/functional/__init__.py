"""The checked, stateless functions behind the modules.

`Waves` and `Frequencies` are the values that say which angles to use. Making one takes arithmetic beyond float64 on the
host, so make it once, outside any compiled region.
"""

from posenc._ops.attention.terms.product import Product
from posenc._ops.torch_compat import all_true, without_autocast
from posenc.functional import grids
from posenc.functional._arguments import Offset, check_coordinates, sequence_axis, token_deltas, token_positions
from posenc.functional.attention import Far, ScoreTerm, attend, broadcast_bias
from posenc.functional.biases import alibi, alibi_slopes, deberta_buckets, t5_bias, t5_buckets
from posenc.functional.frequencies import Frequencies, Matrix
from posenc.functional.grid_biases import (
    BiasResampling,
    grid_bias,
    grid_bias_rows,
    grid_coordinates,
    pop_query_coordinates,
    resize_grid_bias,
)
from posenc.functional.grids import resize_grid
from posenc.functional.index import append_index
from posenc.functional.lookups import Lookup, distance_range, pair_positions
from posenc.functional.rotation import (
    Channels,
    PairLayout,
    convert_layout,
    cos_sin,
    rotary,
    rotate,
    scale_tokens,
    shifted_scores,
)
from posenc.functional.sinusoids import Odd, WaveLayout, Waves, add_sinusoid, sinusoid, sinusoid_table
from posenc.functional.tables import add_rows, add_vectors, check_table, resize_table, row_range, rows

__all__ = [
    "BiasResampling",
    "Channels",
    "Far",
    "Frequencies",
    "Lookup",
    "Matrix",
    "Odd",
    "Offset",
    "PairLayout",
    "Product",
    "ScoreTerm",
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
    "broadcast_bias",
    "check_coordinates",
    "check_table",
    "convert_layout",
    "cos_sin",
    "deberta_buckets",
    "distance_range",
    "grid_bias",
    "grid_bias_rows",
    "grid_coordinates",
    "grids",
    "pair_positions",
    "pop_query_coordinates",
    "resize_grid",
    "resize_grid_bias",
    "resize_table",
    "rotary",
    "rotate",
    "row_range",
    "rows",
    "scale_tokens",
    "sequence_axis",
    "shifted_scores",
    "sinusoid",
    "sinusoid_table",
    "t5_bias",
    "t5_buckets",
    "token_deltas",
    "token_positions",
    "without_autocast",
]

"""One `nn.Module` for each scheme. They hold options and weights; `posenc.functional` does the arithmetic."""

from posenc.encodings.additive import Additive
from posenc.encodings.alibi import ALiBi
from posenc.encodings.base import Encoding
from posenc.encodings.capped_rotary import CappedRotary, ReRoPE, SelfExtend
from posenc.encodings.compose import Compose
from posenc.encodings.continuous_grid_bias import ContinuousGridBias
from posenc.encodings.decomposed_bias import DecomposedBias
from posenc.encodings.disentangled import Disentangled
from posenc.encodings.fourier_features import FourierFeatures
from posenc.encodings.grid_bias import GridBias, GridBiasBase
from posenc.encodings.index_column import IndexColumn
from posenc.encodings.learned import Learned
from posenc.encodings.learned_grid import LearnedGrid
from posenc.encodings.multi_axis_rotary import MultiAxisRotary
from posenc.encodings.profile_bias import ProfileBias
from posenc.encodings.query_temperature import QueryTemperature
from posenc.encodings.registry import SCHEMES, ModelSpec, build, register, registered_schemes
from posenc.encodings.relative_bias import RelativeBias
from posenc.encodings.rotary import Rotary
from posenc.encodings.rotary_base import RotaryBase
from posenc.encodings.shaw_bias import ShawBias
from posenc.encodings.sinusoidal import Sinusoidal
from posenc.encodings.sinusoidal_grid import SinusoidalGrid
from posenc.encodings.t5_bias import T5Bias
from posenc.encodings.transformer_xl import TransformerXL

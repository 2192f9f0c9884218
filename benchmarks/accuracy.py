"""The largest error of a sine at width 128, beside each peer with its default settings."""

from collections.abc import Callable

import torch
from positional_encodings.torch_encodings import PositionalEncoding1D
from rotary_embedding_torch import RotaryEmbedding
from torch import Tensor
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import posenc
from benchmarks.sinusoid import Tutorial
from benchmarks.timing import print_table

DIM = 128


def _units(x: Tensor) -> Tensor:
    """Pairs of (1, 0), which a rotation turns into (cos, sin)."""
    return x + (torch.arange(DIM) % 2 == 0)


#: Each takes zeros of shape (1, length, DIM), casts its module to their dtype, and gives the sines.
SINES: dict[str, Callable[[Tensor], Tensor]] = {
    "posenc": lambda x: posenc.Sinusoidal(DIM).to(x.dtype)(x)[..., 0::2],
    "tutorial": lambda x: Tutorial(DIM, x.shape[1]).to(x.dtype)(x)[..., 0::2],
    "positional-encodings": lambda x: PositionalEncoding1D(DIM).to(x.dtype)(x)[..., 0::2],
    "rotary-embedding-torch": lambda x: RotaryEmbedding(DIM).to(x.dtype).rotate_queries_or_keys(_units(x))[..., 1::2],
    "transformers": lambda x: LlamaRotaryEmbedding(LlamaConfig()).to(x.dtype)(x, torch.arange(x.shape[1])[None])[1],
}


@torch.no_grad()
def main() -> None:
    rows = []
    for dtype, length in ((torch.float32, 4096), (torch.float32, 131_072), (torch.bfloat16, 4096)):
        frequencies = 10000 ** (-torch.arange(0, DIM, 2, dtype=torch.float64) / DIM)
        exact, x = (torch.arange(length)[:, None] * frequencies).sin(), torch.zeros(1, length, DIM, dtype=dtype)
        errors = [(sines(x)[0, :, : DIM // 2] - exact).abs().max() for sines in SINES.values()]
        rows.append([f"{str(dtype)[6:]}, {length:,} positions", *(f"{error:.1e}" for error in errors)])
    print_table(["Largest error", *SINES], rows)

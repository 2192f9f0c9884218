"""The page's models, one for each scheme. At each place they say the symbol that stood `LAG` places before."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

import posenc
from posenc.lab.transformer import Transformer

WEIGHTS = Path(__file__).with_name("models.safetensors")
LAG = 2
SYMBOLS = 64
DIM = 32
HEADS = 4
LAYERS = 2
TRAINED_LENGTH = 32
LONGEST = 128
#: Steeper than the standard ones, which are meant for thousands of tokens.
SLOPES = (1.0, 0.5, 0.25, 0.125)


def untrained(scheme: str) -> Transformer:
    encoding = posenc.ALiBi(HEADS, slopes=SLOPES) if scheme == "alibi" else scheme
    return Transformer(
        SYMBOLS, dim=DIM, num_heads=HEADS, num_layers=LAYERS, encoding=encoding, causal=True, max_length=TRAINED_LENGTH
    )


def trained() -> dict[str, Transformer]:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        models = {scheme: untrained(scheme).float() for scheme in posenc.SCHEMES}
    torch.nn.ModuleDict(models).requires_grad_(False).load_state_dict(load_file(WEIGHTS))
    return models


def texts(count: int, length: int, generator: torch.Generator) -> Tensor:
    """Random ids. Each text has an alphabet of its own size, since real text repeats its letters."""
    sizes = torch.randint(8, SYMBOLS + 1, (count, 1), generator=generator, device="cpu")
    alphabets = torch.rand(count, SYMBOLS, generator=generator, device="cpu").argsort(1)
    return alphabets.gather(1, torch.randint(2**30, (count, length), generator=generator, device="cpu") % sizes)


def accuracy_by_position(model: Transformer, count: int = 200) -> list[float]:
    """On texts that it has not seen, from position `LAG` to the last at which it can run."""
    tokens = texts(count, getattr(model.encoding, "max_length", LONGEST), torch.Generator().manual_seed(1))
    is_right = model(tokens).argmax(-1)[:, LAG:] == tokens[:, :-LAG]
    return is_right.double().mean(0).tolist()  # type: ignore[no-any-return]

"""The schemes that the shared suites run over. A new scheme joins them with one line in SCHEMES."""

import torch

import posenc
from posenc import scaling

DIM, HEADS, LIMIT = 16, 2, 96
HEAD_DIM = DIM // HEADS
MODEL = posenc.ModelSpec(DIM, HEADS, max_length=LIMIT, causal=True)
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]

SCHEMES = {
    **{
        name: lambda name=name: posenc.build(name, dim=DIM, num_heads=HEADS, max_length=LIMIT, causal=True)
        for name in (*posenc.SCHEMES, "transformer-xl")
    },
    "sinusoidal-scaled": lambda: posenc.Sinusoidal.preset("fairseq", DIM, input_scale=1.7),
    "rotary-partial": lambda: posenc.Rotary(HEAD_DIM, layout="interleaved", rotary_dim=6, scaling=scaling.YaRN(4, 16)),
    "rotary-dynamic": lambda: posenc.Rotary(HEAD_DIM, scaling=scaling.DynamicNTK(2, 10)),
    "rotary-longrope": lambda: posenc.Rotary(HEAD_DIM, scaling=scaling.LongRoPE([1] * 4, [1, 2, 3, 4], 10, factor=4)),
    "sinusoidal-grid": lambda: posenc.SinusoidalGrid(DIM),
    "learned-grid": lambda: posenc.LearnedGrid((LIMIT // 8, 8), DIM),
    "multi-axis-rotary": lambda: posenc.MultiAxisRotary(HEAD_DIM),
    "rotary-last": lambda: posenc.Rotary(HEAD_DIM, rotary_dim=4, channels="last", direction=-1, attention_factor=1.2),
    "shaw": lambda: posenc.ShawBias(HEAD_DIM, left=3, right=2, keys=True),
    "disentangled": lambda: posenc.Disentangled(DIM, HEADS, buckets=4, max_distance=9),
    "temperature": lambda: posenc.QueryTemperature(0.5, 2),
    "grid-bias": lambda: posenc.GridBias((LIMIT // 8, 8), HEADS),
    "continuous-grid-bias": lambda: posenc.ContinuousGridBias((LIMIT // 8, 8), HEADS, hidden=8),
    "decomposed": lambda: posenc.DecomposedBias((LIMIT // 8, 8), HEAD_DIM),
    "fourier": lambda: posenc.FourierFeatures(2, DIM // 2, std=0.01),
    "rerope": lambda: posenc.ReRoPE(posenc.Rotary(HEAD_DIM), window=3, trained_length=4),
    "rerope-late": lambda: posenc.ReRoPE(posenc.Rotary(HEAD_DIM), window=2, capped_from=4),
    "rerope-cool": lambda: posenc.ReRoPE(posenc.Rotary(HEAD_DIM), window=3, trained_length=4, far_temperature=0.4),
    "self-extend": lambda: posenc.SelfExtend(posenc.Rotary(HEAD_DIM, rotary_dim=4), window=3, group=2),
    "composed": lambda: posenc.Compose(posenc.Rotary(HEAD_DIM), posenc.ALiBi(HEADS), posenc.T5Bias(HEADS)),
}
#: One of each base class, and one with lookups. CI gives only these to Triton, the compiler and ONNX.
SAMPLE = "sinusoidal-scaled", "rotary-partial", "rerope-cool", "t5", "grid-bias", "shaw"
#: Those whose tables take no fractional positions.
WHOLE = (
    "learned",
    "learned-grid",
    "t5",
    "composed",
    "shaw",
    "disentangled",
    "grid-bias",
    "continuous-grid-bias",
    "decomposed",
)
#: Those that act on one tensor when called.
CALLABLE = [name for name, make in SCHEMES.items() if type(make()).forward is not torch.nn.Module.forward]


def place(pe, length, positions=None):
    """Positions as this scheme takes them: for a grid, coordinates in rows of eight."""
    if pe.axes is None:
        return positions
    positions = torch.arange(length) if positions is None else positions
    return torch.stack((positions // 8, positions % 8), -1)


def width(pe):
    return getattr(pe, "head_dim", DIM)


def call(pe, x, positions=None, **options):
    return pe(x, place(pe, x.shape[-2], positions), **options)


def trainable(module):
    return [weight for weight in module.parameters() if weight.requires_grad]


class Block(torch.nn.Module):
    """All three hooks of a scheme, from `(batch, seq, DIM)` to the same."""

    def __init__(self, name):
        super().__init__()
        self.pe = SCHEMES[name]()

    def forward(self, x, positions=None, mask=None):
        at = place(self.pe, x.shape[1], positions)
        v = self.pe.embed(x, at)[..., -DIM:].unflatten(-1, (HEADS, HEAD_DIM)).transpose(1, 2)
        q, k = self.pe.rotate(v, v[:, :1], at, length=None if positions is None else 2 * LIMIT)
        return self.pe.attend(q, k, v[:, 1:], at, causal=True, mask=mask).transpose(1, 2).flatten(2)

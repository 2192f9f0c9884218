import numpy as np
import pytest
import torch

from posenc import Sinusoidal
from tests import oracle
from tests.oracle import FAR, close, drift


def test_the_cat_sat(backend):
    embeddings = torch.arange(1, 13).view(3, 4) / 10
    sums = [[0.1, 1.2, 0.3, 1.4], [1.341471, 1.140302, 0.710000, 1.799950], [1.809297, 0.583853, 1.119999, 2.199800]]
    close(Sinusoidal(4)(embeddings), sums)


def test_width_512(backend):
    table = Sinusoidal(512).table(3)
    close(table[1:, :3], [[0.84147, 0.54030, 0.82186], [0.90930, -0.41615, 0.93641]], 6e-6)
    close(table[1, -2:], [1.0366e-4, 1.0], 1e-8)


@pytest.mark.parametrize("dim", [1, 5, 64, 130])
def test_exact_at_any_position(dim, backend):
    positions = FAR + torch.randint(-(2**31), 2**31, (30,)).tolist()
    pe, at, exact = Sinusoidal(dim), torch.tensor(positions), oracle.sinusoid(positions, dim)
    close(pe.encode(at), exact, 5e-7)
    close(pe.encode(at, dtype=torch.float64), exact, torch.where(at.abs() <= 10**6, 1e-12, 1e-9)[:, None])
    close(pe.table(40, offset=2**31 - 39), oracle.sinusoid(range(2**31 - 39, 2**31 + 1), dim), 5e-7)


@pytest.mark.parametrize("kind", [torch.float32, torch.float64])
@pytest.mark.parametrize("base", [10000, 0.01])
def test_fractional_positions_are_exact(kind, base, backend):
    at = torch.tensor([0.5, -0.25, 1e-9, -1e-9, 999.999, 4000.3, -7654321.5, 2**31 - 0.3], dtype=kind)
    cos, sin = oracle.cos_sin(at.tolist(), oracle.ladder(16, base))
    pe, exact = Sinusoidal(16, base=base, layout="sin_cos"), torch.cat((sin, cos), 1)
    close(pe.encode(at), exact, 5e-7)
    close(pe.encode(at, dtype=torch.float64), exact, torch.where(at.abs() <= 10**6, 1e-12, 1e-9)[:, None])


def test_an_offset_does_not_round_float32_positions(backend):
    out = Sinusoidal(8)(torch.zeros(1, 8), torch.tensor([0.25]), offset=2**30)
    close(out, oracle.sinusoid([2**30 + 0.25], 8), 5e-7)


def test_a_position_that_is_no_number_gives_nan(backend):
    out = Sinusoidal(6).encode(torch.tensor([torch.nan, torch.inf, -1e30, 1.0]))
    assert out.isnan().all(1).tolist() == [True, True, True, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gradient_of_positions(dtype, device):
    at = torch.tensor([0.0, 2.5, -31.75, 1e6], dtype=dtype, requires_grad=True)
    Sinusoidal(4).encode(at, dtype=dtype).sum().backward()
    cos, sin = oracle.cos_sin(at.tolist(), oracle.ladder(4))
    close(at.grad, (cos - sin) @ torch.tensor([1, 0.01], dtype=torch.float64))


def test_a_million_rows_are_bounded_and_distinct():
    table = Sinusoidal(16).table(1_000_000)
    assert table.abs().max() == 1
    assert len(np.unique(table.numpy().view("V64"))) == 1_000_000


def test_values_stay_within_one(backend):
    assert Sinusoidal(512).table(200 if backend == "triton" else 50_000, offset=10**9).abs().max() <= 1


@pytest.mark.parametrize("k", [1, 7, 100_000])
def test_a_shift_is_a_fixed_rotation(k, backend):
    pe, at = Sinusoidal(32), torch.tensor(FAR[:-3])
    here, (cos, sin) = pe.encode(at).double(), oracle.cos_sin([k], oracle.ladder(32))
    s, c = here[:, 0::2], here[:, 1::2]
    close(pe.encode(at + k), torch.stack((s * cos + c * sin, c * cos - s * sin), -1).flatten(1))


def test_sixteen_bits_are_rounded_once(backend):
    pe, zeros = Sinusoidal(4).bfloat16(), torch.zeros(2, 4, dtype=torch.bfloat16)
    assert torch.equal(pe(zeros, offset=4095)[0, 2:], torch.tensor([-0.109078, -0.994033]).bfloat16())
    assert torch.equal(
        pe(zeros, offset=256)[:, :2], torch.tensor([[-0.999208, -0.039791], [-0.573357, 0.819306]]).bfloat16()
    )
    assert len(Sinusoidal(64).table(8192, dtype=torch.bfloat16).float().unique(dim=0)) == 8192


def test_values_that_other_libraries_get_wrong(backend, device):
    pe = Sinusoidal(2)
    with torch.autocast(device.type, torch.bfloat16):
        close(pe(torch.zeros(2, 2), offset=65536), [[0.692065, -0.721835], [-0.233478, -0.972362]])
    pe(torch.zeros(1, 2))
    close(pe(torch.zeros(1, 2), offset=5), [[-0.958924, 0.283662]])
    close(pe(torch.zeros(5001, 2))[-1], [-0.987966, 0.154668])
    close(pe(torch.zeros(2, 2, 2), torch.tensor([[0, 1], [5, 6]]))[1, 0], [-0.958924, 0.283662])
    close(Sinusoidal(5).table(2)[1], [0.841471, 0.540302, 0.025116, 0.999685, 0.000631])
    steps = Sinusoidal(4, seq_dim=0)(torch.zeros(3, 2, 4))
    assert torch.equal(steps[:, 0], steps[:, 1])
    assert len(steps[:, 0].unique(dim=0)) == 3


@pytest.mark.parametrize("dim", [1, 17, 33])
def test_padding_ends_on_zeros(dim, backend):
    table = Sinusoidal(dim, odd="pad").table(20)
    close(table[:, -1], [0] * 20, 0)
    if dim > 1:
        close(table[:, :-1], oracle.sinusoid(range(20), dim - 1))


def test_input_scale_and_dropout(backend):
    x = torch.randn(4, 50, 8)
    pe = Sinusoidal(8, input_scale=3, dropout=0.5)
    close(pe.eval()(x), 3 * x + pe.table(50), 2e-6)
    dropped = pe.train()(x)
    assert 0.4 < (dropped == 0).float().mean() < 0.6
    close(dropped[dropped != 0], 2 * pe.eval()(x)[dropped != 0])


def test_encode_keeps_the_shape_of_positions(backend):
    pe = Sinusoidal(6)
    close(pe.encode(torch.tensor(3)), pe.table(4)[3])
    close(pe.encode(torch.arange(24).view(2, 3, 4).transpose(0, 2)), pe.table(24).view(2, 3, 4, 6).transpose(0, 2))
    assert pe.encode(torch.zeros(0, 3)).shape == (0, 3, 6)


@pytest.mark.parametrize("dim", [16, 15])
def test_presets_match_their_libraries(dim):
    from diffusers.models.embeddings import get_timestep_embedding
    from transformers.models.distilbert.modeling_distilbert import create_sinusoidal_embeddings
    from transformers.models.m2m_100.modeling_m2m_100 import M2M100SinusoidalPositionalEmbedding
    from transformers.models.marian.modeling_marian import MarianSinusoidalPositionalEmbedding
    from transformers.models.musicgen.modeling_musicgen import MusicgenSinusoidalPositionalEmbedding
    from transformers.models.whisper.modeling_whisper import sinusoids

    create_sinusoidal_embeddings(50, dim, paper := torch.empty(50, dim))
    tables = {
        "paper": paper,
        "marian": MarianSinusoidalPositionalEmbedding(50, dim).create_weight(),
        "fairseq": M2M100SinusoidalPositionalEmbedding(50, dim, padding_idx=1)(torch.full((1, 50), 7))[0],
        "musicgen": MusicgenSinusoidalPositionalEmbedding.get_embedding(50, dim),
    } | ({} if dim % 2 else {"whisper": sinusoids(50, dim)})
    for name, table in tables.items():
        close(Sinusoidal.preset(name, dim).table(50), table, drift(range(50)))
    steps = torch.rand(20) * 1000
    theirs = get_timestep_embedding(steps, dim, flip_sin_to_cos=True, downscale_freq_shift=0)
    close(Sinusoidal.preset("diffusers_unet", dim).encode(steps), theirs, drift(steps))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Sinusoidal(0), "dim must be at least 1"),
        (lambda: Sinusoidal(10**9), "at most 65,536"),
        (lambda: Sinusoidal(4.0), "dim must be an integer"),
        (lambda: Sinusoidal(4, base=0), "base must be above 0"),
        (lambda: Sinusoidal(4, base=float("nan")), "base must be finite"),
        (lambda: Sinusoidal(4, base=1e-30), r"limit of 2\^30"),
        (lambda: Sinusoidal(4, layout="half"), "choose from interleaved, sin_cos, cos_sin"),
        (lambda: Sinusoidal(4, dropout=2), "probability"),
        (lambda: Sinusoidal(2, freq_shift=1), "freq_shift=1"),
        (lambda: Sinusoidal.preset("bert", 4), "choose from paper"),
        (lambda: Sinusoidal.preset("whisper", 5), "no odd width"),
        (lambda: Sinusoidal(4).table(10**12), r"limit of 2\^36"),
        (lambda: Sinusoidal(4).table(-1), "length must be at least 0"),
        (lambda: Sinusoidal(4).table(3, dtype=torch.int64), "dtype must be"),
        (lambda: Sinusoidal(4, seq_dim=-1)(torch.zeros(3, 4)), "seq_dim=-1"),
    ],
)
def test_wrong_options(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.pretrained
def test_whisper_tiny():
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download("openai/whisper-tiny", "model.safetensors"), "pt") as file:
        stored = file.get_tensor("model.encoder.embed_positions.weight")
    close(Sinusoidal.preset("whisper", 384).table(1500), stored, 2.5e-4)

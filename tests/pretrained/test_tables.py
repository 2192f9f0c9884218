import pytest
import torch
from transformers.models.m2m_100.modeling_m2m_100 import M2M100SinusoidalPositionalEmbedding
from transformers.models.marian.modeling_marian import MarianSinusoidalPositionalEmbedding
from transformers.models.musicgen.modeling_musicgen import MusicgenSinusoidalPositionalEmbedding
from transformers.models.whisper.modeling_whisper import sinusoids

from posenc import Sinusoidal
from posenc.pretrained import identify
from posenc.pretrained.describe.tables import first_untrained

PEERS = {
    "whisper": lambda: sinusoids(1500, 64),
    "marian": lambda: MarianSinusoidalPositionalEmbedding(300, 63).create_weight(),
    "fairseq": lambda: M2M100SinusoidalPositionalEmbedding.get_embedding(300, 64, padding_idx=1),
    "musicgen": lambda: MusicgenSinusoidalPositionalEmbedding.get_embedding(300, 64),
    "paper": lambda: Sinusoidal(65).table(300)[None],
    "diffusers_unet": lambda: Sinusoidal.preset("diffusers_unet", 64).table(300),
}


@pytest.mark.parametrize(("rounding", "most"), [("float32", 2e-4), ("float16", 4e-4), ("bfloat16", 2.1e-3)])
@pytest.mark.parametrize("convention", PEERS)
def test_names_the_convention_and_the_rounding(convention, rounding, most):
    found = identify(PEERS[convention]().to(getattr(torch, rounding)).float())
    assert (found.convention, found.rounding, found.base, found.start) == (convention, rounding, 10000, 0)
    assert 0 < found.residual < most


@pytest.mark.parametrize("base", [100.0, 2500.0, 1e6])
@pytest.mark.parametrize("convention", ["paper", "marian", "whisper"])
def test_finds_another_base(convention, base):
    found = identify(Sinusoidal.preset(convention, 32, base=base).table(200))
    assert (found.convention, found.base) == (convention, base)


def test_finds_a_base_of_five_digits():
    assert identify(Sinusoidal(32, base=32768).table(200)).base == 32768


def test_finds_a_table_that_starts_after_the_padding():
    assert str(identify(Sinusoidal.preset("fairseq", 32).table(50))).startswith("fairseq from position 2, rounded")


def test_a_learned_table_is_not_taken_for_a_formula():
    exact = Sinusoidal(32).table(100)
    exact[70, 5] += 0.02
    assert str(identify(exact)) == "learned, within 0.02 of paper"
    for table in (torch.randn(100, 32), torch.zeros(100, 32), torch.ones(4, 4)):
        assert str(identify(table)) == "learned"


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (torch.zeros(8), "must be"),
        (torch.zeros(2, 8), "at least 4"),
        (torch.full((8, 8), torch.nan), "NaN"),
        (torch.zeros(8, 8, dtype=torch.long), "dtype"),
    ],
)
def test_bad_tables(table, message):
    with pytest.raises((ValueError, TypeError), match=message):
        identify(table)


def test_a_slip_with_cosines_first_is_not_excused_by_a_far_start():
    angles = torch.arange(10.0)[:, None] / 10000 ** (2 * torch.arange(32) / 32)
    found = identify(torch.where(torch.arange(32) % 2 == 0, angles.cos(), angles.sin()))
    assert "sin(p / 10000^((4k+2)/d)) and cos(p / 10000^(4k/d))" in found.formula


def test_untrained_rows():
    smooth, noise = torch.randn(200, 256).cumsum(0), torch.randn(100, 256)
    assert first_untrained(smooth) is None
    assert first_untrained(torch.cat((smooth, noise))) == 200
    assert first_untrained(torch.cat((smooth, torch.zeros(20, 256)))) == 200
    assert first_untrained(torch.cat((smooth, noise[:2]))) is None  # the last rows of trained tables are often odd
    assert first_untrained(noise) == 0


@pytest.mark.parametrize("start", [1, -7, 4999])
@pytest.mark.parametrize(("convention", "base"), [("paper", 10000), ("whisper", 10000), ("diffusers_unet", 5000)])
def test_finds_the_start_under_any_batch_axis(convention, base, start):
    table = Sinusoidal.preset(convention, 32, base=base, start=start).table(60)
    for stored in (table, table[None], table[:, None]):
        found = identify(stored)
        assert (found.convention, found.base, found.start) == (convention, base, start)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("angle", "formula"),
    [
        (lambda p, c: p / 10000 ** (2 * (c - c % 2) / 32), "sin(p / 10000^(4k/d)) and cos(p / 10000^(4k/d))"),
        (lambda p, c: p / 10000 ** (2 * c / 32), "sin(p / 10000^(4k/d)) and cos(p / 10000^((4k+2)/d))"),
        (lambda p, c: (p + 1) / 500 ** (2 * c / 32), "sin(p / 500^(4k/d)) and cos(p / 500^((4k+2)/d))"),
        (lambda p, c: p / 10000 ** (2 * (c // 2) // 32), "sin(p / 10000^(2k//d))"),
        (lambda p, c: p * 10000 ** (2 * (c // 2) / 32), "sin(p / 10000^(-2k/d))"),
        (lambda p, c: p / 10000 ** (c / 32), "sin(p / 10000^(2k/d)) and cos(p / 10000^((2k+1)/d))"),
    ],
)
def test_names_the_slip_in_wrong_frequencies(angle, formula, dtype):
    channels = torch.arange(32)
    angles = angle(torch.arange(100.0)[:, None], channels)
    found = identify(torch.where(channels % 2 == 0, angles.sin(), angles.cos()).to(dtype))
    assert (found.convention, found.nearest) == ("wrong_frequencies", "paper")
    assert formula in str(found)

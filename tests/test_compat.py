import math

import pytest
import torch

from posenc import Sinusoidal
from posenc.compat import Positional_Encoding, PositionalEncoding, TableMismatchError, positional_encoding
from tests import oracle
from tests.oracle import close


def float32_table(length, dim, by_power=False, base=10000):
    """As the tutorials make it, by either of their two formulas."""
    index, even = torch.arange(length).float()[:, None], torch.arange(0, dim, 2).float()
    angles = index / base ** (even / dim) if by_power else index * torch.exp(even * (-math.log(base) / dim))
    return torch.stack((angles.sin(), angles.cos()), -1).flatten(1)[None]


def nested(dim=32):
    return torch.nn.ModuleDict({"encoder": torch.nn.Sequential(torch.nn.Identity(), PositionalEncoding(dim, 32))})


def test_three_spellings():
    exact = oracle.sinusoid(range(20), 6)
    close(positional_encoding(20, 6), exact)
    for module in (PositionalEncoding(6, max_len=10), Positional_Encoding(seq_len=10, d_model=6)):
        close(module.pe, exact[None, :10])
        close(module(torch.ones(2, 20, 6)), 1 + exact.expand(2, 20, 6))
        assert module.half().pe.dtype == torch.float16
        assert not module.state_dict()


@pytest.mark.parametrize("length", [1, 16, 100_000])
@pytest.mark.parametrize("by_power", [False, True])
def test_old_checkpoints_load(length, by_power):
    table = float32_table(length, 32, by_power)
    for stored in (table, table[0], table.double(), table.half(), table.bfloat16(), table.half().bfloat16().float()):
        state = {"encoder.1.pe": stored}
        assert nested().load_state_dict(state, strict=True) == ([], [])
        assert list(state) == ["encoder.1.pe"]


@pytest.mark.parametrize("strict", [True, False])
def test_another_table_is_refused(strict):
    table = float32_table(50, 32)
    nudged, broken = table.clone(), table.clone()
    nudged[0, 7, 3] += 1e-4
    broken[0, 49, 0] = math.nan
    for stored in (
        nudged,
        broken,
        table * 0,
        float32_table(50, 32, base=10001),
        Sinusoidal.preset("marian", 32).table(50),
    ):
        with pytest.raises(TableMismatchError, match="'encoder.1.pe'.*not the sinusoid"):
            nested().load_state_dict({"encoder.1.pe": stored}, strict=strict)
    with pytest.raises(TableMismatchError, match="check d_model"):
        nested(16).load_state_dict({"encoder.1.pe": table}, strict=strict)


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: nested().load_state_dict({"encoder.1.pe": float32_table(50, 32).transpose(0, 1)}),
        lambda: PositionalEncoding(32, 0.1),
        lambda: PositionalEncoding(32, 0, 5000),
        lambda: PositionalEncoding(32, 5000, 0.1),
        lambda: PositionalEncoding(32, 0.1, max_len=100),
        lambda: PositionalEncoding(d_model=32, dropout=0.1),
        lambda: Positional_Encoding(100, 32, dropout=0.1),
    ],
)
def test_an_axis_that_could_be_either_is_asked_for(attempt):
    with pytest.raises(
        ValueError, match=r"x.size\(1\)\]` pass batch_first=True.*x.size\(0\)\]` pass batch_first=False"
    ):
        attempt()


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda **axis: PositionalEncoding(6, 0.25, 10, **axis),
        lambda **axis: PositionalEncoding(6, 10, 0.25, **axis),
        lambda **axis: PositionalEncoding(6, 0.25, max_len=10, **axis),
        lambda **axis: PositionalEncoding(dropout=0.25, max_len=10, d_model=6, **axis),
        lambda **axis: Positional_Encoding(10, 6, 0.25, **axis),
    ],
)
def test_the_dropout_spellings(make, batch_first):
    module, table = make(batch_first=batch_first), float32_table(10, 6)
    module.load_state_dict({"pe": table.transpose(0, 1)})
    module.load_state_dict({"pe": table})
    table = table if batch_first else table.transpose(0, 1)
    close(module.pe, table, 1e-6)
    x = torch.full((10, 10, 6), 5.0)
    close(module.eval()(x), x + table, 2e-6)
    dropped = module.train()(x)
    assert 100 < (dropped == 0).sum() < 200
    close(dropped, (x + table) / 0.75 * (dropped != 0), 4e-6)

"""Caches in which the queries are not the last of the keys."""

import pytest
import torch

import posenc
from tests.attention.dense import build, dense, schemes
from tests.oracle import close
from tests.schemes import CALLABLE, SCHEMES, call, width


def column(*values):
    return torch.tensor(values, dtype=torch.float32).view(1, 1, -1, 1)


def test_a_ring(device):
    pe, slots = posenc.ALiBi(1, slopes=[0.5]), torch.tensor([4, 5, 2, 3])
    out = pe.attend(
        column(0), column(0, 0, 0, 0), column(4, 5, 2, 3), slots, q_positions=torch.tensor([5]), causal=True
    )
    close(out.flatten(), [4.0846], 5e-5)


def test_a_preallocated_cache(device):
    pe = posenc.T5Bias(1, bidirectional=False)
    pe.weight.data.zero_()[0] = 1
    out = pe.attend(column(0), column(0, 0, 0, 0), column(0, 1, 9, 9), q_positions=torch.tensor([1]), causal=True)
    close(out.flatten(), [0.7311], 5e-5)


@schemes
def test_rows_that_are_filled_to_different_lengths(name, device):
    pe, (k, v), filled = build(name, 2), torch.randn(2, 3, 2, 9, 4, dtype=torch.float64), [1, 9, 4]
    q = torch.randn(3, 2, 1, 4, dtype=torch.float64)
    out = pe.attend(q, k, v, q_positions=torch.tensor(filled)[:, None] - 1, causal=True)
    for row, count in enumerate(filled):
        close(out[row], dense(pe, q[row, None], k[row, None, :, :count], v[row, None, :, :count])[0], 1e-12)


@schemes
def test_a_query_is_in_the_document_of_its_own_key(name, device):
    pe, (k, v) = build(name, 2), torch.randn(2, 1, 2, 6, 4, dtype=torch.float64)
    documents = torch.tensor([[7, 7, 7, 9, 9, 9]])
    cases = [([0, 1, 2, 3, 4, 5], [1, 4], [7, 9]), ([0, 1, 2, 0, 1, 2], [1, 2], [9, 9])]  # the last keys come first
    for positions, q_positions, own in cases:
        options = {
            "positions": torch.tensor(positions),
            "q_positions": torch.tensor(q_positions),
            "documents": documents,
        }
        expected = dense(pe, k[:, :, :2], k, v, q_documents=torch.tensor([own]), **options)
        close(pe.attend(k[:, :, :2], k, v, **options), expected, 1e-12)


@pytest.mark.parametrize("name", CALLABLE)
def test_an_offset_for_each_row(name, backend):
    pe, offsets = SCHEMES[name](), [0, 4, 2]
    x = torch.randn(3, 4, width(pe))
    out = call(pe, x, offset=torch.tensor(offsets))
    for row, offset in enumerate(offsets):
        close(out[row], call(pe, x[row, None], offset=offset)[0])
    with pytest.raises(ValueError, match="offset"):
        call(pe, x, offset=torch.tensor([0, 5]))


def test_an_offset_for_each_map(device):
    pe, x = posenc.SinusoidalGrid(8), torch.randn(2, 3, 2, 8)
    out = pe(x, offset=torch.tensor([0, 5]))
    close(out, torch.cat([pe(x[:1]), pe(x[1:], offset=5)]))

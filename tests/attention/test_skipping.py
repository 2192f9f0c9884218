"""ALiBi leaves out only keys that cannot change the result."""

import math

import pytest
import torch

import posenc
from posenc._ops.attention import coalesce, plan, skip
from tests.attention.dense import dense
from tests.oracle import close

LENGTH = 400
ALIBI = posenc.ALiBi(2, slopes=[1.0, 0.5])


@pytest.fixture
def share_read(monkeypatch, plans):
    """A function that gives the share of all scores that the last call computed."""
    monkeypatch.setattr(plan, "CPU_QUERIES", 16)
    monkeypatch.setattr(skip, "FEWEST_KEYS", 0)
    monkeypatch.setattr(coalesce, "BLOCK_OVERHEAD", 10)
    return lambda: sum(math.prod(block.shape) for block in plans[-1]) / (2 * LENGTH**2)


def inputs():
    return [torch.randn(1, 2, LENGTH, 8) for _ in range(3)]


def results(attend, qkv, dtype, **options):
    given = [x.detach().to(dtype).requires_grad_() for x in qkv]
    out = attend(*given, **options)
    return out, *torch.autograd.grad(out, given, torch.arange(out.numel()).view(out.shape).sin().to(dtype))


def check(qkv, **options):
    ours = results(ALIBI.attend, qkv, torch.float32, **options)
    expected = results(lambda *a, **k: dense(ALIBI, *a, **k), qkv, torch.float64, **options)
    for found, wanted in zip(ours, expected, strict=True):
        close(found, wanted, 1e-4 * (1 + wanted.detach().abs().amax(-1, keepdim=True)))
    return ours[0]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("positions", [None, 2 * torch.arange(LENGTH)])
def test_far_keys_are_skipped(causal, positions, share_read):
    check(inputs(), causal=causal, positions=positions)
    assert share_read() < (0.2 if causal else 0.4)


def test_a_far_key_that_dominates(share_read):
    q, k, v = inputs()
    q[:, :, -1], k[:, :, 0] = 13, 13  # a score of 478, against a bias of −399
    close(check([q, k, v], causal=True)[:, :, -1], v[:, :, 0])
    assert share_read() < 0.5


def test_a_far_value_that_dominates(share_read):
    q, k, v = (torch.zeros(1, 2, LENGTH, 8) + x for x in (0, 1, 1))
    v[:, 1, 0] = math.exp(41)
    expected = dense(ALIBI, q.double(), k.double(), v.double(), causal=True)
    assert expected[0, 1, 80, 0] > 2
    close(ALIBI.attend(q, k, v, causal=True), expected, 1e-5 * expected)


@pytest.mark.parametrize("hidden_by", ["mask", "full mask", "documents", "q_positions", "bias"])
def test_near_keys_that_are_hidden(hidden_by, share_read):
    index = torch.arange(LENGTH)[None]
    options = {
        "mask": {"mask": index < 10},
        "full mask": {"mask": (index.T - index > 100)[None, None]},
        "documents": {"documents": index // 10, "q_documents": 0 * index},
        "q_positions": {"q_positions": index + 200},
        "bias": {"bias": torch.where(index < 10, 0.0, -math.inf)},
    }[hidden_by]
    assert check(inputs(), causal=True, **options)[:, :, -1].abs().min() > 0


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("tensor", range(3))
def test_what_is_not_finite_spreads_as_without_skipping(tensor, value, share_read, monkeypatch):
    qkv = inputs()
    qkv[tensor][0, 0, 0 if tensor else -1, 0] = value
    ours = ALIBI.attend(*qkv, causal=True)
    assert not ours[0, 0, -40:].isfinite().all()
    monkeypatch.setattr(skip, "FEWEST_KEYS", 10**9)
    torch.testing.assert_close(ours, ALIBI.attend(*qkv, causal=True), equal_nan=True)


def test_far_keys_are_not_bounded_by_the_near_ones(share_read):
    q, k, v = (x.double() for x in inputs())
    far = posenc.functional.Far(4, lambda x, positions, side: x * 5)
    distances = torch.arange(LENGTH) - torch.arange(LENGTH)[:, None]
    scores = q @ k.mT / 8**0.5 * torch.where(distances.abs() >= 4, 25, 1) + ALIBI.at(distances, torch.float64)
    expected = scores.masked_fill(distances > 0, -math.inf).softmax(-1) @ v
    close(posenc.functional.attend(q, k, v, bias=ALIBI.at, far=far, causal=True), expected, 1e-10)

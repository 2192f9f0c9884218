"""What a card would be asked to do, seen on the meta device."""

import types

import pytest
import torch
from torch.nn.attention.bias import CausalBias

import posenc
from posenc._ops.attention import plan, randomness
from posenc._ops.attention.kernels import sdpa
from tests.attention.dense import dense
from tests.oracle import close


@pytest.fixture
def calls(monkeypatch):
    """The q, k and bias of each call of SDPA."""
    found, original = [], sdpa.scaled_dot_product_attention

    def record(q, k, v, bias, *arguments, **options):
        found.append((q, k, bias))
        return original(q, k, v, bias, *arguments, **options)

    monkeypatch.setattr(sdpa, "scaled_dot_product_attention", record)
    return found


def empty(*shape):
    return torch.empty(*shape, 128, dtype=torch.bfloat16, device="meta")


@pytest.mark.parametrize("queries", [1, 4096])
@pytest.mark.parametrize("pe", [posenc.Encoding(), posenc.ALiBi(32)])
def test_grouped_keys_are_not_copied(pe, queries, calls):
    k, mask = empty(4, 8, 4096), torch.empty(4, 4096, dtype=torch.bool, device="meta")
    assert pe.attend(empty(4, 32, queries), k, k, causal=True, mask=mask).shape == (4, 32, queries, 128)
    assert calls
    for q, given, _ in calls:
        assert q.shape[1] == given.shape[1] == 8
        assert given is k or given._base is k


@pytest.mark.parametrize("batch", [1, 64])
def test_few_calls_of_few_shapes_in_bounded_memory(batch, calls):
    q = empty(batch, 8, 16384)
    posenc.ALiBi(8).attend(q, q, q, causal=True)
    assert 1 < len(calls) <= 16
    assert len({bias.shape for _, _, bias in calls}) <= plan.ACCELERATOR_SHAPES
    assert max(bias.nbytes for _, _, bias in calls) <= plan.ACCELERATOR_BYTES


def test_chunked_prefill_needs_no_mask(calls, monkeypatch):
    monkeypatch.setattr(sdpa, "_has_flash_kernel", lambda call: True)
    pe, (q, k, v) = posenc.Encoding(), torch.randn(3, 1, 2, 40, 4, dtype=torch.float64)
    close(pe.attend(q[:, :, 10:], k, v, causal=True), dense(pe, q[:, :, 10:], k, v, causal=True), 1e-12)
    assert [type(bias) for _, _, bias in calls] == [CausalBias]


def test_random_state_on_a_device_with_only_the_common_functions(monkeypatch):
    """As MPS, which has no `device` context."""
    mps, held = torch.device("mps"), [1]
    module = types.SimpleNamespace(get_rng_state=lambda _: held[-1], set_rng_state=lambda state, _: held.append(state))
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    states = randomness.current(mps)
    held.append(2)
    with randomness.drawing_from(states, mps):
        assert held[-1] == 1
    assert held[-1] == 2

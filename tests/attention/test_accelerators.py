"""What a card would be asked to do, seen on the meta device."""

import types

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import posenc
from posenc._ops import angles, reference, table_cache
from posenc._ops.attention import plan, randomness
from posenc._ops.attention.kernels import matmuls, sdpa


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


def test_chunked_prefill_needs_no_mask_even_in_a_dispatch_mode(calls, monkeypatch):
    monkeypatch.setattr(sdpa, "_has_flash_kernel", lambda call: True)
    q, k = empty(1, 8, 512), empty(1, 8, 4096)
    with FlopCounterMode(display=False) as counter:
        assert posenc.Encoding().attend(q, k, k, causal=True).shape == q.shape
    assert list(counter.get_flop_counts()["Global"]) == [torch.ops.aten._scaled_dot_product_flash_attention]
    assert not calls


def test_grouped_heads_that_flash_cannot_serve_go_to_the_efficient_kernel(calls, monkeypatch):
    monkeypatch.setattr(sdpa, "_is_on_cuda", lambda call: True)
    k = empty(1, 2, 4096)
    posenc.Encoding().attend(empty(1, 8, 4096), k, k, causal=True)
    assert [(q.shape[1], given is k) for q, given, _ in calls] == [(2, True)] * 4


def test_a_bias_keeps_off_cudnn_unless_the_caller_asks_for_it(monkeypatch):
    seen, is_enabled = [], torch.backends.cuda.cudnn_sdp_enabled
    monkeypatch.setattr(sdpa, "_is_on_cuda", lambda call: True)
    monkeypatch.setattr(sdpa, "scaled_dot_product_attention", lambda q, *_, **__: seen.append(is_enabled()) or q)
    q, k = empty(1, 8, 1), empty(1, 8, 77)
    posenc.ALiBi(8).attend(q, k, k, causal=True)
    posenc.Encoding().attend(q, k, k, causal=True)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        posenc.ALiBi(8).attend(q, k, k, causal=True)
    assert seen == [False, True, True]
    assert is_enabled()


@pytest.mark.skipif(torch.__version__ < "2.8", reason="it has no such tag")
def test_the_compiled_operators_stay_out_of_cuda_graphs():
    for operator in (torch.ops.posenc.attend, torch.ops.posenc.attend_backward):
        assert torch.Tag.cudagraph_unsafe in operator.default.tags


@pytest.mark.parametrize("has_wide_product", [True, False])
def test_capped_blocks_convert_their_keys_at_most_once(has_wide_product, monkeypatch):
    monkeypatch.setattr(matmuls, "_has_wide_product", lambda *_: has_wide_product)
    seen, original = [], matmuls.masked_scores
    monkeypatch.setattr(matmuls, "masked_scores", lambda call: seen.append(call.k.dtype) or original(call))
    monkeypatch.setattr(torch, "bmm", lambda a, b, out_dtype: (a @ b).to(out_dtype))
    q = empty(1, 8, 4096).requires_grad_()
    posenc.ReRoPE(posenc.Rotary(128), window=512).attend(q, q, q, causal=True).sum().backward()
    assert len(seen) > 4
    assert set(seen) == {torch.bfloat16 if has_wide_product else torch.float32}


def test_gradients_of_the_wide_product(monkeypatch):
    monkeypatch.setattr(torch, "bmm", lambda a, b, out_dtype: a @ b)
    q, k = (torch.randn(2, length, 4, dtype=torch.float64, requires_grad=True) for length in (3, 5))
    assert torch.autograd.gradcheck(matmuls._WideProduct.apply, (q, k))


@pytest.mark.parametrize("positions", [None, torch.tensor([5, 2**40]), torch.tensor([0.5, 1e6])])
def test_angles_on_a_device_whose_products_do_not_wrap(positions, monkeypatch):
    pe, rope, x = posenc.Sinusoidal(8), posenc.Rotary(8), torch.ones(2, 8)
    expected, answers = (pe(x, positions), *rope.cos_sin(torch.arange(2))), []

    def wraps(_):
        answers.append(bool(answers and not answers[-1]))  # no for the device, and then yes for the CPU
        return answers[-1]

    monkeypatch.setattr(angles, "wraps", wraps)
    monkeypatch.setattr(reference, "wraps", lambda _: False)
    posenc.clear_tables()
    with posenc.use_backend("reference"):
        found = pe(x, positions), *rope.cos_sin(torch.arange(2))
    torch.testing.assert_close(found, expected, rtol=0, atol=5e-7)


@pytest.mark.parametrize("is_sound", [True, False])
def test_the_trial_of_wrapping_finds_products_that_saturate(is_sound, monkeypatch):
    class Saturating(torch.Tensor):
        def __mul__(self, other):
            return (self.double().mul(other.double())).clamp(-(2.0**62), 2.0**62).long()

    monkeypatch.setattr(angles, "_wrapping", {})
    if not is_sound:
        monkeypatch.setattr(torch.Tensor, "to", lambda x, _: x.as_subclass(Saturating))
    assert angles._wraps_on(torch.device("cpu")) == is_sound


def test_a_capture_reads_the_table_of_any_stream(monkeypatch):
    monkeypatch.setattr(table_cache, "_captured", {})
    monkeypatch.setattr(table_cache, "_place", lambda x: "a side stream")
    table = table_cache.store("warmed up", empty(1), 4, lambda: empty(1))
    assert table_cache._find_for_capture("warmed up", torch.device("meta")) is table
    assert table_cache._find_for_capture("warmed up", torch.device("cpu")) is None
    assert [x is table for x in table_cache._captured.values()] == [True]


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

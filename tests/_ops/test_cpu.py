"""The C kernels against the plain expressions. `make test-sanitizers` runs this under ASan and UBSan."""

import math
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import posenc
from posenc import functional
from posenc._ops import reference
from posenc._ops.angles import Angles
from tests.conftest import BACKENDS
from tests.oracle import close
from tests.processes import python
from tests.schemes import FLOATS

pytestmark = pytest.mark.skipif("cpu" not in BACKENDS, reason="POSENC_TEST_BACKENDS leaves the C kernels out")
examples = settings(max_examples=int(os.environ.get("POSENC_TEST_EXAMPLES", 250)))
EXTREMES = [0, 2**31, -(2**31), 2**53 + 1, 2**63 - 1, -(2**63)]


@pytest.fixture(autouse=True)
def _cpu_backend():
    threads = torch.get_num_threads()
    with posenc.use_backend("cpu"):
        yield
    torch.set_num_threads(threads)


@st.composite
def tensors(draw, shape, dtype):
    """In storage with nothing to spare, so that a stray access is out of bounds."""
    strides = list(torch.empty_permuted(shape, draw(st.permutations(range(len(shape))))).stride())
    kind = draw(st.sampled_from(["contiguous", "permuted", "any"]))
    if kind != "permuted":
        strides = list(torch.empty(shape).stride())
    if kind == "any":  # zero and overlapping too
        strides = [draw(st.sampled_from([0, 1, 3, stride, 2 * stride + 1])) for stride in strides]
    first = draw(st.integers(0, 3))
    size = first + 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides, strict=True))
    storage = torch.randn(size, generator=torch.Generator().manual_seed(draw(st.integers(0, 99)))).to(dtype)
    for value in draw(st.lists(st.sampled_from([math.nan, math.inf, -math.inf, 1e-7, -0.0]), max_size=2)):
        storage[draw(st.integers(0, size - 1))] = value
    return storage.as_strided(shape, strides, first)


@st.composite
def calls(draw, width, axes=1):
    lead = draw(st.lists(st.sampled_from([1, 2, 3, 2, 3, 0]), max_size=3))
    seq_dim, length = draw(st.integers(0, len(lead))), draw(st.sampled_from([1, 2, 17, 70, 0]))
    x = draw(tensors([*lead[:seq_dim], length, *lead[seq_dim:], width], draw(st.sampled_from(FLOATS))))
    shape = (draw(st.sampled_from([1, lead[0] if lead else 1])), length, axes)
    positions = torch.arange(math.prod(shape)).view(shape) * draw(st.sampled_from([1, -1, 7919]))
    positions = positions + draw(st.sampled_from(EXTREMES))
    if draw(st.booleans()):
        positions = positions.to(draw(st.sampled_from(FLOATS[2:]))) * 0.37
        positions.view(-1)[:1] = draw(st.sampled_from([0.5, math.nan, math.inf, 1e30]))
    torch.set_num_threads(draw(st.integers(1, 3)))
    offset = draw(st.sampled_from([0, -5, 2**31, 2**61]))
    return x, positions if axes > 1 or draw(st.booleans()) else None, offset, seq_dim


def agree(out, exact, like):
    assert (out.shape, out.dtype) == (like.shape, like.dtype)
    rounding, arithmetic = torch.finfo(out.dtype).eps / 2, 1e-13 if out.dtype == torch.float64 else 3e-6
    torch.testing.assert_close(out.double(), exact, rtol=rounding, atol=arithmetic, equal_nan=True)


@examples
@given(st.data(), st.integers(1, 70) | st.just(600), st.sampled_from(["interleaved", "sin_cos", "cos_sin"]))
def test_sinusoid(data, dim, layout):
    x, positions, offset, seq_dim = data.draw(calls(dim))
    waves = functional.Waves(dim, layout=layout, odd=data.draw(st.sampled_from(["truncate", "pad"])))
    scale, at = data.draw(st.sampled_from([1.0, -2.5])), None if positions is None else positions[..., 0]
    table = reference.sinusoid(
        Angles(waves.turns.master, positions, offset, 1), x.shape[seq_dim], dim, layout, torch.float64
    )
    out = functional.add_sinusoid(x, waves, at, offset=offset, input_scale=scale, seq_dim=seq_dim)
    agree(out, x.double() * scale + reference.align(table, x.ndim, seq_dim), x)
    if at is not None:
        agree(functional.sinusoid(at, waves, offset=offset, dtype=x.dtype), table, table.to(x.dtype))


@examples
@given(st.data(), st.integers(1, 35) | st.just(64), st.sampled_from([0, 0, 1, 9]), st.integers(1, 3), st.booleans())
def test_rotation(data, pairs, spare, axes, interleaved):
    q, positions, offset, seq_dim = data.draw(calls(2 * pairs + spare, axes))
    k = data.draw(tensors([1 if 1 < d < q.ndim - 1 and d != seq_dim else n for d, n in enumerate(q.shape)], q.dtype))
    matrix = torch.rand(axes, pairs, generator=torch.Generator().manual_seed(pairs)) + 0.1
    frequencies = functional.Frequencies(matrix, gain=data.draw(st.sampled_from([1.0, 1.3])))
    angles = Angles(frequencies.turns.master, positions, offset, frequencies.gain)
    cos, sin = reference.cos_sin(angles, q.shape[seq_dim], torch.float64)
    options = {"layout": "interleaved" if interleaved else "half", "seq_dim": seq_dim}
    outs = functional.rotary((q, k), frequencies, positions, offset=offset, **options)
    written = functional.rotary(
        (q.contiguous().clone(),), frequencies, positions, offset=offset, inplace=True, **options
    )
    for x, out in zip((q, k, q, q), (*outs, *written, functional.rotate(q, cos, sin, **options)), strict=True):
        exact = reference.rotate(x.double(), cos, sin, interleaved, seq_dim)
        # An infinity times sin π is NaN or either infinity, by the last bit of the sine.
        zeroed = [wave.masked_fill(wave.abs() < 1e-15, 0) for wave in (cos, sin)]
        is_either = reference.rotate(x.double(), *zeroed, interleaved, seq_dim).isnan() & exact.isinf()
        assert not out[is_either].isfinite().any()
        agree(out.masked_fill(is_either, 0), exact.masked_fill(is_either, 0), x)


@examples
@given(st.data(), st.integers(1, 35) | st.just(64), st.sampled_from([0, 0, 1, 9, 48]), st.booleans(), st.booleans())
def test_scores_of_shifted_keys(data, pairs, spare, interleaved, inverse):
    batch, heads, group = (data.draw(st.integers(1, 3)) for _ in range(3))
    length, width = data.draw(st.sampled_from([1, 2, 17, 300])), 2 * pairs + spare
    k = data.draw(tensors([batch, heads, length, width], data.draw(st.sampled_from(FLOATS))))
    k = k if k.isfinite().all() else k.nan_to_num(0, 0, 0)
    q, deltas = (
        torch.randn(batch, heads, group, width),
        torch.randint(-99, 99, (data.draw(st.sampled_from([1, batch])), length)),
    )
    deltas = deltas / 3 if data.draw(st.booleans()) else deltas
    torch.set_num_threads(data.draw(st.integers(1, 3)))
    frequencies = functional.Frequencies.from_base(2 * pairs)
    cos, sin = reference.cos_sin(Angles(frequencies.turns.master, deltas[..., None], 0, 1), length, torch.float64)
    expected = q.double() @ reference.rotate(k.double(), cos, -sin if inverse else sin, interleaved, 2).mT
    options = {"layout": "interleaved" if interleaved else "half", "direction": -1 if inverse else 1}
    close(functional.shifted_scores(q, k, frequencies, deltas, **options), expected, 2e-6 * width)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_sixteen_bit_value_rounds_as_in_torch(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    x, ones = torch.stack((values, torch.zeros_like(values)), -1).view(-1, 32), torch.ones(4096, 16)
    for factor in (1.0, 1.5, 0.3, 1.0004, 1e-5):
        out = functional.rotate(x, ones * factor, ones * 0, layout="interleaved")[:, ::2].flatten()
        torch.testing.assert_close(out, (values.float() * factor).to(dtype), rtol=0, atol=0, equal_nan=True)
    all_bits_set = torch.full((4096, 16), -1, dtype=torch.int32).view(torch.float32)
    assert functional.rotate(x, all_bits_set, all_bits_set).isnan().all()


def test_bits_depend_on_neither_threads_nor_offset():
    pe, rope, x = posenc.Sinusoidal(256), posenc.Rotary(256), torch.randn(5, 300, 256)
    torch.set_num_threads(1)
    expected = pe(x), rope(x)
    torch.set_num_threads(3)
    for module, whole in zip((pe, rope), expected, strict=True):
        assert torch.equal(module(x), whole)
        assert torch.equal(module(x[:, 37:], offset=37), whole[:, 37:])
        assert torch.equal(module(x[:, 37:38].repeat(200, 1, 1), torch.tensor([37])), whole[:, 37:38].repeat(200, 1, 1))


def test_tensors_without_plain_memory_do_not_crash():
    pe, freed = posenc.Rotary(8), torch.ones(4, 8)[1:]
    freed.untyped_storage().resize_(0)
    with posenc.use_backend("auto"):
        with pytest.raises(ValueError, match="no memory"):
            pe(freed)
        close(pe(torch._efficientzerotensor(3, 8)), torch.zeros(3, 8), 0)
        close(pe(torch._neg_view(torch.ones(3, 8))), -pe(torch.ones(3, 8)))
        with pytest.raises(RuntimeError):
            pe(torch.ones(3, 8).to_sparse())


def test_a_named_backend_does_not_fall_back():
    pe, x = posenc.Sinusoidal(4), torch.zeros(2, 3, 4)
    for attempt, why in (
        (lambda: pe(x.to("meta")), "tensors on meta"),
        (lambda: torch.func.vmap(pe)(x), "torch.func"),
        (lambda: pe(x, torch.rand(3, requires_grad=True)), "a gradient with respect to positions"),
    ):
        with pytest.raises(RuntimeError, match=f"cpu backend cannot serve {why}"):
            attempt()
    with pytest.raises(ValueError, match="choose from auto, reference, cpu, triton"):
        posenc.set_backend("cuda")


def test_auto_takes_the_kernel(monkeypatch):
    from posenc._ops.engines import cpu

    seen, real = [], cpu.run
    monkeypatch.setattr(cpu, "run", lambda *arguments: seen.append(real(*arguments)))
    q = torch.zeros(1, 2, 3, 4, requires_grad=True)
    with posenc.use_backend("auto"):
        sum(posenc.Rotary(4).rotate(q, q)).sum().backward()
    assert len(seen) == 2  # one call each way for q and k together


@pytest.mark.skipif("POSENC_PORTABLE" in os.environ, reason="this is that run")
@pytest.mark.slow
def test_the_portable_build():
    script = f"import posenc, pytest; print(posenc.backends()[1]); raise SystemExit(pytest.main([{__file__!r}]))"
    assert "C kernels, portable" in python("-c", script, POSENC_PORTABLE="1", POSENC_TEST_EXAMPLES="120")


@pytest.mark.huge
def test_more_than_two_to_the_31_elements():
    x = torch.ones(2, 2**21 + 5, 512, dtype=torch.bfloat16)
    assert x.numel() > 2**31
    for pe in (posenc.Sinusoidal(512), posenc.Rotary(512)):
        assert torch.equal(pe(x)[:, -3:], pe(x[:, :3], offset=2**21 + 2))

"""The Triton kernel against the reference backend: interpreted, or on a card with POSENC_TEST_DEVICE=cuda."""

import json
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import mpmath
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import posenc
from posenc import functional, scaling

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
on_a_card = pytest.mark.skipif(
    not os.environ.get("POSENC_TEST_DEVICE", "").startswith("cuda"), reason="needs a GPU and POSENC_TEST_DEVICE=cuda"
)

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
PAIR_LAYOUTS = ["half", "interleaved"]
WAVE_LAYOUTS = ["interleaved", "sin_cos", "cos_sin"]


@pytest.fixture(autouse=True)
def engine(device, monkeypatch):
    """Every test runs on the kernel, and the interpreter takes the same tiles as a card."""
    with posenc.use_backend("triton"):
        from posenc._ops.engines import triton

        monkeypatch.setattr(triton, "INTERPRETER_TOKENS", 0)
        yield triton


def several(results):
    return [results] if isinstance(results, torch.Tensor) else list(results)


def exactly(call, *xs):
    with posenc.use_backend("reference"):
        return several(call(*(x.detach().double() for x in xs)))


def assert_rounded_once(results, expected, dtype):
    """Within float32's error on values of a few units, and then half a step of a 16-bit type."""
    rtol = torch.finfo(dtype).eps / 2 if dtype.itemsize == 2 else 0
    for result, want in zip(several(results), expected, strict=True):
        assert result.dtype == dtype
        atol = 1e-13 if dtype == torch.float64 else 1.5e-6
        torch.testing.assert_close(result.double(), want, rtol=rtol, atol=atol, equal_nan=True)


def check(call, *xs):
    before = [x.clone() for x in xs]
    assert_rounded_once(call(*xs), exactly(call, *xs), xs[0].dtype)
    assert all(map(torch.equal, xs, before))


def python(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 2e-7), (torch.float64, 1e-9)])
@pytest.mark.parametrize("fraction", [0, 0.3])
def test_waves_are_exact_at_any_position(dtype, bound, fraction):
    positions = torch.cat((torch.tensor([0, 1, -1, 2**24 + 1, 2**31, -(2**31)]), torch.randint(-(2**31), 2**31, (90,))))
    positions = positions.double() + fraction if fraction else positions
    waves = posenc.Sinusoidal(32).encode(positions, dtype=dtype)
    with mpmath.workdps(40):
        angles = [[p * mpmath.power(10000, -k / 16) for k in range(16)] for p in positions.tolist()]
        true = [[float(wave(angle)) for angle in row for wave in (mpmath.sin, mpmath.cos)] for row in angles]
    assert (waves - torch.tensor(true, dtype=torch.float64)).abs().max() <= bound
    assert waves.abs().max() <= 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", PAIR_LAYOUTS)
def test_rotation(dtype, layout):
    rope = posenc.Rotary(128, layout=layout, scaling=scaling.YaRN(4, 64))
    check(partial(rope.rotate, offset=2**31 - 4), *(torch.randn(2, heads, 9, 128).to(dtype) for heads in (5, 2)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", WAVE_LAYOUTS)
def test_add_and_table(dtype, layout):
    pe = posenc.Sinusoidal(144, layout=layout, input_scale=0.7)
    check(partial(pe, offset=2**31), torch.randn(5, 3, 144).to(dtype))
    check(lambda x: pe.table(19, offset=-7, dtype=x.dtype), torch.empty(0, dtype=dtype))


@pytest.mark.parametrize("layout", PAIR_LAYOUTS)
@pytest.mark.parametrize(("width", "rotary_dim"), [(2, 2), (80, 80), (96, 24), (7, 4), (200, 136), (264, 264)])
def test_any_head_width(layout, width, rotary_dim):
    rope = posenc.Rotary(width, layout=layout, rotary_dim=rotary_dim)
    q, k = torch.randn(1, 2, 3, width), torch.randn(1, 1, 3, width)
    check(partial(rope.rotate, offset=5), q, k)
    assert torch.equal(rope(q)[..., rotary_dim:], q[..., rotary_dim:])


@pytest.mark.parametrize("layout", WAVE_LAYOUTS)
@pytest.mark.parametrize("odd", ["truncate", "pad"])
@pytest.mark.parametrize("width", [1, 5, 129])
def test_odd_widths(layout, odd, width):
    pe = posenc.Sinusoidal(width, layout=layout, odd=odd, input_scale=-0.5)
    check(lambda x: (pe(x, offset=3), pe.table(3, dtype=x.dtype)), torch.randn(2, 3, width))


VIEWS = {
    "transposed": lambda: torch.randn(2, 5, 3, 16).transpose(1, 2),
    "part of a fused projection": lambda: torch.randn(2, 5, 3, 3, 16)[:, :, 1].transpose(1, 2),
    "at an odd address": lambda: torch.randn(481)[1:].view(2, 3, 5, 16),
    "rows of odd length": lambda: torch.randn(2, 3, 5, 17)[..., :16],
    "every other channel": lambda: torch.randn(2, 3, 5, 32)[..., ::2],
    "expanded": lambda: torch.randn(2, 1, 5, 16).expand(2, 3, 5, 16),
    "one head": lambda: torch.randn(2, 1, 5, 16),
    "no heads": lambda: torch.randn(2, 5, 16),
    "groups of heads": lambda: torch.randn(2, 2, 3, 5, 16),
    "groups that do not merge": lambda: torch.randn(2, 3, 2, 2, 5, 16).transpose(1, 2),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("rows", [1, 2])
def test_any_strides(view, rows):
    positions, x = torch.randint(10**6, (5, 2 * rows)).T[::2], VIEWS[view]()
    check(lambda q, k: posenc.Rotary(16).rotate(q, k, positions), x, torch.randn(x.shape))
    check(lambda x: posenc.Sinusoidal(16)(x, positions), x)


@pytest.mark.parametrize(
    ("shape", "seq_dim"), [((5, 16), 0), ((5, 2, 16), 0), ((5, 2, 3, 16), 0), ((2, 5, 3, 16), 1), ((5, 2, 3, 2, 16), 0)]
)
def test_any_sequence_axis(shape, seq_dim):
    for positions in None, torch.randint(1000, (2 if len(shape) > 2 else 1, 5)):
        check(partial(posenc.Rotary(16, seq_dim=seq_dim), positions=positions), torch.randn(shape))


def test_keys_shared_by_the_batch():
    check(posenc.Rotary(16).rotate, torch.randn(9, 2, 5, 16), torch.randn(1, 2, 5, 16))


@pytest.mark.parametrize("layout", PAIR_LAYOUTS)
@pytest.mark.parametrize("step", [1, 1.25])
def test_each_row_has_its_own_frequencies(layout, step):
    rope = posenc.Rotary(16, layout=layout, scaling=scaling.DynamicNTK(2, 8))
    positions = torch.arange(5) * step * torch.tensor([[1], [6], [75]])
    check(partial(rope.rotate, positions=positions), torch.randn(3, 2, 5, 16), torch.randn(3, 1, 5, 16))
    check(lambda x: rope.cos_sin(positions, dtype=x.dtype), torch.empty(0))


@pytest.mark.parametrize("layout", PAIR_LAYOUTS)
@pytest.mark.parametrize("kind", [torch.int64, torch.float32, torch.float64])
def test_several_axes(layout, kind):
    rope = posenc.MultiAxisRotary(16, layout=layout, frequencies=torch.randn(3, 8) * 10)
    coordinates = (torch.randn(3, 2, 5, dtype=torch.float64) * 1000).to(kind).permute(1, 2, 0)
    check(partial(rope, positions=coordinates, offset=11), torch.randn(2, 3, 5, 16))
    check(partial(rope, offset=11), torch.randn(5, 16))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_invalid_position_spoils_its_own_token_alone(dtype):
    positions = torch.tensor([0.5, math.nan, -2.25, math.inf, 1e30, 7.0])
    rope, x = posenc.Rotary(16), torch.randn(6, 16).to(dtype)
    check(partial(rope, positions=positions), x)
    assert rope(x, positions).isnan().all(-1).tolist() == [False, True, False, True, True, False]


@pytest.mark.parametrize("layout", PAIR_LAYOUTS)
@pytest.mark.parametrize(("rows", "kind"), [(1, torch.float32), (2, torch.bfloat16), (2, torch.float64)])
def test_ready_tables(layout, rows, kind):
    cos, sin = torch.rand(rows, 5, 24).to(kind)[..., ::2], torch.rand(rows, 5, 12).to(kind)
    check(partial(functional.rotate, cos=cos, sin=sin, layout=layout), torch.randn(2, 3, 5, 32))


@pytest.mark.parametrize("layout", PAIR_LAYOUTS)
def test_in_place_touches_nothing_else(layout):
    rope, fused = posenc.Rotary(24, layout=layout, rotary_dim=12), torch.randn(2, 5, 9, 24)
    expected = fused.double().transpose(1, 2)
    q, k, _ = fused.transpose(1, 2).split((5, 2, 2), 1)
    expected[:, :7] = torch.cat(exactly(partial(rope.rotate, offset=3), q, k), 1)
    rope.rotate(q, k, offset=3, inplace=True)
    assert_rounded_once(fused.transpose(1, 2), [expected], torch.float32)


@pytest.mark.parametrize("layout", PAIR_LAYOUTS)
def test_gradients(layout):
    rope = posenc.Rotary(24, layout=layout, rotary_dim=16, scaling=scaling.YaRN(4, 64))
    positions = torch.randint(10**6, (2, 5))

    def backward(*gradients):
        q, k = (torch.randn_like(gradient).requires_grad_() for gradient in gradients)
        return torch.autograd.grad(rope.rotate(q, k, positions), (q, k), gradients)

    check(backward, torch.randn(2, 5, 3, 24).transpose(1, 2), torch.randn(1).expand(2, 1, 5, 24))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, on infinities
def test_every_16_bit_value_rounds_as_torch_does(dtype, engine, monkeypatch):
    if engine.INTERPRETED:
        monkeypatch.setattr(engine, "INTERPRETER_TOKENS", 1024)
    x = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 64)
    x = torch.cat((x, torch.zeros_like(x)), -1)
    cos = torch.full((len(x), 64), 1.5)  # so that half of the products are ties
    turned = functional.rotate(x, cos, torch.zeros_like(cos))[:, :64]
    torch.testing.assert_close(turned, (x[:, :64].float() * 1.5).to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("axis", range(3))
def test_offsets_past_2_to_the_31(axis):
    strides = [400, 80, 16, 1]
    strides[axis] = 2**29 + 16  # which fits in 32 bits, while four of them do not
    x = torch.empty_strided((5, 5, 5, 16), strides, dtype=torch.float16)  # only the pages touched take memory
    x.copy_(torch.randn(x.shape))
    rope = posenc.Rotary(16)
    expected = exactly(rope, x)
    assert_rounded_once(rope(x), expected, torch.float16)
    assert_rounded_once(rope(x, inplace=True), expected, torch.float16)


def test_threads_do_not_disturb_each_other():
    rope, xs = posenc.Rotary(16), torch.randn(6, 2, 70, 16)
    with ThreadPoolExecutor(3) as pool:
        assert_rounded_once(torch.stack(list(pool.map(rope, xs))), exactly(rope, xs), torch.float32)


def test_freed_storage_is_an_error():
    x = torch.randn(3, 16)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        posenc.Rotary(16)(x)


def test_other_devices_are_refused():
    with pytest.raises(RuntimeError, match="triton backend cannot serve tensors on meta"):
        posenc.Rotary(16)(torch.empty(3, 16, device="meta"))


def test_triton_is_imported_only_when_asked_for_and_says_why_it_cannot_serve():
    script = """
import sys, torch, posenc
posenc.Rotary(4)(torch.ones(2, 4))
assert "triton" not in sys.modules

def reason():
    posenc._ops.backends._load.cache_clear()
    print(posenc.backends()[-1].detail)

sys.modules["triton"] = None
reason()
del sys.modules["triton"]
import triton
version, triton.__version__ = triton.__version__, "3.2.0"
reason()
triton.__version__ = version
reason()
torch.cuda.is_available = lambda: True
reason()
"""
    missing, old, idle, bare = python("-c", script, CUDA_VISIBLE_DEVICES="", CC="no-such-compiler").splitlines()
    assert "Triton 3.2.0 is older than 3.6" in old
    assert "import of triton halted" in missing
    assert "no CUDA device" in idle
    assert "no C compiler" in bare


def decode_step():
    rope, positions = posenc.Rotary(128), torch.randint(10**5, (3, 9))[:, -1:]
    q, k, _ = torch.randn(3, 1, 12, 128, dtype=torch.bfloat16).transpose(1, 2).split((8, 2, 2), 1)
    return partial(rope.rotate, positions=positions), q, k


def test_a_decode_step_is_one_kernel_and_no_other_arithmetic(engine, monkeypatch):
    step, q, k = decode_step()
    step(q, k)
    launches = []
    monkeypatch.setattr(engine.encode, "run", lambda *arguments, **options: launches.append(options["grid"]))
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        step(q, k)
    operations = {event.name[6:] for event in profiler.events() if event.name.startswith("aten::")}
    assert len(launches) == 1
    assert "empty_like" in operations
    assert operations <= {"empty", "empty_like", "empty_strided", "empty_permuted", "unsqueeze", "as_strided", "to"}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    cache = tmp_path_factory.mktemp("triton")
    return json.loads(python(Path(__file__).with_name("compile_triton.py"), TRITON_CACHE_DIR=str(cache)))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
class TestCompiledAheadOfTime:
    @pytest.mark.slow
    def test_every_variant_becomes_a_binary(self, compiled, architecture):
        assert len(compiled[architecture]) == 7
        for kernel in compiled[architecture].values():
            assert kernel["target"].startswith(architecture)
            assert bytes.fromhex(kernel["binary"]) == b"\x7fELF"

    @pytest.mark.parametrize("name", ["half", "interleaved", "add", "ready tables"])
    def test_data_moves_128_bits_at_a_time_and_not_through_shared_memory(self, compiled, architecture, name):
        kernel = compiled[architecture][name]
        moves = {word for word in kernel["instructions"] if word.startswith(("ld.global", "st.global"))}
        assert {"ld.global.v4.b32", "st.global.v4.b32"} <= moves
        assert moves <= {"ld.global.v4.b32", "st.global.v4.b32", "ld.global.v2.b64", "ld.global.b64"}  # b64: a position
        assert kernel["shared"] == 0

    @pytest.mark.parametrize("name", ["half", "interleaved", "add"])
    def test_heads_share_their_angles(self, compiled, architecture, name):
        # A thread has eight pairs in each of four heads, and converts one phase for each angle that it computes.
        instructions = compiled[architecture][name]["instructions"]
        assert instructions["cvt.rn.f32.s64"] == 8
        assert not any(word.startswith(("sin.", "cos.")) for word in instructions)  # which are approximations


def test_no_batch_size_length_or_offset_compiles_again(compiled):
    assert (compiled["calls"], compiled["kernels"]) == (60, 2)  # one rotation and one add


@on_a_card
class TestOnACard:
    def test_a_decode_step_is_one_launch(self):
        step, q, k = decode_step()
        step(q, k)
        torch.cuda.synchronize()
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
            step(q, k)
            torch.cuda.synchronize()
        assert [event.name for event in profiler.events() if event.device_type.name == "CUDA"] == ["encode"]

    def test_graph_capture(self):
        step, q, k = decode_step()
        step(q, k)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = step(q, k)
        q.normal_()
        step.keywords["positions"].add_(12345)
        graph.replay()
        assert_rounded_once(results, exactly(step, q, k), q.dtype)

    def test_the_current_stream(self):
        step, q, k = decode_step()
        step(q, k)
        q.normal_()  # loading a kernel for the first time may wait for the device
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)  # a launch on any other stream would read q before it changes
            q.normal_()
            results = step(q, k)
        torch.cuda.synchronize()
        assert_rounded_once(results, exactly(step, q, k), q.dtype)

    @pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
    def test_a_device_that_is_not_current(self, device):
        other = torch.device("cuda", 1 if device.index == 0 else 0)
        rope, x = posenc.Rotary(128), torch.randn(2, 4, 9, 128)
        for where in device, other, device:
            check(rope, x.to(where))
        assert torch.cuda.current_device() == device.index

    def test_nothing_waits_for_the_device(self):
        rope, pe, positions = posenc.Rotary(128), posenc.Sinusoidal(128), torch.arange(9)
        x = torch.randn(2, 4, 9, 128, requires_grad=True)

        def work():
            y = pe(x, positions) + pe.table(9)
            q, k = rope.rotate(y, y, positions, offset=positions[3])
            return torch.autograd.grad((q * functional.rotate(k, *rope.cos_sin(positions))).sum(), x)[0]

        first = work()  # which copies the frequencies to the device
        torch.cuda.set_sync_debug_mode("error")
        try:
            second = work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.equal(first, second)

    def test_more_than_2_to_the_31_elements(self):
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 10e9:
            pytest.skip("needs 10 GB of free GPU memory")
        x = torch.randn(1, 4, 2**22 + 64, 128, dtype=torch.bfloat16)
        for pe in posenc.Rotary(128), posenc.Sinusoidal(128):
            assert_rounded_once(pe(x)[:, :, -128:], exactly(partial(pe, offset=2**22 - 64), x[:, :, -128:]), x.dtype)

    @pytest.mark.parametrize("name", ["alibi", "t5"])
    @pytest.mark.parametrize("backward", [False, True])
    def test_biased_attention_takes_linear_memory(self, name, backward):
        pe = posenc.build(name, dim=512, num_heads=8, causal=True).cuda()

        def peak(length):
            q, k, v = (torch.randn(1, 8, length, 64, dtype=torch.bfloat16, requires_grad=backward) for _ in "qkv")
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            with torch.set_grad_enabled(backward):
                out = pe.attend(q, k, v, causal=True)
            if backward:
                out.sum().backward()
            assert out.isfinite().all()
            return torch.cuda.max_memory_allocated() - before

        short, long = peak(8192), peak(16384)
        assert long < 2.5 * short  # a dense bias would take four times as much
        assert long < 8 * 16384**2 * 2  # the bytes of one dense bias

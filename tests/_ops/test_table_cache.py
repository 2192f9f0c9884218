"""Caching never changes a result."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import posenc
from posenc import scaling
from posenc._ops import table_cache, torch_compat
from posenc._ops.engines import traced
from tests import oracle
from tests.oracle import close
from tests.processes import needs_compile_told_from_export

MODULES = {
    "sinusoid": lambda: posenc.Sinusoidal(32),
    "scaled": lambda: posenc.Sinusoidal(32, layout="cos_sin", start=2, input_scale=3.0),
    "sequence first": lambda: posenc.Sinusoidal(32, seq_dim=0),
    "half": lambda: posenc.Rotary(32),
    "interleaved": lambda: posenc.Rotary(32, layout="interleaved"),
    "partial yarn": lambda: posenc.Rotary(32, rotary_dim=16, scaling=scaling.YaRN(4, 64)),
    "dynamic": lambda: posenc.Rotary(32, scaling=scaling.DynamicNTK(2, 64)),
    "grid": lambda: posenc.SinusoidalGrid(32),
}
every_module = pytest.mark.parametrize("name", MODULES)


@pytest.fixture(autouse=True)
def _no_tables():
    posenc.clear_tables()
    limit = posenc.set_table_limit(2**28)
    yield
    posenc.set_table_limit(limit)


@pytest.fixture(params=["auto", "reference"])
def plain(request, device):
    with posenc.use_backend(request.param):
        yield


def run(pe, x, *positions, **options):
    if isinstance(pe, posenc.Rotary):
        if pe.scaling is not None and pe.scaling.depends_on_length:
            options["length"] = options.get("offset", 9000) % 10**6 + x.shape[2]
        q, k = pe.rotate(x, x[:, :1] * 2, *positions, **options)
        return q + k
    return pe(x[:, 0] if pe.seq_dim == 0 else x, *positions, **options)


def calls(name, dtype=torch.float32):
    """Steps, long inputs that grow the table, far and negative offsets, and positions of each kind."""
    for length, offset in ((5, 0), (1, 7), (1, 255), (1, 256), (300, 3), (2100, 0), (1, 10**9), (4, -2), (1, 7)):
        yield torch.randn(2, 2, length, 32).to(dtype), (), {"offset": offset}
    for positions in ([[3], [200]], [[3], [9000]], [[-1], [2]], [[0.5], [2.0]], [[2**31], [0]]):
        if name not in ("grid", "sequence first"):
            yield torch.randn(2, 2, 1, 32).to(dtype), (torch.tensor(positions),), {}


@every_module
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_cached_table_gives_the_bits_that_would_be_computed(name, dtype, plain):
    pe, cases = MODULES[name](), list(calls(name, dtype))
    results = [[run(pe, x, *positions, **options) for x, positions, options in cases] for _ in range(2)]
    posenc.set_table_limit(0)
    for (x, positions, options), first, again in zip(cases, *results, strict=True):
        computed = run(pe, x, *positions, **options)
        assert torch.equal(first, computed)
        assert torch.equal(again, computed)
    assert posenc.table_bytes() == 0


def test_equal_modules_share_a_table_and_others_do_not(device):
    x = torch.zeros(3, 4)
    with posenc.use_backend("reference"):
        posenc.Sinusoidal(4)(x)
        size = posenc.table_bytes()
        close(posenc.Sinusoidal(4, start=5)(x), oracle.sinusoid([5, 6, 7], 4), 5e-7)
        assert posenc.table_bytes() == size > 0
        for options in ({"base": 50}, {"layout": "sin_cos"}, {"freq_shift": 1}):
            pe = posenc.Sinusoidal(4, **options)
            close(pe(x), pe.table(3, dtype=torch.float64), 5e-7)
        for gain in (1.0, 2.0, 1.0):
            rope = posenc.RotaryBase(4, posenc.functional.Frequencies([0.0, 0.0], gain=gain))
            close(rope(x[None, None] + 1), x[None, None] + gain, 0)


@every_module
def test_wrong_input_is_still_refused_once_a_table_is_cached(name, plain):
    pe, x = MODULES[name](), torch.randn(2, 2, 1, 32)
    run(pe, x)
    for wrong, options in ((x[..., :1], {}), (x.long(), {}), (x, {"offset": 1.5}), (x, {"offset": True})):
        with pytest.raises((TypeError, ValueError)):
            run(pe, wrong, **options)
    if isinstance(pe, posenc.Rotary):
        for k in (x.double(), x.repeat(1, 1, 2, 1), x[..., :2], x[0]):
            with pytest.raises((TypeError, ValueError)):
                pe.rotate(x, k)


@every_module
def test_inference_mode_autocast_edits_casts_and_copies_leave_no_trace(name, plain, device):
    pe, x = MODULES[name](), torch.randn(2, 2, 5, 32, requires_grad=True)
    size, expected = len(pickle.dumps(pe)), run(pe, x)
    (slope,) = torch.autograd.grad(expected.sin().sum(), x)
    posenc.clear_tables()
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        for dtype in (torch.float32, torch.float16, torch.float16):
            run(pe, torch.zeros(2, 2, 1, 32, dtype=dtype)).fill_(9)
            run(pe, torch.zeros(2, 2, 5, 32, dtype=dtype)).fill_(9)
    for twin in (pe, copy.deepcopy(pe).bfloat16(), pickle.loads(pickle.dumps(pe))):
        assert torch.equal(run(twin, x), expected)
        assert torch.equal(torch.autograd.grad(run(twin, x).sin().sum(), x)[0], slope)
    assert len(pickle.dumps(pe)) == size


def test_tables_and_angles_that_a_module_returns_are_the_callers_own(plain):
    pe, rope, x = posenc.Sinusoidal(8), posenc.Rotary(8), torch.ones(1, 1, 3, 8)
    expected = pe(x), rope(x)
    for result in (pe.table(3), pe.encode(torch.arange(3)), *rope.cos_sin(torch.arange(3))):
        result.fill_(9)
    torch.testing.assert_close((pe(x), rope(x)), expected, rtol=0, atol=0)


def test_the_bound_holds_and_tables_in_use_are_not_pushed_out(monkeypatch):
    x, modules = torch.zeros(256, 64), [posenc.Sinusoidal(64, base=100 + n) for n in range(5)]
    posenc.set_table_limit(3 * x.nbytes)
    made, store = [], table_cache.store
    monkeypatch.setattr(table_cache, "store", lambda *given: store(*given[:3], lambda: made.append(1) or given[3]()))
    for _ in range(4):
        for pe in modules[:4]:
            close(pe(x), pe.table(256), 5e-7)
            assert posenc.table_bytes() <= 3 * x.nbytes
    assert len(made) == 3
    for _ in range(3):  # once the others fall idle, a new one gets their room
        modules[4](x)
    assert (len(made), posenc.table_bytes()) == (4, x.nbytes)
    modules[0](torch.zeros(257, 64))  # over half of the bound
    assert len(made) == 4
    with pytest.raises(ValueError, match="max_bytes must be at least 0"):
        posenc.set_table_limit(-1)


def test_the_number_of_tables_is_bounded():
    pe = posenc.SinusoidalGrid(8)
    for width in range(1, 3 * table_cache.MOST_TABLES):
        pe(torch.zeros(1, 1, width, 8))
    assert 0 < len(table_cache._entries) <= table_cache.MOST_TABLES


def test_threads_that_grow_and_clear_the_tables(plain):
    pe, rope = posenc.Sinusoidal(8), posenc.Rotary(8)
    x = torch.randn(1, 1, 3000, 8)
    expected = rope(pe(x))

    def step(offset):
        if offset % 7 == 0:
            posenc.clear_tables()
        return rope(pe(x[:, :, offset : offset + 1], offset=offset), offset=offset)

    with ThreadPoolExecutor(4) as pool:
        close(torch.cat(list(pool.map(step, range(0, 3000, 11))), 2), expected[:, :, ::11], 1e-6)


def in_a_child(offset):
    torch.set_num_threads(1)
    return posenc.Sinusoidal(4)(torch.zeros(1, 4), offset=offset).tolist()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_reads_and_grows_them():
    posenc.Sinusoidal(4)(torch.zeros(1, 4))
    size = posenc.table_bytes()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        close(torch.tensor(pool.map(in_a_child, [5, 5000]))[:, 0], oracle.sinusoid([5, 5000], 4), 5e-7)
    assert posenc.table_bytes() == size


class Launches(TorchDispatchMode):
    """The operations that would launch a kernel or copy between devices."""

    def __init__(self):
        super().__init__()
        self.names, self.copies = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view and isinstance(result, torch.Tensor):
            self.names.append(func.overloadpacket.__name__)
            self.copies += any(isinstance(x, torch.Tensor) and x.device != result.device for x in args)
        return result


def launches(work):
    work()
    with Launches() as seen:
        work()
    assert seen.copies == 0
    return seen.names


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_what_a_repeated_call_launches(where):
    x, positions = torch.zeros(2, 3, 5, 32, device=where), torch.zeros(2, 5, dtype=torch.int64, device=where)
    pe, rope = posenc.Sinusoidal(32), posenc.Rotary(32)
    assert launches(partial(pe, x)) == launches(partial(pe, x, offset=700)) == ["add"]
    assert launches(partial(posenc.SinusoidalGrid(32), x)) == ["add"]
    assert launches(partial(rope.rotate, x, x, offset=9)) == ["roll", "mul", "addcmul"] * 2
    # On a device the positions cannot be read, which the meta device would refuse, so their angles are computed.
    angles = ["embedding"] if where == "cpu" else ["mul", "add", "_to_copy", "mul", "sin"]
    assert launches(partial(rope.rotate, x, x, positions)) == [*angles, *["roll", "mul", "addcmul"] * 2]


def test_a_copy_of_a_module_keeps_its_constants_on_the_device():
    rule = scaling.LongRoPE([1, 2], [3, 4], 8, factor=4)
    for pe in (posenc.Sinusoidal(4), posenc.Rotary(4, scaling=rule)):
        x = torch.zeros(1, 1, 9, 4, device="meta")
        pe(x)
        (formula,) = copy.deepcopy(pe)._constants.values()
        assert x.device in getattr(formula, "just_past", formula.turns)._copies


def test_tracing_neither_makes_nor_reads_a_table():
    pe, x = posenc.Sinusoidal(8), torch.zeros(2, 3, 8)
    for _ in range(2):
        size = posenc.table_bytes()
        graphs = make_fx(pe, tracing_mode="symbolic", _allow_non_fake_inputs=True)(x), make_fx(pe)(x)
        torch.func.vmap(pe)(x)
        assert posenc.table_bytes() == size
        assert all("sin" in graph.code for graph in graphs)
        close(graphs[0](torch.zeros(2, 700, 8))[0], pe.table(700), 5e-7)
        pe(x)


@pytest.mark.parametrize("name", ["sinusoid", "half"])
@pytest.mark.parametrize("length", [1, 5])
def test_selective_checkpointing_that_saves_everything(name, length):
    pe, x = MODULES[name](), torch.randn(2, 2, length, 32, requires_grad=True)
    contexts = partial(create_selective_checkpoint_contexts, lambda *args, **kwargs: CheckpointPolicy.MUST_SAVE)
    out = checkpoint(lambda x: run(pe, x).sin(), x, use_reentrant=False, context_fn=contexts)
    close(torch.autograd.grad(out.sum(), x)[0], torch.autograd.grad(run(pe, x).sin().sum(), x)[0], 5e-6)


@needs_compile_told_from_export
@pytest.mark.slow
def test_a_compiled_graph_reads_tables_where_the_length_has_a_bound():
    modules = [posenc.Sinusoidal(8), posenc.Sinusoidal(8, base=50), posenc.Rotary(8, scaling=scaling.YaRN(4, 8))]
    graphs = []

    def model(x):
        return [pe(x, offset=3) for pe in modules * 2]

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compiled, x = torch.compile(model, fullgraph=True, backend=backend), torch.randn(2, 20, 8)
    torch._dynamo.mark_dynamic(x, 1, min=2, max=1000)
    for given in (x, torch.randn(2, 1000, 8)):
        torch.testing.assert_close(compiled(given), model(given), rtol=0, atol=2e-6)
    assert len(graphs) == 1
    assert "torch.sin" not in graphs[0]
    posenc.set_table_limit(0)
    torch.testing.assert_close(compiled(x), model(x), rtol=0, atol=2e-6)
    assert "torch.sin" in graphs[1]


def test_dynamic_ntk_for_many_rows_is_exact():
    rule, lengths = scaling.DynamicNTK(3, 64), [1, 64, 65, 1000, 2**31]
    rope, positions = posenc.Rotary(16, scaling=rule), torch.tensor(lengths)[:, None] - 1
    cos, sin = (x[:, 1:] for x in rope.cos_sin(positions * torch.arange(2), dtype=torch.float64))
    for row, length in enumerate(lengths):
        exact = oracle.cos_sin([length - 1], [oracle.mpmath.mpf(str(f)) for f in rule.frequencies(16, 10000, length)])
        close(torch.cat((cos[row], sin[row])), torch.cat(exact), 1e-9)


@pytest.mark.parametrize("name", ["sinusoid", "half"])
def test_an_old_compiler_is_not_asked_for_static_values(name, monkeypatch):
    """That crashed torch 2.7."""
    monkeypatch.setattr(torch_compat, "_HAS_OLD_COMPILER", True)
    monkeypatch.delattr(traced, "constant_rows")
    pe, x = MODULES[name](), torch.randn(2, 5, 32)
    torch.compiler.reset()
    close(torch.compile(pe, fullgraph=True, backend="eager")(x), pe(x), 2e-6)

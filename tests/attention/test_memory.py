"""Memory is linear in length, and a window's work is in proportion to its size."""

import math

import pytest
import torch
from torch.profiler import profile

import posenc
from posenc._ops.attention import plan
from tests.attention.dense import Learned, build
from tests.processes import needs_compile_told_from_export

LENGTH = 1536  # so that SDPA's own buffer, of 1 MiB, is under the bound
INDEX = torch.arange(LENGTH)
OPTIONS = {
    "none": {},
    "causal": {"causal": True},
    "mask": {"mask": INDEX % 3 > 0, "causal": True},
    "documents": {"documents": INDEX // 100},
    "positions": {"positions": 2 * INDEX},
    "far positions": {"positions": INDEX**2},
    "ring": {"positions": INDEX.roll(300), "q_positions": INDEX, "causal": True},
    "window": {"window": 100},
    "bias": {"bias": INDEX / LENGTH, "causal": True},
    "dropout": {"dropout": 0.1},
}


@pytest.fixture(autouse=True)
def _small_budget(monkeypatch):
    monkeypatch.setattr(plan, "CPU_SCORES", 2**15)
    monkeypatch.setattr(plan, "TILE_SCORES", 2**15)
    monkeypatch.setattr(plan, "CPU_QUERIES", 64)


def largest_allocation(work):
    """By the profiler, which unlike a dispatch mode leaves the route alone, and sees inside operators."""
    with profile(profile_memory=True) as found:
        work()
    return max(event.nbytes() for event in found.profiler.kineto_results.events() if event.name() == "[memory]")


def check_linear(attend, v_width=4, **options):
    q, saved = torch.randn(1, 2, LENGTH, 4, requires_grad=True), {}

    def save(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    def both_passes():
        with torch.autograd.graph.saved_tensors_hooks(save, lambda x: x):
            out = attend(q, q[:, :1], q[:, 1:, :, :v_width], **options)
        out.sum().backward()

    assert 0 < largest_allocation(both_passes) < LENGTH**2 / 2
    assert 0 < sum(saved.values()) < LENGTH**2 / 2


@pytest.mark.parametrize("name", ["alibi", "t5"])
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.slow
def test_nothing_is_length_by_length(name, option):
    check_linear(build(name, 2).float().attend, **OPTIONS[option])


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.slow
def test_nor_with_distances_that_are_capped(option):
    check_linear(posenc.SelfExtend(posenc.Rotary(4), window=50, group=4).attend, **OPTIONS[option])


@pytest.mark.parametrize("name", ["shaw", "transformer-xl", "disentangled"])
@pytest.mark.parametrize("option", ["none", "ring"])
@pytest.mark.slow
def test_nor_with_terms_that_depend_on_content(name, option):
    sizes = {"buckets": 8, "max_distance": 20} if name == "disentangled" else {}
    check_linear(posenc.build(name, dim=8, num_heads=2, **sizes).attend, **OPTIONS[option])


def test_nor_with_such_terms_on_a_grid_or_at_far_positions():
    check_linear(posenc.DecomposedBias((48, 32), 4).attend)
    check_linear(posenc.TransformerXL(8, 2).attend, **OPTIONS["far positions"])


@pytest.mark.parametrize("option", ["causal", "mask", "ring", "window", "bias"])
@pytest.mark.parametrize("v_width", [4, 2])
def test_nor_without_a_bias_or_with_narrow_values(option, v_width):
    check_linear(posenc.Encoding().attend, v_width, **OPTIONS[option])


@needs_compile_told_from_export
@pytest.mark.parametrize(
    ("name", "option"), [("none", "mask"), ("alibi", "causal"), ("t5", "ring"), ("learned", "far positions")]
)
@pytest.mark.slow
def test_nor_in_a_compiled_graph(name, option):
    torch.compiler.reset()
    pe = Learned() if name == "learned" else build(name, 2).float()
    check_linear(torch.compile(pe.attend, fullgraph=True, backend="aot_eager"), **OPTIONS[option])


@pytest.mark.parametrize("name", ["alibi", "t5"])
@pytest.mark.parametrize("options", [{}, {"positions": 2 * INDEX}])
def test_a_dense_bias_takes_little_more_than_itself(name, options):
    pe = build(name, 2).float().requires_grad_(False)
    with profile(profile_memory=True) as found:
        size = pe.bias(LENGTH, LENGTH, **options).nbytes
    events = [event for event in found.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    assert size <= changes.cumsum(0).max() < 1.5 * size


@pytest.mark.parametrize("options", [{}, {"positions": 2 * INDEX}, {"positions": INDEX, "q_positions": INDEX - 3}])
@pytest.mark.parametrize("window", [16, 128])
def test_a_window_reads_only_its_keys(window, options, plans):
    q = torch.randn(1, 1, LENGTH, 4)
    posenc.Encoding().attend(q, q, q, causal=True, window=window, **options)
    assert 0 < sum(math.prod(block.shape) for block in plans[0]) <= LENGTH * (window + plan.CPU_QUERIES)


def test_a_decode_step_reads_only_its_window():
    q, k = torch.randn(1, 1, 1, 4), torch.randn(1, 1, 10**6, 4)
    assert largest_allocation(lambda: posenc.ALiBi(1).attend(q, k, k, causal=True, window=16)) < 10**4

"""What only a card can show of the default backend. `make test-gpu` runs these."""

import gc
import os
from contextlib import contextmanager

import pytest
import torch

import posenc
from tests.oracle import close
from tests.schemes import DIM, SCHEMES, Block

pytestmark = pytest.mark.skipif(
    not os.environ.get("POSENC_TEST_DEVICE", "").startswith("cuda"), reason="needs a GPU and POSENC_TEST_DEVICE=cuda"
)
every_scheme = pytest.mark.parametrize("name", SCHEMES)
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def inputs(dtype):
    return torch.randn(2, 9, DIM, dtype=dtype), torch.randint(50, (2, 9)), torch.rand(2, 9) < 0.8


@every_scheme
@every_dtype
def test_nothing_waits_for_the_device(name, dtype, device):
    block, (x, positions, mask) = Block(name).to(device, dtype), inputs(dtype)
    x.requires_grad_()

    def work():
        out = block(x) + block(x, positions, mask)
        return out, torch.autograd.grad(out.sum(), x)[0]

    expected = work()  # a rule that depends on length copies its frequencies once
    posenc.clear_tables()
    with no_waiting():
        results = work(), work()
    torch.testing.assert_close(results, (expected, expected))


@every_scheme
@every_dtype
@torch.no_grad()
def test_a_captured_graph_outlives_the_tables(name, dtype, device):
    block, (x, positions, mask) = Block(name).to(device, dtype), inputs(dtype)

    def work():
        return block(x), block(x, positions, mask)

    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = work()
    posenc.clear_tables()
    gc.collect()
    litter = [torch.full((2**size,), torch.nan) for size in range(4, 20) for _ in range(8)]  # fills what was freed
    x.normal_()
    positions += 7
    graph.replay()
    del litter
    torch.testing.assert_close(results, work())


def test_a_table_is_not_read_on_another_stream_before_it_is_written(device):
    pe, x = posenc.Sinusoidal(64, base=77).to(device), torch.zeros(300, 64)
    expected = pe.table(300, dtype=torch.float64)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        late = pe(x)
    early = pe(x)
    torch.cuda.synchronize()
    close(early, expected, 5e-7)
    close(late, expected, 5e-7)

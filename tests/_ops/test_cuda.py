"""What only a card can show of the default backend. `make test-gpu` runs these."""

import gc
import os
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import posenc
from posenc._ops.attention import fused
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


LONG = {
    "alibi": lambda: posenc.ALiBi(8),
    "t5": lambda: posenc.T5Bias(8),
    "rerope": lambda: posenc.ReRoPE(posenc.Rotary(64), window=700),
}


@pytest.mark.filterwarnings("error:posenc attends in slower blocks")
@pytest.mark.parametrize("name", LONG)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 4e-3), (torch.bfloat16, 3e-2)])  # TF32 is allowed
@pytest.mark.parametrize("has_rules", [False, True])
def test_flex_attention_equals_the_blocks_in_float64(name, dtype, tolerance, has_rules, device, monkeypatch):
    monkeypatch.setattr(fused, "_verdicts", {})
    pe = LONG[name]().to(device)
    for queries, keys in [(2000, 2000), (1500, 3333)]:
        sizes = (8, queries), (2, keys), (2, keys)
        qkv = [torch.randn(2, heads, length, 64, dtype=dtype) for heads, length in sizes]
        index = torch.arange(2 * keys).view(2, keys)
        rules = {"positions": index % 1700, "documents": index // 1700, "mask": index % 9 > 0, "window": 1200}
        incoming, results = torch.randn_like(qkv[0]), []
        for each in (dtype, torch.float64):
            leaves = [x.detach().to(each).requires_grad_() for x in qkv]
            out = pe.attend(*leaves, causal=True, **(rules if has_rules else {}))
            results.append([out, *torch.autograd.grad(out, [*leaves, *pe.parameters()], incoming.to(each))])
        for found, expected in zip(*results, strict=True):
            close(found, expected, tolerance * float(expected.detach().abs().max()))
    assert set(fused._verdicts.values()) == {True}


@pytest.mark.parametrize("name", LONG)
@torch.no_grad()
def test_long_attention_neither_waits_nor_compiles_after_its_first_use(name, device):
    pe = LONG[name]().to(device)

    def work(length):
        q, k, v = torch.randn(3, 1, 8, length, 64, dtype=torch.bfloat16)
        return pe.attend(q, k, v, causal=True)

    work(3000)
    with no_waiting(), torch.compiler.set_stance("fail_on_recompile"), warnings.catch_warnings():
        warnings.simplefilter("error")
        results = [work(length) for length in (2500, 4096)]
    assert all(out.isfinite().all() for out in results)


@pytest.mark.parametrize("width", [64, 320])
def test_chunked_prefill_with_grouped_heads(width, device):
    q, k, v = (torch.randn(1, *size, width, dtype=torch.float16) for size in [(8, 100), (2, 300), (2, 300)])
    with FlopCounterMode(display=False):
        found = posenc.Encoding().attend(q, k, v, causal=True)
    close(found, posenc.Encoding().attend(q.double(), k.double(), v.double(), causal=True), 4e-3)

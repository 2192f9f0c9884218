"""`attend` as an operator inside a compiled graph."""

import copy
import gc

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import posenc
from tests.attention.dense import Learned, build, check
from tests.oracle import close
from tests.processes import needs_compile_told_from_export

OPTIONS = {
    "causal": lambda at: {"causal": True},
    "window": lambda at: {"window": 9, "mask": at[None] % 5 > 0},
    "ring": lambda at: {"positions": at.roll(7), "q_positions": at, "causal": True, "documents": at[None] % 2},
    "far": lambda at: {"positions": 40 * at, "bias": at.double().sin().requires_grad_()},
}
CASES = [("none", "window"), ("alibi", "causal"), ("t5", "causal"), ("t5", "ring"), ("learned", "far")]


@pytest.fixture(autouse=True)
def _fresh_compiler(small_blocks):
    torch.compiler.reset()


def inputs(length):
    return [torch.randn(2, heads, length, 4, dtype=torch.float64) for heads in (2, 1, 1)]


def options_for(option, length):
    options = OPTIONS[option](torch.arange(length))
    if "documents" in options:
        options["q_documents"] = options["documents"].roll(-7)
    return options


@needs_compile_told_from_export
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.graphs)])
@pytest.mark.parametrize(("name", "option"), CASES)
@pytest.mark.slow
def test_two_graphs_serve_all_lengths(name, option, compiler):
    pe, counter = Learned() if name == "learned" else build(name, 2), CompileCounterWithBackend(compiler)
    compiled = torch.compile(pe.attend, fullgraph=True, backend=counter)

    def attend(*arguments, **options):
        with torch.enable_grad():  # which would have graphs of its own
            return compiled(*arguments, **options)

    for length in (20, 33, 3, 70):
        check(pe, *inputs(length), attend=attend, **options_for(option, length))
    assert counter.frame_count == 2
    assert all("posenc.attend" in graph.code for graph in counter.graphs)


def test_layers_share_a_graph_and_keep_their_own_weights():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda pe, *qkv: pe.attend(*qkv, at), fullgraph=True, backend=counter)
    first, qkv, at = Learned(), inputs(20), torch.arange(20) ** 3
    for pe in (first, Learned(), copy.deepcopy(first)):
        close(compiled(pe, *qkv), pe.attend(*qkv, at), 1e-12)
    assert counter.frame_count == 1


def test_dropout_is_the_same_in_backward_and_new_at_each_call():
    (q, k, v), compiled = inputs(30), torch.compile(posenc.ALiBi(2).attend, fullgraph=True, backend="aot_eager")
    out, other = (compiled(q, k, v.requires_grad_(), causal=True, dropout=0.5) for _ in range(2))
    assert not torch.allclose(out, other)
    close((torch.autograd.grad(out.sum(), v)[0] * v).sum(), out.sum(), 1e-10)  # it is linear in v


@needs_compile_told_from_export
def test_a_module_deleted_before_the_backward_pass():
    compiled = torch.compile(lambda pe, *qkv: pe.attend(*qkv, at), fullgraph=True, backend="aot_eager")
    kept, qkv, at = Learned(), inputs(20), torch.arange(20) ** 3
    compiled(kept, *qkv)
    out = compiled(Learned(), *qkv)
    gc.collect()
    with pytest.raises(RuntimeError, match="was deleted; keep it until the backward pass"):
        out.sum().backward()

"""Each private name of torch still exists and means what posenc takes it to mean."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from posenc._ops import torch_compat
from posenc._ops.torch_compat import all_true, tracer, transformed
from tests.processes import needs_compile_told_from_export

X = torch.ones(2, 3)


def dual(function, x):
    with forward_ad.dual_level():
        function(x)


def counted(function, x):
    with FlopCounterMode(display=False):
        function(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("run", "name", "is_transform"),
    [
        (lambda function, x: function(x), None, False),
        (lambda function, x: torch.func.vmap(function)(x), "torch.func", True),
        (dual, "forward-mode", True),
        (counted, "dispatch mode", False),
        (lambda function, x: torch.jit.trace(function, x, check_trace=False), "torch.jit.trace", True),
    ],
)
def test_what_is_tracing(run, name, is_transform):
    seen = []
    run(lambda x: seen.append((tracer(), transformed())) or x + 1, X)
    ((found, was_transformed),) = seen
    assert found is None if name is None else name in found
    assert was_transformed == is_transform


def test_a_mode_that_only_watches_is_not_tracing_and_can_be_hidden_from():
    seen = []

    def look(x):
        seen.append((torch_compat.in_dispatch_mode(), torch_compat.tracing(x)))
        with torch_compat.unobserved():
            return x @ x.T

    look(X)
    with FlopCounterMode(display=False) as counter:
        look(X)
    make_fx(look)(X)
    assert seen == [(False, False), (True, False), (True, True)]
    assert counter.get_total_flops() == 0


def test_autocast_is_seen():
    with torch.autocast("cpu"):
        assert torch_compat.autocasting()
    assert not torch_compat.autocasting()


def test_a_function_runs_once_while_a_graph_is_made_and_a_tensor_is_static():
    calls, table = [], torch_compat.with_static_address(torch.ones(3))
    once = torch_compat.constant_in_graphs(lambda: calls.append(1) or 2)
    compiled = torch.compile(lambda x: x * once() + table, fullgraph=True, backend="eager")
    assert [compiled(X).sum().item() for _ in range(3)] == [18] * 3
    assert calls == [1]
    assert table._dynamo_static_input_type


def test_tensors_whose_values_are_not_in_memory():
    assert tracer(X) is None
    for x in (X.to_sparse(), torch._efficientzerotensor(3), torch._neg_view(X)):
        assert "not plainly in memory" in tracer(x)


def test_values_are_checked_under_vmap_and_asserted_under_a_dispatch_mode():
    seen = []
    torch.func.vmap(lambda x: seen.append(all_true(x > 0, "")) or x)(torch.tensor([1, -1]))
    assert seen == [False]
    with pytest.raises(RuntimeError, match="the message"), FlopCounterMode(display=False):
        all_true(X < 0, "the message")


def test_the_choice_of_attention_kernel():
    q, bias = torch.ones(1, 2, 4, 8), torch.zeros(1, 2, 1, 1)
    assert torch_compat.sdpa_is_fused(q, q, q, bias)
    with sdpa_kernel(SDPBackend.MATH):
        assert not torch_compat.sdpa_is_fused(q, q, q, bias)


def test_the_fused_kernel_gives_log_sum_exps_and_zeros_for_a_query_with_no_key():
    q, k, v, grad = (x.requires_grad_() for x in torch.randn(4, 1, 2, 5, 8, dtype=torch.float64).unbind())
    bias = torch.randn(1, 2, 5, 5, dtype=torch.float64)
    bias[:, :, 0] = -torch.inf
    scores = (q @ k.mT * 0.3 + bias)[:, :, 1:]
    expected = nn.functional.pad(scores.softmax(-1) @ v, (0, 0, 1, 0))
    out, lse = torch_compat.cpu_flash_attention(q, k, v, bias, 0.3)
    torch.testing.assert_close((out, lse[:, :, 1:]), (expected, scores.logsumexp(-1)))
    assert lse.isfinite().all()
    found = torch_compat.cpu_flash_attention_backward(grad, q, k, v, out, lse, bias, 0.3)
    torch.testing.assert_close(found, torch.autograd.grad(expected, (q, k, v), grad))


def test_a_module_reads_other_tensors_for_a_while():
    module = nn.Sequential(nn.Linear(3, 2, bias=False))
    with torch_compat.with_tensors(module, {"0.weight": torch.zeros(2, 3)}):
        assert not module(X).any()
    assert module(X).all()


def test_autograd_works_inside_an_operator():
    @torch.library.custom_op("posenc_tests::slope", mutates_args=())
    def slope(x: torch.Tensor) -> torch.Tensor:
        with torch_compat.autograd_inside_operator(), torch.enable_grad():
            leaf = x.detach().requires_grad_()
            return torch.autograd.grad(leaf[:1].square().sum(), leaf)[0]

    assert slope(X).tolist() == [[2, 2, 2], [0, 0, 0]]


@needs_compile_told_from_export
def test_plain_compilation_is_told_from_the_rest():
    def look(x):
        return x + torch_compat.compiling_plainly()

    class Look(nn.Module):
        def forward(self, x):
            return look(x)

    assert torch.equal(torch.compile(look, fullgraph=True, backend="eager")(X), X + 1)
    assert torch.equal(torch.compile(torch.func.vmap(look), fullgraph=True, backend="eager")(X), X)
    assert torch.equal(torch.export.export(Look(), (X,), strict=True).module()(X), X)
    assert torch.equal(look(X), X)


def test_hooks_are_shared():
    source, target, x = nn.Identity(), nn.Identity(), torch.ones(1, requires_grad=True)
    source.register_forward_pre_hook(lambda module, args, kwargs: ((args[0] + 1,), kwargs), with_kwargs=True)
    source.register_forward_hook(lambda module, args, result: result * 3)
    source.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 5,))
    torch_compat.share_hooks(source, target)
    assert (target(x).item(), torch.autograd.grad(target(x), x)[0].item()) == (6, 15)


def test_trees_and_eager_only():
    assert torch_compat.tree_leaves(torch_compat.tree_map_only(int, abs, {"a": [-1, ("b",)]})) == [1, "b"]
    compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    with torch_compat.eager_only():
        assert torch.equal(compiled(X), X)
    assert torch.equal(compiled(X), X + 1)


def test_a_module_hears_of_conversions():
    class Listening(torch_compat.ConvertedModule):
        def _on_conversion(self, convert):
            heard.append(convert(X).dtype)

    heard = []
    nn.Sequential(Listening()).half().to(torch.float64)
    assert heard == [torch.float16, torch.float64]

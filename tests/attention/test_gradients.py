"""The backward pass computes each block again, and must see what the forward pass saw."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import posenc
from tests.attention.dense import Learned, build, check, dense, schemes
from tests.oracle import close

#: Near positions get a table of the formula's values; the others call it for each block.
places = pytest.mark.parametrize("place", [None, lambda at: at % 7, lambda at: at**3, lambda at: at.double() / 3])


def tokens(place=None):
    return torch.randn(1, 2, 40, 4, dtype=torch.float64, requires_grad=True), place and place(torch.arange(40))


@schemes
def test_dropout_is_the_same_in_backward(name, small_blocks, device):
    q, v = torch.randn(2, 1, 2, 40, 4, dtype=torch.float64).unbind()
    pe = build(name, 2)
    out = pe.attend(q, q, v.requires_grad_(), causal=True, documents=torch.zeros(40, dtype=torch.int64), dropout=0.5)
    assert not torch.allclose(out, pe.attend(q, q, v, causal=True))
    close((torch.autograd.grad(out.sum(), v)[0] * v).sum(), out.sum(), 1e-10)  # it is linear in v


@schemes
@pytest.mark.parametrize("reentrant", [False, True])
def test_blocks_inside_activation_checkpointing(name, reentrant, small_blocks, device):
    pe, x = build(name, 2), torch.randn(1, 2, 40, 4, dtype=torch.float64, requires_grad=True)
    at, gradients = torch.arange(40), []

    def run(x):
        return pe.attend(x.sin(), x, x, at, causal=True, documents=at // 25, dropout=0.2).sin().sum()

    for attempt in (run, lambda x: checkpoint(run, x, use_reentrant=reentrant)):
        torch.manual_seed(0)
        x.grad = None
        pe.zero_grad()
        attempt(x).backward()
        gradients.append([tensor.grad for tensor in (x, *pe.parameters())])
    torch.testing.assert_close(*gradients)


def test_backward_uses_what_forward_saw(small_blocks, device):
    pe, x = build("t5", 2), torch.randn(1, 2, 40, 4, dtype=torch.float64, requires_grad=True)
    at, mask, documents = 3 * torch.arange(40), torch.rand(1, 40) < 0.8, torch.arange(40)[None] // 30
    weight, expected = pe.weight, dense(pe, x, x, x, at, mask=mask, documents=documents)
    wanted, out = (
        torch.autograd.grad(expected.sum(), (x, weight)),
        pe.attend(x, x, x, at, mask=mask, documents=documents),
    )
    at.zero_(), mask.logical_not_(), documents.zero_()
    pe.weight = torch.nn.Parameter(torch.randn_like(weight))  # as functional_call does when it returns
    torch.testing.assert_close(torch.autograd.grad(out.sum(), (x, weight)), wanted)

    out = pe.attend(x, x, x, mask=(mask := torch.rand(1, 1, 40, 40) < 0.8))
    mask.logical_not_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@places
def test_hooks_fire_once_and_an_unused_weight_gets_nothing(place, small_blocks, device):
    pe, (x, at), seen = Learned(), tokens(place), []
    weight = pe.network[0].weight
    (expected,) = torch.autograd.grad(dense(pe, x, x, x, at, causal=True).sum(), weight)
    weight.register_hook(lambda grad: seen.append(grad) or 2 * grad)
    pe.attend(x, x, x, at, causal=True).sum().backward()
    assert len(seen) == 1
    close(weight.grad, 2 * expected, 1e-9)
    assert pe.unused.grad is None


@places
def test_functional_call(place, small_blocks, device):
    class Layer(Learned):
        forward = Learned.attend

    layer, other, (x, at) = Layer(), Learned(), tokens(place)
    out = torch.func.functional_call(layer, dict(other.named_parameters()), (x, x, x, at), {"causal": True})
    inputs = x, *other.network.parameters()
    expected = torch.autograd.grad(dense(other, x, x, x, at, causal=True).sum(), inputs)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), inputs), expected)


@places
def test_dropout_inside_a_formula_is_not_redrawn(place, small_blocks, device):
    pe, (x, at) = Learned(dropout=0.5), tokens(place)

    def seeded(x, bias):  # gradcheck moves the module's own bias
        torch.manual_seed(0)
        return pe.attend(x, x, x, at, causal=True)

    assert torch.autograd.gradcheck(seeded, (x, pe.network[0].bias), fast_mode=True)


@places
def test_weights_that_the_module_does_not_list(place, small_blocks, device):
    rate, (x, at) = torch.rand(2, dtype=torch.float64, requires_grad=True), tokens(place)

    class Closure(posenc.RelativeBias):
        def at(self, distances, dtype):
            return (distances[..., None] * rate).sin().movedim(-1, 0)

    pe = Closure(2)
    (expected,) = torch.autograd.grad(dense(pe, x, x, x, at).sum(), rate)
    for options in ({}, {"weights": [rate]}):
        close(
            torch.autograd.grad(posenc.functional.attend(x, x, x, at, bias=pe.at, **options).sum(), rate)[0], expected
        )
    close(torch.autograd.grad(pe.attend(x, x, x, at).sum(), rate)[0], expected)


@pytest.mark.parametrize("base", [posenc.T5Bias, posenc.ALiBi])
@pytest.mark.parametrize("queries", [1, 40])
def test_an_overridden_formula_is_honoured(base, queries, small_blocks, device):
    class Tripled(base):
        def at(self, distances, dtype):
            return 3 * super().at(distances, dtype)

    q, k, v = (torch.randn(1, 2, length, 4, dtype=torch.float64) for length in (queries, 40, 40))
    for pe in (base(2), Tripled(2)):
        check(pe.double(), q, k, v, causal=True)


@pytest.mark.parametrize("name", ["none", "alibi", "t5", "learned"])
def test_second_derivative(name, small_blocks, device):
    pe, (x, at) = Learned() if name == "learned" else build(name, 2), tokens(lambda at: at**2)
    inputs, found = [x, *pe.parameters()], []
    for attend in (pe.attend, lambda *a, **k: dense(pe, *a, **k)):
        (first,) = torch.autograd.grad(attend(x, x, x, at, causal=True, window=300).sin().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(first.square().sum(), inputs, materialize_grads=True))
    assert found[0][0].abs().max() > 0.1
    torch.testing.assert_close(*found)


def test_positions_that_need_a_gradient_but_go_unused(small_blocks, device):
    at = torch.rand(40, dtype=torch.float64, requires_grad=True)
    check(posenc.Encoding(), *torch.randn(3, 1, 2, 40, 4, dtype=torch.float64), at, causal=True, mask=at[None] < 0.8)


def test_the_result_may_be_edited(small_blocks, device):
    pe, (x, _) = posenc.ALiBi(2), tokens()
    found = (torch.autograd.grad(out.mul_(2).sum(), x)[0] for out in (pe.attend(x, x, x), dense(pe, x, x, x)))
    close(*found, 1e-11)


def test_gradient_of_fractional_positions(small_blocks, device):
    x, at = torch.randn(1, 2, 20, 4, dtype=torch.float64), torch.rand(20, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda at: posenc.ALiBi(2).attend(x, x, x, at, causal=True), at, fast_mode=True)


@schemes
def test_under_torch_func(name):
    pe, x = build(name, 2).requires_grad_(False), torch.randn(1, 2, 300, 4, dtype=torch.float64)
    gradients = [
        torch.func.grad(lambda x, f=f: f(x, x, x, causal=True).sum())(x)
        for f in (pe.attend, lambda *a, **k: dense(pe, *a, **k))
    ]
    close(*gradients, 1e-11)

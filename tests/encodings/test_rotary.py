import contextlib

import mpmath
import pytest
import torch

from posenc import Rotary, functional, scaling
from tests import oracle
from tests.oracle import FAR, close, drift
from tests.schemes import FLOATS

layouts = pytest.mark.parametrize("layout", ["half", "interleaved"])
BY_LENGTH = [scaling.DynamicNTK(2, 64), scaling.LongRoPE([1, 1, 1, 1], [1, 2, 3, 4], 64, factor=4)]


def test_layouts(backend):
    x = torch.tensor([[1.0, 0, 0, 0]])
    close(Rotary(4, layout="interleaved")(x, offset=1), [[0.540302, 0.841471, 0, 0]])
    close(Rotary(4)(x, offset=1), [[0.540302, 0, 0.841471, 0]])


@layouts
@pytest.mark.parametrize(("head_dim", "rotary_dim"), [(128, 128), (41, 22)])
def test_exact_at_any_position(layout, head_dim, rotary_dim, backend):
    rope, at = Rotary(head_dim, base=5e5, layout=layout, rotary_dim=rotary_dim), torch.tensor(FAR)
    cos, sin = oracle.cos_sin(FAR, oracle.ladder(rotary_dim, 5e5))
    close(torch.stack(rope.cos_sin(at)), torch.stack((cos, sin)), 5e-7)
    x, k = torch.rand(len(FAR), head_dim) * 2 - 1, torch.arange(rotary_dim // 2)
    u, v = (k, k + len(k)) if layout == "half" else (2 * k, 2 * k + 1)
    exact = x.double()
    exact[:, u], exact[:, v] = x[:, u] * cos - x[:, v] * sin, x[:, u] * sin + x[:, v] * cos
    close(rope(x, at), exact, 1e-6)
    close(rope(x.double(), at), exact, 1e-9)


@layouts
def test_shifting_every_position_keeps_the_scores(layout, backend):
    rope, (q, k) = Rotary(64, layout=layout), torch.nn.functional.normalize(torch.randn(2, 2, 20, 64), dim=-1)
    near, far = (rope.rotate(q, k, offset=offset) for offset in (0, 2**30))
    close(far[0].double() @ far[1].double().mT, near[0].double() @ near[1].double().mT, 2.4e-7)


@layouts
@pytest.mark.parametrize("dtype", FLOATS)
def test_ready_angles_and_in_place_give_the_same(layout, dtype, backend):
    rope = Rotary(16, layout=layout, rotary_dim=12, scaling=scaling.YaRN(4, 8), seq_dim=1)
    fused, at = torch.randn(2, 5, 8, 16).to(dtype), torch.randint(10**6, (2, 5))
    q, k, v = fused.split([4, 2, 2], 2)
    expected, kept = rope.rotate(q, k, at), v.clone()
    angles = rope.cos_sin(at, dtype=torch.promote_types(dtype, torch.float32))
    torch.testing.assert_close(functional.rotate(q, *angles, layout=layout, seq_dim=1), expected[0])
    outs = rope.rotate(q, k, at, inplace=True)
    assert outs[0] is q
    assert outs[1] is k
    torch.testing.assert_close((q, k, v), (*expected, kept))


def test_in_place_is_guarded(backend):
    rope, x = Rotary(4), torch.randn(1, 2, 3, 4)
    for q, k in (
        (x, x),
        (x, x[:, 1:]),
        (x[:, :1].expand(1, 2, 3, 4), x.clone()),
        (x[:, :, :2, :][:, 1:], x.flatten()[9:17].view(1, 1, 2, 4)),
    ):
        with pytest.raises(ValueError, match="overlap"):
            rope.rotate(q, k, inplace=True)
    weight = torch.ones(4, requires_grad=True)
    with pytest.raises(ValueError, match="needs a gradient"):
        rope(x * weight, inplace=True)
    loss = (x * weight).sum()
    rope(x, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_backward_keeps_neither_q_nor_k_nor_overwrites_gradients(backend):
    q, k = (torch.randn(1, heads, 6, 8, requires_grad=True) for heads in (4, 2))
    rope, saved, incoming = Rotary(8), [], [torch.randn_like(q), torch.randn_like(k)]
    kept = [gradient.clone() for gradient in incoming]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        outs = rope.rotate(q, k)
    gradients = torch.autograd.grad(outs, (q, k), incoming)
    assert not saved
    torch.testing.assert_close(gradients, rope.rotate(*kept, -torch.arange(6)))
    torch.testing.assert_close(incoming, kept, rtol=0, atol=0)


def test_gradient_of_one_output(backend):
    q, k = torch.randn(2, 1, 2, 6, 8).unbind()
    assert [x.requires_grad for x in Rotary(8).rotate(q, k.requires_grad_())] == [False, True]
    Rotary(8).rotate(q.requires_grad_(), k)[0].sum().backward()
    assert k.grad is None
    close(q.grad, Rotary(8)(torch.ones_like(q), -torch.arange(6)))


def test_gradients_of_positions_and_angles(device):
    x, at = torch.randn(2, 3, 8, dtype=torch.float64), torch.rand(3, dtype=torch.float64) * 100
    assert torch.autograd.gradcheck(Rotary(8), (x.requires_grad_(), at.requires_grad_()))
    cos, sin = (torch.randn(3, 4, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(functional.rotate, (x, cos, sin))


def test_gradient_through_ready_angles(backend):
    x = torch.randn(2, 3, 8, dtype=torch.float64, requires_grad=True)
    with torch.inference_mode():
        cos, sin = Rotary(8).cos_sin(torch.arange(3), dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda x: functional.rotate(x, cos, sin), x, fast_mode=True)


@pytest.mark.parametrize("rule", BY_LENGTH)
def test_length_is_per_row_and_can_be_pinned(rule, backend):
    rope, x = Rotary(8, scaling=rule), torch.randn(2, 100, 8)
    first = rope(x)
    rope(torch.randn(1000, 8))
    assert torch.equal(rope(x), first)
    assert not torch.allclose(rope(x[:, :64]), first[:, :64], atol=0.1)
    at = torch.stack((torch.arange(100) % 50, torch.arange(100)))
    close(rope(x, at), torch.stack((rope(x[0], at[0]), first[1])))
    close(functional.rotate(x, *rope.cos_sin(at)), rope(x, at))
    steps = [rope(x[:, n : n + 1], offset=n, length=100) for n in range(60, 70)]
    close(torch.cat(steps, 1), first[:, 60:70])


@pytest.mark.parametrize("rule", BY_LENGTH)
def test_tracing_needs_the_length_with_tensor_positions(rule):
    rope, x, at = Rotary(8, scaling=rule), torch.randn(2, 5, 8), torch.arange(10).view(2, 5) + 2**30
    with pytest.raises(ValueError, match="pass length="):
        torch.func.vmap(rope)(x, at)
    compiled = torch.compile(lambda x, at: rope(x, at, length=2**31), fullgraph=True, backend="aot_eager")
    close(compiled(x, at), rope(x, at, length=2**31), 2e-6)


def test_scaled_frequencies_stay_exact_far_out(backend):
    stretched = 10000 * (mpmath.mpf(3) * 2**31 / 100 - 2) ** (mpmath.mpf(16) / 14)
    for rule, frequencies in (
        (scaling.Linear(3), [f / 3 for f in oracle.ladder(16)]),
        (scaling.DynamicNTK(3, 100), oracle.ladder(16, stretched)),
    ):
        ours = Rotary(16, scaling=rule).cos_sin(torch.tensor(FAR), length=2**31, dtype=torch.float64)
        close(torch.stack(ours), torch.stack(oracle.cos_sin(FAR, frequencies)), 1e-9)


def test_explicit_frequencies(backend):
    given = [100.0, -0.5, 0.0]
    rope = Rotary(8, frequencies=given)
    assert rope.rotary_dim == 6
    close(rope.frequencies(), given, 1e-13)
    close(torch.stack(rope.cos_sin(torch.tensor(FAR))), torch.stack(oracle.cos_sin(FAR, given)), 5e-7)
    at, fast = torch.rand(50) * 1e-3, [2**25 * 3.1]
    close(torch.stack(Rotary(2, frequencies=fast).cos_sin(at)), torch.stack(oracle.cos_sin(at.tolist(), fast)), 5e-7)


def test_matches_llama_neox_gptj_and_rotary_embedding_torch():
    from rotary_embedding_torch import RotaryEmbedding
    from transformers import GPTNeoXConfig, LlamaConfig
    from transformers.models.gpt_neox import modeling_gpt_neox as neox
    from transformers.models.gptj import modeling_gptj as gptj
    from transformers.models.llama import modeling_llama as llama

    q, k, at = torch.rand(2, 4, 600, 32), torch.rand(2, 2, 600, 32), torch.arange(600)
    size, tolerance = {"hidden_size": 128, "num_attention_heads": 4}, drift(at)
    for module, angles, rope in (
        (llama, llama.LlamaRotaryEmbedding(LlamaConfig(**size)), Rotary(32)),
        (neox, neox.GPTNeoXRotaryEmbedding(GPTNeoXConfig(**size)), Rotary(32, rotary_dim=8)),
    ):
        for ours, theirs in zip(
            rope.rotate(q, k), module.apply_rotary_pos_emb(q, k, *angles(q, at[None])), strict=True
        ):
            close(ours, theirs, tolerance)
    sin, cos = gptj.create_sinusoidal_positions(600, 16)[None].chunk(2, -1)
    ours = Rotary(32, layout="interleaved", rotary_dim=16, seq_dim=1)(q.transpose(1, 2))
    close(ours[..., :16], gptj.apply_rotary_pos_emb(q.transpose(1, 2)[..., :16], sin, cos), tolerance[:, None])
    close(ours.transpose(1, 2), RotaryEmbedding(16).rotate_queries_or_keys(q), tolerance)


@pytest.mark.parametrize(("source", "target"), [("half", "interleaved"), ("interleaved", "half"), ("half", "half")])
@pytest.mark.parametrize("rotary_dim", [None, 6])
def test_converting_weights_keeps_the_logits(source, target, rotary_dim):
    x = torch.randn(9, 10, dtype=torch.float64)
    weights = [torch.randn(heads * 12, *rest, dtype=torch.float64) for heads in (4, 2) for rest in ((10,), ())]

    def logits(layout, wq, bq, wk, bk):
        q, k = ((x @ w.T + b).view(9, -1, 12).transpose(0, 1) for w, b in ((wq, bq), (wk, bk)))
        q, k = Rotary(12, layout=layout, rotary_dim=rotary_dim).rotate(q, k)
        return q @ k.repeat_interleave(2, 0).mT

    moved = [functional.convert_layout(w, 12, source=source, target=target, rotary_dim=rotary_dim) for w in weights]
    close(logits(target, *moved), logits(source, *weights), 1e-11)


X = torch.zeros(2, 4, 3, 8)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Rotary(7), "rotary_dim=6"),
        (lambda: Rotary(8, rotary_dim=10), "do not fit head_dim=8"),
        (lambda: Rotary(8, layout="adjacent"), "choose from half, interleaved"),
        (lambda: Rotary(8, scaling={"factor": 2}), "scaling must be a rule"),
        (lambda: Rotary(8, scaling=scaling.LongRoPE([1], [1], 8, factor=2)), "1 factors.*4 pairs"),
        (lambda: Rotary(8, frequencies=[1.0], base=5), "one or the other"),
        (lambda: Rotary(8, frequencies=[1.0], rotary_dim=4), "must be 2 numbers"),
        (lambda: Rotary(8, frequencies=torch.ones(4, requires_grad=True)), "no gradient"),
        (lambda: Rotary(8).rotate(X, X[:, :, :2]), "same tokens"),
        (lambda: Rotary(8)(X, inplace="no"), "inplace must be True or False"),
        (lambda: Rotary(8).rotate(X, X.half()), "make them the same"),
        (lambda: Rotary(8).rotate(X, X[:1], torch.zeros(2, 3)), "positions has shape"),
        (lambda: functional.rotate(X, torch.ones(3, 8), torch.ones(3, 8)), "halve tables"),
        (lambda: functional.rotate(X, torch.ones(1, 4), torch.ones(1, 4)), "cos has shape"),
        (lambda: functional.rotate(X, torch.ones(3, 4), torch.ones(3, 2)), "one shape"),
        (lambda: functional.convert_layout(torch.ones(10, 3), 4, source="half", target="half"), "multiple of head_dim"),
    ],
)
def test_wrong_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_a_key_and_a_later_query_never_get_different_frequencies():
    rope, x = Rotary(2, scaling=scaling.LongRoPE([1], [4], 4, attention_factor=1.0)), torch.tensor([[1.0, 0.0]])
    with pytest.raises(ValueError, match="KV cache; pass the final length="):
        rope(x, offset=4)
    assert float(rope(x, offset=4, length=5) @ rope(x, offset=3, length=5).T) == pytest.approx(0.968912, abs=1e-6)


@pytest.mark.parametrize("rule", BY_LENGTH)
@pytest.mark.parametrize("prompt", [60, 70])
@pytest.mark.parametrize("form", ["offset", "tensor offset", "positions"])
def test_decoding_without_a_length_equals_a_full_pass_until_it_is_refused(rule, prompt, form):
    rope, x = Rotary(8, scaling=rule), torch.randn(1, 80, 8)
    keys = rope(x[:, :prompt])
    with contextlib.suppress(ValueError):
        for at in range(prompt, 80):
            where = {"positions": torch.tensor([at])} if form == "positions" else {"offset": at}
            where = {"offset": torch.tensor(at)} if form == "tensor offset" else where
            keys = torch.cat((keys, rope(x[:, at : at + 1], **where)), 1)
    assert keys.shape[1] == (64 if prompt == 60 else 80 if isinstance(rule, scaling.LongRoPE) else 70)
    close(keys, rope(x[:, : keys.shape[1]]))

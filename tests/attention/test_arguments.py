import math
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import posenc
from posenc._ops import attention
from tests.oracle import close

schemes = pytest.mark.parametrize("name", ["none", "alibi", "t5"])


def dense(pe, q, k, v, positions=None, *, causal=False, mask=None, documents=None, scale=None):
    """Attention from its definition."""
    queries, keys = q.shape[2], k.shape[2]
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if isinstance(pe, posenc.RelativeBias):
        at = torch.atleast_2d(torch.arange(keys) if positions is None else positions)
        scores = scores + pe.at(at[:, None] - at[:, keys - queries :, None], q.dtype).transpose(0, 1)
    allowed = torch.ones_like(scores, dtype=torch.bool)
    allowed = allowed.tril(keys - queries) if causal else allowed
    if mask is not None:
        allowed = allowed & (mask[:, None, None] if mask.ndim == 2 else mask)
    if documents is not None:
        allowed = allowed & (documents[:, None, None] == documents[:, None, keys - queries :, None])
    return (scores.masked_fill(~allowed, -1e300).softmax(-1) * allowed) @ v


def build(name, heads):
    pe = posenc.build(name, dim=heads, num_heads=heads, causal=False).double()
    for weight in pe.parameters():
        weight.data.normal_()
    return pe


@pytest.fixture
def small_blocks(monkeypatch):
    for constant, value in (("VIEW_QUERIES", 7), ("CPU_SCORES", 1), ("ACCELERATOR_SCORES", 1)):
        monkeypatch.setattr(attention, constant, value)


def check(pe, q, k, v, *positions, **options):
    inputs = [q.requires_grad_(), k.requires_grad_(), v.requires_grad_(), *pe.parameters()]
    ours, expected = pe.attend(q, k, v, *positions, **options), dense(pe, q, k, v, *positions, **options)
    close(ours, expected, 1e-12)
    with torch.no_grad():
        close(pe.attend(q, k, v, *positions, **options), expected, 1e-12)
    incoming = torch.randn_like(ours)
    for a, b in zip(*(torch.autograd.grad(out, inputs, incoming) for out in (ours, expected)), strict=True):
        close(a, b, 1e-11)


@schemes
def test_equals_dense_attention(name, small_blocks, device):
    rng = random.Random(name)
    for _ in range(120):
        batch, key_heads, group, keys = rng.randint(1, 3), rng.randint(1, 2), rng.randint(1, 3), rng.randint(1, 50)
        heads, queries, rows = key_heads * group, rng.choice([1, keys, rng.randint(1, keys)]), rng.choice([1, batch])
        shapes = (heads, queries, 4), (key_heads, keys, 4), (key_heads, keys, rng.choice([4, 4, 3]))
        mask_shape = rng.choice([None, None, (rows, keys), (rows, 1, queries, keys), (1, heads, 1, keys)])
        check(
            build(name, heads),
            *(torch.randn(batch, *shape, dtype=torch.float64) for shape in shapes),
            rng.choice([None, None, torch.randint(-300, 300, (rows, keys)) + 2**40]),
            causal=rng.random() < 0.6,
            mask=mask_shape and torch.rand(mask_shape) < rng.choice([0.1, 0.8]),
            documents=rng.choice([None, None, torch.randint(3, (rows, keys)).sort().values]),
            scale=rng.choice([None, 0.3]),
        )


@schemes
@pytest.mark.parametrize("queries", [256, 257, 600])
def test_across_real_block_edges(name, queries, device):
    q, k, v = (torch.randn(1, 2, length, 4, dtype=torch.float64) for length in (queries, 600, 600))
    check(build(name, 2), q, k, v, causal=True)


@schemes
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_query_with_no_key_gives_zeros(name, dtype, device):
    x = torch.randn(2, 2, 4, 8, dtype=dtype, requires_grad=True)
    mask = torch.tensor([[False, False, True, True], [False] * 4])
    out = build(name, 2).float().attend(x, x, x, causal=True, mask=mask)
    assert out.dtype == dtype
    assert (out == 0).all(-1).all(1).tolist() == [[True, True, False, False], [True] * 4]
    assert torch.autograd.grad(out.sum(), x)[0].isfinite().all()


@schemes
@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 3), (2, 0, 0)])
def test_empty(name, shape, device):
    q, k = (torch.zeros(shape[0], 2, length, 4) for length in shape[1:])
    assert build(name, 2).attend(q, k, k[..., :3], causal=True).shape == (*q.shape[:3], 3)


def test_cross_attention(device):
    q, k = torch.randn(2, 2, 9, 4, dtype=torch.float64), torch.randn(2, 2, 5, 4, dtype=torch.float64)
    check(posenc.Encoding(), q, k, k.clone(), mask=torch.rand(2, 5) < 0.7)


@schemes
def test_autocast(name, device):
    pe, (q, k, v) = build(name, 8).float(), torch.randn(3, 1, 8, 300, 16)
    with torch.autocast(device.type, torch.bfloat16):
        out = pe.attend(q, k.bfloat16(), v, causal=True)
    assert out.dtype == torch.bfloat16
    close(out, dense(pe, *(x.bfloat16().double() for x in (q, k, v)), causal=True), 3e-2)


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


def test_a_users_bias_gets_its_gradient(small_blocks, device):
    class Scaled(posenc.RelativeBias):
        def __init__(self):
            super().__init__(2)
            self.rate = torch.nn.Linear(1, 2, dtype=torch.float64)

        def at(self, distances, dtype):
            return self.rate(distances.to(dtype)[..., None]).tanh().movedim(-1, 0)

    pe, qkv, at = Scaled(), torch.randn(3, 1, 2, 40, 4, dtype=torch.float64).unbind(), torch.arange(40) % 7
    check(pe, *qkv, causal=True)
    check(pe, *qkv, at, causal=True)
    with pytest.raises(ValueError, match="not among its weights"):
        posenc.functional.attend(*qkv, at, bias=pe.at)


def test_gradient_of_fractional_positions(small_blocks, device):
    x, at = torch.randn(1, 2, 20, 4, dtype=torch.float64), torch.rand(20, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda at: posenc.ALiBi(2).attend(x, x, x, at, causal=True), at, fast_mode=True)


@pytest.mark.parametrize("name", ["alibi", "t5"])
@pytest.mark.parametrize("option", ["none", "causal", "mask", "documents", "positions", "dropout"])
def test_nothing_is_length_by_length(name, option, monkeypatch):
    monkeypatch.setattr(attention, "CPU_SCORES", 2**15)
    length, largest, saved = 1024, [0], {}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            largest.extend(x.untyped_storage().nbytes() for x in tree_leaves(out) if isinstance(x, torch.Tensor))
            return out

    def save(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    index = torch.arange(length)
    values = {"causal": True, "mask": index % 3 > 0, "documents": index // 100, "positions": 2 * index, "dropout": 0.1}
    q = torch.randn(1, 2, length, 4, requires_grad=True)
    with Watch():
        with torch.autograd.graph.saved_tensors_hooks(save, lambda x: x):
            options = {option: values[option]} if option in values else {}
            out = build(name, 2).float().attend(q, q[:, :1], q[:, 1:], **options)
        out.sum().backward()
    assert 0 < max(largest) < length**2 / 2
    assert 0 < sum(saved.values()) < length**2 / 2


@schemes
def test_under_torch_func(name):
    pe, x = build(name, 2).requires_grad_(False), torch.randn(1, 2, 300, 4, dtype=torch.float64)
    gradients = [
        torch.func.grad(lambda x, f=f: f(x, x, x, causal=True).sum())(x)
        for f in (pe.attend, lambda *a, **k: dense(pe, *a, **k))
    ]
    close(*gradients, 1e-11)


Q = torch.zeros(2, 4, 3, 8)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((Q[0], Q[0], Q[0]), {}, "batch, heads, seq, head_dim"),
        ((Q, Q[:1], Q[:1]), {}, "same batch"),
        ((Q, Q[:, :3], Q[:, :3]), {}, "multiple"),
        ((Q, Q, Q[:, :, :2]), {}, "k and v"),
        ((Q, Q, Q.half()), {}, "one dtype"),
        ((Q, Q[:, :, :2], Q[:, :, :2]), {"causal": True}, "3 queries and 2 keys"),
        ((Q, Q, Q), {"mask": torch.ones(2, 3)}, "must be boolean"),
        ((Q, Q, Q), {"mask": torch.ones(3, 3, dtype=torch.bool)}, r"mask\[None, None\]"),
        ((Q, Q, Q), {"mask": torch.ones(2, 1, dtype=torch.bool)}, "mask has shape"),
        ((Q, Q, Q), {"documents": torch.zeros(2, dtype=torch.int64)}, "one for each key"),
        ((Q[:, :, :1], Q, Q, torch.zeros(1)), {}, "one for each key"),
        ((Q, Q, Q), {"dropout": math.inf}, "dropout must be finite"),
    ],
)
def test_wrong_arguments(arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        posenc.Encoding().attend(*arguments, **options)

"""Every argument together, against attention from its definition."""

import random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import posenc
from tests.attention.dense import Learned, build, check, dense, schemes
from tests.oracle import close


def random_call(rng, name):
    batch, key_heads, group, keys = rng.randint(1, 3), rng.randint(1, 3), rng.randint(1, 2), rng.randint(1, 50)
    heads, queries = key_heads * group, rng.choice([1, keys, rng.randint(1, keys), rng.randint(1, 60)])

    def rows():
        return rng.choice([1, batch])

    def sometimes(make):
        return make() if rng.random() < 0.35 else None

    def positions(count, start):
        kind = rng.choice(["counted", "counted", "ring", "near", "far", *["fractional"] * (name != "t5")])
        if kind == "fractional":
            return (torch.rand(rows(), count, dtype=torch.float64) * 40).requires_grad_(rng.random() < 0.5)
        if kind in ("near", "far"):
            return torch.randint(40 if kind == "near" else 400, (rows(), count))
        return (torch.arange(count) + start).roll(rng.randrange(count) if kind == "ring" else 0).expand(rows(), -1)

    def bias():
        shape = [rng.choice([1, size]) for size in (batch, heads, queries, keys)][rng.randint(0, 3) :]
        hidden = torch.rand(shape) < rng.choice([0, 0.5])
        return (
            torch.randn(shape, dtype=torch.float64).masked_fill(hidden, -torch.inf).requires_grad_(rng.random() < 0.5)
        )

    mask_shape = rng.choice([(rows(), keys), (rows(), 1, queries, keys), (1, heads, 1, keys)])
    options = {
        "positions": sometimes(lambda: positions(keys, rng.choice([0, 3]))),
        "causal": rng.random() < 0.6,
        "mask": sometimes(lambda: torch.rand(mask_shape) < rng.choice([0.1, 0.9])),
        "documents": sometimes(lambda: torch.randint(3, (rows(), keys)).sort().values),
        "scale": sometimes(lambda: rng.choice([0.3, 0, -0.2])),
        "window": sometimes(lambda: rng.choice([1, 2, 9, 30])),
        "bias": sometimes(bias),
    }
    if queries > keys or rng.random() < 0.4:
        options["q_positions"] = positions(queries, rng.randint(-3, keys))
        if options["documents"] is not None:
            options["q_documents"] = torch.randint(4, (rows(), queries)).sort().values
    if name == "steep":  # so that float64 skips keys
        pe = posenc.ALiBi(heads, slopes=[rng.choice([0.01, 3, 9, 40]) for _ in range(heads)])
    else:
        pe = Learned(heads) if name == "learned" else build(name, heads)
    shapes = (heads, queries, 4), (key_heads, keys, 4), (key_heads, keys, rng.choice([4, 4, 3, 6]))
    return pe, [torch.randn(batch, *shape, dtype=torch.float64) for shape in shapes], options


@pytest.mark.parametrize("name", ["none", "alibi", "steep", "t5", "learned"])
def test_values_and_gradients(name, small_blocks, device):
    rng = random.Random(name)
    for _ in range(200):
        pe, qkv, options = random_call(rng, name)
        check(pe, *qkv, **options)


@pytest.mark.parametrize("name", ["none", "steep", "t5", "learned"])
@pytest.mark.slow
def test_without_the_fused_kernel(name, small_blocks):
    rng = random.Random(name + " unfused")
    with sdpa_kernel(SDPBackend.MATH):
        for _ in range(40):
            pe, qkv, options = random_call(rng, name)
            check(pe, *qkv, **options)


@pytest.mark.parametrize("name", ["none", "alibi", "t5", "learned"])
@pytest.mark.slow
def test_the_route_of_accelerators(name, small_blocks, monkeypatch):
    """On CPU tensors that say they are elsewhere."""
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    rng = random.Random(name + " elsewhere")
    for _ in range(80):
        pe, qkv, options = random_call(rng, name)
        check(pe, *qkv, **options)


@schemes
@pytest.mark.parametrize("queries", [1, 100, 256, 257, 600])
def test_across_real_block_edges(name, queries, device):
    q, k, v = (torch.randn(1, 2, length, 4, dtype=torch.float64) for length in (queries, 600, 600))
    check(build(name, 2), q, k, v, causal=True)


@schemes
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.float16, 4e-3), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("option", ["causal", "chunk", "mask", "window", "ring"])
@pytest.mark.slow
def test_in_the_dtypes_of_fused_kernels(name, dtype, error, option, device):
    """The error is a share of the largest value, for the result and for each gradient."""
    keys, queries = 1300, 300 if option in ("chunk", "ring") else 1300
    pe, index = build(name, 4).float(), torch.arange(keys)
    inputs = [torch.randn(1, *shape, 32).to(dtype).requires_grad_() for shape in ((4, queries), (2, keys), (2, keys))]
    options = {
        "mask": {"mask": index[None] >= 200},
        "window": {"window": 100},
        "ring": {"positions": index.roll(500), "q_positions": index[-queries:]},
    }.get(option, {})
    ours = pe.attend(*inputs, causal=True, **options)
    expected = dense(pe, *(x.double() for x in inputs), causal=True, **options)
    incoming = torch.randn_like(ours)
    results = [(out, *torch.autograd.grad(out, [*inputs, *pe.parameters()], incoming)) for out in (ours, expected)]
    assert ours.dtype == dtype
    for found, wanted in zip(*results, strict=True):
        allowance = error if device.type == "cpu" else max(error, 4e-3)  # TF32
        close(found, wanted.double(), allowance * float(wanted.detach().abs().max()))

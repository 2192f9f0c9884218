"""Edge cases and wrong arguments."""

import math

import pytest
import torch

import posenc
from tests.attention.dense import build, check, dense, schemes
from tests.oracle import close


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


@pytest.mark.parametrize("scale", [0, -1.0])
def test_a_scale_that_is_not_positive(scale, device):
    q, v = torch.zeros(1, 1, 3, 1), torch.arange(3.0).view(1, 1, 3, 1)
    close(posenc.Encoding().attend(q, q, v, causal=True, scale=scale).flatten(), [0, 0.5, 1])


@schemes
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_serves_other_lengths(name):
    pe, (q, k, v) = build(name, 2).requires_grad_(False), torch.randn(3, 1, 2, 4, 8, dtype=torch.float64)
    traced = torch.jit.trace(lambda q, k, v: pe.attend(q, k, v, causal=True), (q, k, v))
    for queries in (1, 2, 4):
        close(traced(q[:, :, -queries:], k, v), dense(pe, q[:, :, -queries:], k, v, causal=True), 1e-12)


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
        ((Q, Q, Q), {"window": 0}, "window must be"),
        ((Q, Q, Q), {"window": 1.5}, "window must be"),
        ((Q, Q[:, :, :2], Q[:, :, :2]), {"window": 2}, "pass q_positions"),
        ((Q, Q, Q), {"q_positions": torch.arange(2)}, "one for each query"),
        ((Q, Q, Q), {"q_positions": torch.arange(3).half()}, "q_positions"),
        ((Q, Q, Q), {"q_documents": torch.arange(3)}, "q_documents needs documents"),
        ((Q, Q, Q), {"documents": torch.arange(3), "q_positions": torch.arange(3) + 1}, "pass q_documents"),
        ((Q, Q, Q), {"bias": torch.ones(3, 3, dtype=torch.bool)}, "pass it as mask"),
        ((Q, Q, Q), {"bias": torch.ones(2, 3)}, r"bias\[:, None, None\]"),
        ((Q, Q, Q), {"bias": posenc.ALiBi(4).at}, "is a tensor, but got a function; pass that to functional.attend"),
    ],
)
def test_wrong_arguments(arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        posenc.Encoding().attend(*arguments, **options)


FAR = posenc.functional.Far(1, lambda x, positions, side: x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bias": torch.zeros(3, 3)}, "is a function of .* pass a tensor as dense_bias"),
        ({"terms": [posenc.ALiBi(4)]}, "a term must be .* but got a ALiBi"),
        ({"terms": [FAR], "far": FAR}, "two rules for far keys"),
        ({"terms": [posenc.functional.Product(Q, Q[:, :, :2])]}, r"\(2, 4, 3, 8\) and \(2, 4, 2, 8\)"),
        ({"terms": [posenc.functional.Product(Q[:, :2], Q)]}, r"start as q and k do, with \(2, 4, 3\)"),
    ],
)
def test_wrong_terms(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        posenc.functional.attend(Q, Q, Q, **options)

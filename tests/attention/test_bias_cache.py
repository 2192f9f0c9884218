"""The biases that are cached for small calls."""

import math

import pytest
import torch

import posenc
from tests.attention.dense import check, dense
from tests.oracle import close


def inputs(queries, keys):
    return [torch.randn(1, 2, length, 4, dtype=torch.float64) for length in (queries, keys, keys)]


def test_no_call_reads_the_bias_of_another(device):
    posenc.clear_tables()
    for pe in (posenc.ALiBi(2), posenc.ALiBi(2, slopes=[0.3, 0.01])):
        for options in ({}, {"causal": True}, {"window": 5}):
            for queries, keys in ((1, 7), (3, 300), (4, 4), (1, 700), (1, 2)):
                check(pe, *inputs(queries, keys), **options)
    assert posenc.table_bytes() > 0


def test_training_after_inference_mode(device):
    posenc.clear_tables()
    with torch.inference_mode():
        posenc.ALiBi(2).attend(*inputs(3, 9))
    check(posenc.ALiBi(2), *inputs(3, 9))


def test_the_same_bits_with_nothing_kept(device):
    pe, qkv = posenc.ALiBi(2), [x.float() for x in inputs(5, 9)]
    out, limit = pe.attend(*qkv, causal=True), posenc.set_table_limit(0)
    try:
        assert torch.equal(pe.attend(*qkv, causal=True), out)
    finally:
        posenc.set_table_limit(limit)


EDITS = {
    "in place": lambda pe: pe.weight.normal_(),
    "through data": lambda pe: pe.weight.data.normal_(),
    "new data": lambda pe: setattr(pe.weight, "data", torch.randn_like(pe.weight)),
    "new parameter": lambda pe: setattr(pe, "weight", torch.nn.Parameter(torch.randn_like(pe.weight))),
    "same bytes, other dtype": lambda pe: setattr(pe.weight, "data", pe.weight.data.view(torch.float16)),
}


@pytest.mark.parametrize("edit", EDITS)
@torch.no_grad()
def test_a_cached_bias_follows_its_weight(edit, device):
    posenc.clear_tables()
    pe, qkv = posenc.T5Bias(2).bfloat16(), inputs(1, 9)
    for _ in range(2):
        close(pe.attend(*qkv), dense(pe, *qkv), 1e-12)
    assert posenc.table_bytes() > 0 or device.type != "cpu"
    EDITS[edit](pe)
    close(pe.attend(*qkv), dense(pe, *qkv), 1e-12)


def test_a_weight_still_gets_its_gradient_once_its_bias_is_cached(device):
    pe = posenc.T5Bias(2).double()
    with torch.no_grad():
        pe.attend(*inputs(3, 9))
    check(pe, *inputs(3, 9))


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda q, k, v: (q, k, v.float()), {}),
        (lambda q, k, v: (q, k[:, :, :2], v[:, :, :2]), {}),
        (lambda q, k, v: (q.repeat(2, 1, 1, 1), k, v), {}),
        (lambda q, k, v: (q, k, v[:, :1]), {}),
        (lambda q, k, v: (q, k, v), {"scale": math.inf}),
        (lambda q, k, v: (q, k, v), {"causal": 0}),
    ],
)
def test_wrong_input_is_still_refused_once_a_bias_is_cached(change, options):
    pe, qkv = posenc.ALiBi(2), inputs(3, 9)
    pe.attend(*qkv)
    with pytest.raises((TypeError, ValueError)):
        pe.attend(*change(*qkv), **options)

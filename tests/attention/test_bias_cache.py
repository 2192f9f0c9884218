"""The biases that are kept for small calls."""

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


def test_a_learned_bias_is_never_kept(device):
    pe, qkv = posenc.T5Bias(2).double().requires_grad_(False), inputs(1, 9)
    for _ in range(2):
        pe.weight.data.normal_()
        close(pe.attend(*qkv), dense(pe, *qkv), 1e-12)

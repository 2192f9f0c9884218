import gc
import weakref

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

from posenc import ALiBi, T5Bias, functional
from tests.oracle import close

both = pytest.mark.parametrize("make", [ALiBi, T5Bias])


def test_slopes_match_bloom():
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    assert ALiBi(6).slopes.tolist() == [1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8]
    for heads in range(1, 129):
        theirs = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
        # BLOOM raises a float32 ratio to the power of the head's number, which multiplies its rounding error.
        torch.testing.assert_close(ALiBi(heads).bfloat16().slopes, theirs, rtol=(heads + 2) * 2**-24, atol=0)


def test_distances_count_from_the_cache(device):
    assert (ALiBi(8).bias(1, 4)[0] / -0.5).tolist() == [[3, 2, 1, 0]]
    far = ALiBi(8).bias(1, 1002, dtype=torch.bfloat16)[0, 0]
    assert far[1001] - far[1000] == 0.5


@pytest.mark.parametrize("bidirectional", [True, False])
@pytest.mark.parametrize(("buckets", "reach"), [(32, 128), (32, 64), (32, 256), (64, 256), (7, 20)])
def test_buckets_match_t5(bidirectional, buckets, reach):
    from transformers.models.t5.modeling_t5 import T5Attention

    pe, distances = (
        T5Bias(1, num_buckets=buckets, max_distance=reach, bidirectional=bidirectional),
        torch.arange(-1100, 1101),
    )
    pe.weight.data = torch.arange(buckets).float()[:, None]
    theirs = T5Attention._relative_position_bucket(distances, bidirectional, buckets, reach)
    assert pe.at(distances, torch.float32)[0].tolist() == theirs.tolist()


def test_bucket_edges():
    behind = functional.t5_buckets()[128::-1]
    assert [behind.index(bucket) for bucket in range(8, 16)] == [8, 12, 16, 23, 32, 46, 64, 91]


@both
@pytest.mark.parametrize("queries", [20, 3])
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_three_views_agree(make, queries, device):
    pe = make(4).requires_grad_(False)
    for weight in pe.parameters():
        weight.normal_()
    q, (k, v) = torch.randn(2, 4, queries, 16), torch.randn(2, 2, 4, 20, 16)
    dense = scaled_dot_product_attention(q.double(), k.double(), v.double(), pe.bias(queries, 20).double())
    tolerance = 2e-6 if device.type == "cpu" else 1e-2  # TF32
    close(pe.attend(q, k, v), dense, tolerance)
    close(flex_attention(q, k, v, score_mod=pe.score_mod(queries, 20)), dense, tolerance)


@both
def test_a_rank_gets_its_own_heads(make):
    pe, (q, k, v) = make(6), torch.randn(3, 1, 6, 9, 4)
    parts = [pe.shard(rank, 3).attend(*(x[:, 2 * rank : 2 * rank + 2] for x in (q, k, v))) for rank in range(3)]
    close(torch.cat(parts, 1), pe.attend(q, k, v))
    with pytest.raises(ValueError, match="6 heads cannot be split equally over world_size=4"):
        pe.shard(0, 4)


@both
def test_wrong_arguments(make):
    q = torch.zeros(1, 2, 3, 4)
    with pytest.raises(ValueError, match="q has 2 heads.*has 1"):
        make(1).attend(q, q, q)
    with pytest.raises(ValueError, match="q_length=4 cannot exceed k_length=3"):
        make(2).bias(4, 3)
    with pytest.raises(ValueError, match=r"limit of 2\^36"):
        make(2).bias(10**6, 10**6)
    with pytest.raises(ValueError, match="at most 65,536"):
        make(10**9)


def test_t5_refuses_what_it_cannot_bucket():
    q = torch.zeros(1, 2, 3, 4)
    with pytest.raises(TypeError, match="positions must be integers"):
        T5Bias(2).attend(q, q, q, torch.rand(3))
    with pytest.raises(ValueError, match="max_distance must be at least 9"):
        T5Bias(2, max_distance=8)


@pytest.mark.pretrained
def test_t5_small():
    from transformers import T5Model

    model = T5Model.from_pretrained("google-t5/t5-small")
    for stack, bidirectional in ((model.encoder, True), (model.decoder, False)):
        theirs, pe = stack.block[0].layer[0].SelfAttention, T5Bias(8, bidirectional=bidirectional)
        pe.load_state_dict(theirs.relative_attention_bias.state_dict())
        for queries, keys in ((300, 300), (1, 300), (5, 40)):
            expected = theirs.compute_bias(queries, keys, past_seen_tokens=keys - queries)[0]
            assert torch.equal(pe.bias(queries, keys), expected)


def test_a_bias_leaves_no_callback_of_ours_to_run_while_python_exits():
    """A weak reference to its method did, and then printed "Exception ignored in WeakMethod"."""
    pe, q = ALiBi(2), torch.randn(1, 2, 300, 4)
    pe.attend(q, q, q, torch.arange(300) * 1.5)
    assert not any(isinstance(reference, weakref.WeakMethod) for reference in weakref.getweakrefs(pe))
    reference = weakref.ref(pe)
    del pe
    gc.collect()
    assert reference() is None

"""The schemes whose terms depend on content, score by score."""

import pytest
import torch
import transformers as hf

import posenc
from posenc import functional
from posenc.lab.comparison.records import Settings
from posenc.lab.comparison.schemes import prepare_schemes
from tests.oracle import close


def weights_of(pe, q, k, *positions, **options):
    """Attention over one-hot values."""
    return pe.attend(q, k, torch.eye(k.shape[2], dtype=q.dtype).expand(*k.shape[:2], -1, -1), *positions, **options)


def random(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize("keys", [False, True])
def test_berts_relative_key_counts_the_other_way(keys):
    table, q, k = random(17, 4), random(2, 3, 9, 4), random(2, 3, 9, 4)
    rows = table[torch.arange(9)[:, None] - torch.arange(9) + 8]
    scores = q @ k.mT + torch.einsum("bhid,ijd->bhij", q, rows) + keys * torch.einsum("bhjd,ijd->bhij", k, rows)
    pe = posenc.ShawBias.from_weight(table, left=8, right=8, direction=-1, keys=keys)
    close(weights_of(pe, q, k), (scores / 2).softmax(-1), 1e-12)


def test_shaw_with_fewer_queries_than_keys():
    from transformers.models.wav2vec2_bert import modeling_wav2vec2_bert as theirs

    layer = theirs.Wav2Vec2BertSelfAttention(hf.Wav2Vec2BertConfig(hidden_size=16, num_attention_heads=2))
    q, k = torch.randn(2, 2, 80, 8), torch.randn(2, 2, 95, 8)
    term = theirs._apply_relative_key_position_encoding(layer, q, k)[1]
    pe = posenc.ShawBias.from_weight(layer.distance_embedding.weight, left=64, right=8)
    close(weights_of(pe, q, k, q_positions=torch.arange(80)), (q @ k.mT / 8**0.5 + term).softmax(-1))


@pytest.mark.parametrize("queries", [1, 6, 11])
def test_xlnet_with_a_memory(queries):
    model = hf.XLNetModel(hf.XLNetConfig(vocab_size=4, d_model=16, n_head=2, d_head=8, n_layer=1, d_inner=4)).eval()
    layer = model.layer[0].rel_attn
    for weight in layer.parameters():
        weight.data.normal_(std=0.3)
    q, k, v = torch.randn(queries, 2, 2, 8), torch.randn(11, 2, 2, 8), torch.randn(11, 2, 2, 8)
    projected = torch.einsum("ibh,hnd->ibnd", model.relative_positional_encoding(queries, 11, bsz=2), layer.r)
    pe = posenc.TransformerXL.from_weight(layer.r, layer.r_w_bias, layer.r_r_bias)
    ours = pe.attend(*(x.permute(1, 2, 0, 3) for x in (q, k, v)))
    close(ours.permute(2, 0, 1, 3), layer.rel_attn_core(q, k, v, projected), 2e-6)


@pytest.mark.parametrize("layout", ["interleaved", "sin_cos"])
@pytest.mark.parametrize("step", [1, 3, 10**6, 0.37], ids=["counted", "table", "sparse", "fractional"])
def test_transformer_xl_at_any_positions(layout, step):
    pe, q, k = posenc.TransformerXL(12, 2, 4, layout=layout).double(), random(2, 2, 5, 4), random(2, 1, 7, 4)
    positions = torch.arange(7, dtype=torch.float64 if step < 1 else None) * step + torch.tensor([[0], [40]])
    waves = posenc.Sinusoidal(12, layout=layout).encode(positions[:, 2:, None] - positions[:, None], dtype=q.dtype)
    table = (waves @ pe.projection.weight.T).unflatten(-1, (2, 4))
    scores = (q + pe.u[:, None]) @ k.mT + torch.einsum("bhid,bijhd->bhij", q + pe.v[:, None], table)
    close(weights_of(pe, q, k, positions), (scores / 2).softmax(-1), 1e-12)


@pytest.mark.parametrize(("buckets", "max_distance"), [(256, 512), (8, 20), (32, 1000), (2, 9)])
def test_debertas_buckets_and_that_they_stop_changing(buckets, max_distance):
    from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

    distances = torch.arange(-3000, 3001)
    theirs = (make_log_bucket_position(-distances, buckets, max_distance).long() + buckets).clamp(0, 2 * buckets - 1)
    ours = torch.tensor(functional.deberta_buckets(buckets, max_distance))
    assert torch.equal(ours[distances.clamp(-max_distance, max_distance) + max_distance], theirs)


def test_disentangled_trains_the_modules_that_it_shares():
    embeddings, projection, q = torch.nn.Embedding(8, 6), torch.nn.Linear(6, 6), torch.randn(1, 2, 9, 3)
    pe = posenc.Disentangled.from_modules(embeddings, 2, key_proj=projection, query_proj=None, max_distance=6)
    pe.attend(q, q, q).square().sum().backward()
    assert embeddings.weight.grad.any()
    assert projection.weight.grad.any()


@pytest.mark.parametrize(("q_shape", "k_shape"), [((4, 6), (4, 6)), ((2, 3), (4, 6)), ((4, 6), (2, 2))])
def test_decomposed_with_pooled_queries_or_keys(q_shape, k_shape):
    from transformers.models.vitdet.modeling_vitdet import add_decomposed_relative_positions

    tables, cells = (torch.randn(7, 4), torch.randn(11, 4)), posenc.positions.grid
    q, k = torch.randn(2, 1, q_shape[0] * q_shape[1], 4), torch.randn(2, 1, k_shape[0] * k_shape[1], 4)
    scores = add_decomposed_relative_positions((q @ k.mT / 2)[:, 0], q[:, 0], *tables, q_shape, k_shape)
    q_stride, k_stride = (torch.tensor([4 // height, 6 // width]) for height, width in (q_shape, k_shape))
    at_keys, at_queries = cells(*k_shape) * k_stride + k_stride - 1, cells(*q_shape) * q_stride
    ours = weights_of(posenc.DecomposedBias.from_weight(*tables), q, k, at_keys, q_positions=at_queries)
    close(ours[:, 0], scores.softmax(-1))


def test_compare_scores_them_past_the_training_length():
    settings = Settings()
    for spec in prepare_schemes(["shaw", "transformer-xl", "disentangled", "temperature"], settings):
        assert spec.lengths == tuple(settings.lengths), spec.unable


Q = torch.zeros(1, 2, 6, 4)


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (lambda: posenc.ShawBias.from_weight(torch.zeros(73, 8), left=64, right=9), r"\(73, 8\).*\(74, 8\)"),
        (lambda: posenc.ShawBias(8).attend(Q, Q, Q), r"\(1, 2, 6, 4\).*\(batch, heads, seq, 8\)"),
        (lambda: posenc.TransformerXL.from_weight(torch.zeros(6, 8), Q[0, 0, :2], Q[0, 0, :2]), r"\(6, 8\).*\(8, 8\)"),
        (lambda: posenc.TransformerXL(16, 4).attend(Q, Q, Q), r"\(1, 2, 6, 4\).*\(batch, 4, seq, 4\)"),
        (lambda: posenc.TransformerXL(10, 4), "no multiple"),
        (lambda: posenc.Disentangled(8, 2, buckets=7), "even"),
        (lambda: posenc.Disentangled(8, 2, max_distance=100), "max_distance must be at least 130"),
        (
            lambda: posenc.Disentangled.from_modules(
                torch.nn.Embedding(512, 8), 2, key_proj=torch.nn.Linear(6, 8), query_proj=None
            ),
            r"\(8, 6\).*\(8, 8\)",
        ),
        (lambda: posenc.DecomposedBias.from_weight(torch.zeros(7, 4), torch.zeros(6, 4)), r"\(6, 4\).*\(7, 4\)"),
        (lambda: posenc.DecomposedBias((2, 2), 4).attend(Q, Q, Q), r"\(2, 2\) has 4 patches.*6; use .resized"),
    ],
)
def test_what_does_not_fit_is_an_error_with_both_shapes(fail, message):
    with pytest.raises(ValueError, match=message):
        fail()


@pytest.mark.parametrize("queries", [1, 200, 300])
@pytest.mark.parametrize("positions", [None, 3 * torch.arange(300)])
def test_profiles_are_mixed_within_their_extent_and_add_nothing_elsewhere(queries, positions):
    pe, q, k = posenc.ProfileBias(3, 7).double(), random(2, 4, queries, 8), random(2, 2, 300, 8)
    mixes = random(2, 4, queries, 3).requires_grad_()
    pe.weight.data.normal_()
    at = torch.arange(300) if positions is None else positions
    back = at[-queries:, None] - at
    term = torch.einsum("bhip,pij->bhij", mixes, pe.weight[:, back.clamp(0, 6)]) * ((back >= 0) & (back < 7))
    expected = (0.3 * q @ k.repeat_interleave(2, 1).mT + term).softmax(3)
    found = weights_of(pe, q, k, positions, mixes=mixes, scale=0.3)
    close(found, expected, 1e-12)
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), (mixes, pe.weight)) for x in (found, expected)))


def test_profiles_need_their_mixes():
    pe, q = posenc.ProfileBias(3, 7), torch.zeros(1, 2, 5, 4)
    with pytest.raises(TypeError, match="needs mixes="):
        posenc.Compose(posenc.Rotary(4), pe).attend(q, q, q)
    with pytest.raises(ValueError, match=r"must be \(batch, heads, queries, 3\)"):
        pe.attend(q, q, q, mixes=q)

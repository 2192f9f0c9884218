"""ReRoPE and Self-Extend against their definitions: every pair of tokens rotated to its own positions."""

import copy
import math
import random

import pytest
import torch
from torch.testing import assert_close

import posenc
from posenc import ReRoPE, Rotary, SelfExtend
from posenc._ops.attention import plan
from posenc._ops.attention.kernels import flash
from posenc.testing import check_encoding
from tests.attention.test_memory import largest_allocation

WIDTH, WINDOW, TRAINED = 8, 5, 9
ROPE = Rotary(WIDTH, base=50.0, rotary_dim=6, attention_factor=1.2)
#: Each encoding, and where it puts a query at i and a key at j that is at least a window behind.
METHODS = {
    "rerope": (ReRoPE(ROPE, window=WINDOW), lambda i, j: (WINDOW + 0 * i, 0 * j)),
    "leaky": (
        ReRoPE(ROPE, window=WINDOW, leak=2.5, trained_length=TRAINED),
        lambda i, j: (WINDOW + (i - WINDOW) / 2.5, j / 2.5),
    ),
    "late": (ReRoPE(ROPE, window=WINDOW, capped_from=TRAINED), lambda i, j: (WINDOW + 0 * i, 0 * j)),
    "self-extend": (SelfExtend(ROPE, window=WINDOW, group=3), lambda i, j: (i // 3 + WINDOW - WINDOW // 3, j // 3)),
}
every_method = pytest.mark.parametrize("name", METHODS)


@pytest.fixture(params=["fused", "matmuls"])
def route(request, monkeypatch):
    """Small blocks, on the CPU's kernel or as on any other device."""
    monkeypatch.setattr(plan, "CPU_QUERIES", 8)
    monkeypatch.setattr(plan, "FEWEST_QUERIES", 4)
    if request.param == "matmuls":
        monkeypatch.setattr(flash, "serves", lambda call: False)


def inputs(count, dtype=torch.float64, value_width=WIDTH):
    shapes = (2, 4, count, WIDTH), (2, 2, count, WIDTH), (2, 2, count, value_width)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def defined(name, q, k, v, positions, allowed, bias=0):
    """From queries and keys that are not rotated."""
    encoding, place = METHODS[name]
    positions = torch.atleast_2d(positions).double()
    i, j = positions[:, None, :, None], positions[:, None, None]
    (q_behind, k_behind), (k_ahead, q_ahead) = place(i, j), place(j, i)
    distance = torch.where(i - j >= WINDOW, q_behind - k_behind, torch.where(j - i >= WINDOW, q_ahead - k_ahead, i - j))
    if encoding.capped_from:
        distance = torch.where(i < TRAINED, i - j, distance)
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    q_pairs, k_pairs = (torch.complex(x[..., :3], x[..., 3:6]) for x in (q, k))
    turns = torch.exp(1j * distance[..., None] * 50.0 ** -(torch.arange(3.0).double() / 3))
    scores = 1.2**2 * (q_pairs[:, :, :, None] * turns * k_pairs[:, :, None].conj()).real.sum(-1)
    scores = scores + q[..., 6:] @ k[..., 6:].mT
    if getattr(encoding, "trained_length", None):
        scores = scores * ((i + 1).log() / math.log(TRAINED)).clamp(min=1)
    scores = (scores / math.sqrt(WIDTH) + bias).masked_fill(~allowed, -math.inf)
    is_blind = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0) @ v


def case(kind, count):
    """Positions, the options of attend, and the same as a mask."""
    index = torch.arange(count)
    causal, everything = index[:, None] >= index, torch.ones(count, count, dtype=torch.bool)
    real = torch.stack((index >= 0, index >= 7))
    documents = torch.stack((index // 13, index // 20))
    scattered = torch.rand(2, 4, count, count) < 0.3
    return {
        "causal": (None, {"causal": True}, causal),
        "both ways": (None, {}, everything),
        "window": (None, {"window": 11}, (index[:, None] - index).abs() < 11),
        "padded": (posenc.positions.from_mask(real), {"causal": True, "mask": real}, causal & real[:, None, None]),
        "packed": (
            posenc.positions.from_documents(documents),
            {"causal": True, "documents": documents},
            causal & (documents[:, None, :, None] == documents[:, None, None]),
        ),
        "shuffled": (torch.randperm(3 * count)[:count], {"causal": True}, causal),
        "fractional": (index.double() * 0.7, {}, everything),
        "any mask": (None, {"mask": scattered}, scattered),
    }[kind]


@every_method
@pytest.mark.parametrize(
    "kind", ["causal", "both ways", "window", "padded", "packed", "shuffled", "fractional", "any mask"]
)
def test_values_and_gradients(name, kind, route):
    encoding, (q, k, v) = METHODS[name][0], inputs(37, value_width=6)
    positions, options, allowed = case(kind, 37)
    found = encoding.attend(*encoding.rotate(q, k, positions), v, positions, **options)
    expected = defined(name, q, k, v, torch.arange(37) if positions is None else positions, allowed)
    assert_close(found, expected, atol=1e-11, rtol=0)
    weights = torch.randn_like(found)
    assert_close(*(torch.autograd.grad(out, (q, k, v), weights) for out in (found, expected)), atol=1e-10, rtol=0)


@pytest.mark.parametrize("seed", range(40))
def test_any_mixture_of_masks(seed, route):
    draw = random.Random(seed)
    name, count = draw.choice(list(METHODS)), draw.randint(1, 40)
    queries, index = draw.randint(1, count), torch.arange(count)
    apart, options = index[:, None] - index, {}
    allowed = torch.ones(count, count, dtype=torch.bool)
    if draw.random() < 0.5:
        options["causal"], allowed = True, apart >= 0
    if draw.random() < 0.4:
        options["window"] = draw.randint(1, 15)
        allowed = allowed & (apart.abs() < options["window"])
    if draw.random() < 0.4:
        options["documents"] = index // draw.randint(1, 20)
        allowed = allowed & (options["documents"][:, None] == options["documents"])
    if draw.random() < 0.4:
        options["mask"] = (index >= draw.randint(0, count)) ^ (draw.random() < 0.5)
        allowed = allowed & options["mask"]
    encoding, (q, k, v) = METHODS[name][0], inputs(count)
    turned_q, turned_k = encoding.rotate(q, k)
    found = encoding.attend(turned_q[:, :, -queries:], turned_k, v, **options)
    expected = defined(name, q, k, v, index, allowed)[:, :, -queries:]
    assert_close(found, expected, atol=1e-11, rtol=0)
    assert_close(*(torch.autograd.grad(out.sin().sum(), (q, k, v)) for out in (found, expected)), atol=1e-10, rtol=0)


@pytest.mark.parametrize("learned", [False, True])
def test_a_bias_that_hides_all_the_near_or_all_the_far_keys(learned, route):
    encoding, (q, k, v) = METHODS["rerope"][0], inputs(20)
    bias = torch.randn(1, 4, 20, 20, dtype=torch.float64)
    bias[:, :, 15, 10:], bias[:, :, 16, :12], bias[:, :, 17] = -math.inf, -math.inf, -math.inf
    leaves = (q, k, v, bias) if learned else (q, k, v)
    bias.requires_grad_(learned)
    found = encoding.attend(*encoding.rotate(q, k), v, causal=True, bias=bias)
    expected = defined("rerope", q, k, v, torch.arange(20), torch.ones(20, 20).tril() > 0, bias)
    assert_close(found, expected, atol=1e-11, rtol=0)
    assert_close(*(torch.autograd.grad(out.sin().sum(), leaves) for out in (found, expected)), atol=1e-10, rtol=0)


@every_method
@torch.no_grad()
def test_a_growing_and_a_preallocated_cache_equal_one_pass(name, route):
    encoding, (q, k, v) = METHODS[name][0], inputs(21)
    whole = encoding.attend(*encoding.rotate(q, k), v, causal=True)
    cache = torch.zeros_like(k)
    for first, end in (0, 3), (3, 4), (4, 12), (12, 13), (13, 21):
        new, cache[:, :, first:end] = encoding.rotate(q[:, :, first:end], k[:, :, first:end], offset=first)
        assert_close(encoding.attend(new, cache[:, :, :end], v[:, :, :end], causal=True), whole[:, :, first:end])
        found = encoding.attend(new, cache, v, q_positions=torch.arange(first, end), causal=True)
        assert_close(found, whole[:, :, first:end])


@every_method
@pytest.mark.parametrize("options", [{}, {"channels": "last"}, {"layout": "interleaved", "direction": -1}])
@torch.no_grad()
def test_a_decode_step_equals_the_last_query_of_a_longer_call(name, options, backend):
    encoding, (q, k, v) = copy.deepcopy(METHODS[name][0]), inputs(30)
    encoding.rotary = Rotary(WIDTH, rotary_dim=6, **options)
    mask = torch.stack((torch.arange(30) > 3, torch.zeros(30, dtype=torch.bool)))
    for given in ({"causal": True}, {"mask": mask}, {"positions": torch.randperm(30) + TRAINED}):
        step, chunk = (encoding.attend(q[:, :, -count:], k, v, **given) for count in (1, 2))
        assert_close(step, chunk[:, :, 1:], atol=1e-11, rtol=0)


def test_a_decode_step_copies_no_keys():
    q, k = torch.randn(1, 4, 1, 64), torch.randn(1, 2, 5000, 64)
    assert largest_allocation(lambda: ReRoPE(Rotary(64), window=9).attend(q, k, k, causal=True)) < k.nbytes / 10


@every_method
def test_input_within_the_window_gives_the_bits_of_plain_rotary(name):
    encoding, (q, k, v) = METHODS[name][0], inputs(WINDOW, torch.float32)
    assert torch.equal(*(each.attend(*each.rotate(q, k), v, causal=True) for each in (encoding, ROPE)))


@every_method
def test_distances_are_those_of_the_definition(name):
    encoding, place = METHODS[name]
    i, j = torch.tensor([23]), torch.arange(19)
    q_at, k_at = place(i.double(), j.double())
    assert_close(encoding.distances(i, j)[0].double(), k_at - q_at)
    assert_close(encoding.distances(j, i)[:, 0].double(), torch.where(j < encoding.capped_from, i - j, q_at - k_at))


@every_method
def test_queries_and_keys_must_be_of_the_same_tokens(name):
    q, k, _ = inputs(4)
    with pytest.raises(ValueError, match="the same tokens"):
        METHODS[name][0].rotate(q[:, :, -1:], k)


def test_dropout_keeps_the_mean():
    encoding, (q, k, _) = METHODS["rerope"][0], inputs(300, torch.float32)
    out = encoding.attend(q, k, torch.ones_like(k), dropout=0.5)
    assert out.std() > 0.02
    assert abs(out.mean() - 1) < 0.02


@pytest.mark.parametrize("causal", [False, True])
def test_second_derivatives(causal, route):
    encoding = METHODS["self-extend"][0]
    (q, k, v), allowed = inputs(20), case("causal" if causal else "both ways", 20)[2]
    ours = encoding.attend(*encoding.rotate(q, k), v, causal=causal)
    found = []
    for out in (ours, defined("self-extend", q, k, v, torch.arange(20), allowed)):
        first = torch.autograd.grad(out.sum(), (q, v), create_graph=True)
        found.append([torch.autograd.grad(x.square().sum(), k, retain_graph=True) for x in first])
    assert_close(*found, atol=1e-9, rtol=0)


@torch.no_grad()
def test_weights_sum_to_one_under_the_lowest_finite_bias(route):
    """transformers hides padding so."""
    q, bias = torch.zeros(1, 20, 2, WIDTH).transpose(1, 2), torch.finfo().min * (torch.arange(20) < 10)
    out = METHODS["rerope"][0].attend(q, q, q + 1, causal=True, bias=bias)
    assert_close(out, q + 1)
    assert out.is_contiguous()


def test_a_leak_keeps_the_promises():
    check_encoding(lambda model: ReRoPE(Rotary(model.head_dim), window=3, leak=2.5), skip=["compile"])


def test_it_composes_with_a_scheme_that_acts_elsewhere():
    def make(model):
        return posenc.Compose(posenc.Sinusoidal(model.dim), SelfExtend(Rotary(model.head_dim), window=3, group=2))

    check_encoding(make, skip=["compile"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ReRoPE(posenc.ALiBi(2), window=4), "rotary must be a posenc.Rotary"),
        (lambda: ReRoPE(posenc.MultiAxisRotary(8), window=4), "no one distance"),
        (lambda: ReRoPE(Rotary(8, seq_dim=1), window=4), "seq_dim=1"),
        (lambda: ReRoPE(Rotary(8, scaling=posenc.scaling.DynamicNTK(2, 8)), window=4), "depend on the length"),
        (lambda: ReRoPE(ROPE, window=0), "window"),
        (lambda: ReRoPE(ROPE, window=4, leak=0.25), "at least 1"),
        (lambda: ReRoPE(ROPE, window=4, trained_length=1), "trained_length"),
        (lambda: SelfExtend(ROPE, window=4, group=1.5), "group"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_input_before_the_capped_queries_gets_plain_attention_bit_for_bit():
    q, k, v = inputs(30, torch.float32)
    plain = ROPE.attend(q[:, :, :TRAINED], k[:, :, :TRAINED], v[:, :, :TRAINED], causal=True)
    for count in (TRAINED, 30):
        found = METHODS["late"][0].attend(q[:, :, :count], k[:, :, :count], v[:, :, :count], causal=True)
        assert torch.equal(found[:, :, :TRAINED], plain)


@pytest.mark.parametrize("has_positions", [False, True])
def test_self_extend_refuses_more_than_its_groups_cover(has_positions):
    pe = SelfExtend.for_length(ROPE, 16, 18)
    assert (pe.window, pe.group, pe.max_length) == (4, 2, 28)
    assert pe.distances(torch.tensor([27]), torch.tensor([0])) == -15

    def attend(count):
        return pe.attend(*inputs(count), torch.arange(count) + 50 if has_positions else None, causal=True)

    assert attend(28).isfinite().all()
    with pytest.raises(ValueError, match="longer than the 28 tokens"):
        attend(29)


def test_far_keys_at_a_temperature_take_no_other_schemes_terms():
    both, q = posenc.Compose(ReRoPE(ROPE, window=2, far_temperature=0.5), posenc.ALiBi(1)), torch.zeros(1, 1, 4, WIDTH)
    with pytest.raises(ValueError, match="pass a bias as a tensor"):
        both.attend(q, q, q)

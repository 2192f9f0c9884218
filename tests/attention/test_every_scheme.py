"""Every scheme, and every pair under `Compose`, against scores written out from each one's definition."""

import itertools
import math
import random
from dataclasses import dataclass

import pytest
import torch

import posenc
from posenc import functional
from posenc._ops.attention.call import Term, sliced
from posenc._ops.attention.kernels import flash
from tests.attention.dense import Learned, check, dense
from tests.oracle import close
from tests.processes import needs_compile_told_from_export
from tests.schemes import HEAD_DIM, HEADS, LIMIT, SCHEMES, WHOLE

MAKERS = SCHEMES | {
    "user's bias": lambda: Learned(HEADS),
    "steep": lambda: posenc.ALiBi(HEADS, slopes=[9.0, 40.0]),  # so that float64 skips keys
    "leaky": lambda: posenc.ReRoPE(posenc.Rotary(HEAD_DIM), window=7, leak=2.5),
}
IN_SEQUENCE = ["steep", "t5", "user's bias", "shaw", "transformer-xl", "disentangled", "rotary"]
CAPPED = ["leaky", "rerope-late", "self-extend"]
ON_A_GRID = ["grid-bias", "continuous-grid-bias", "decomposed", "multi-axis-rotary"]
PAIRS = [
    *itertools.combinations_with_replacement(IN_SEQUENCE, 2),
    *itertools.product(CAPPED, IN_SEQUENCE),
    *itertools.combinations_with_replacement(ON_A_GRID, 2),
]


def defined_term(pe, q, k, i, j, scale):
    """What a scheme adds to `q·k · scale`, for queries at `i` and keys at `j`, each `(batch, tokens)`."""
    if isinstance(pe, posenc.Compose):
        return sum(defined_term(part, q, k, i, j, scale) for part in pe.parts)
    apart = j[:, None] - i[:, :, None]
    if isinstance(pe, posenc.RelativeBias):
        return pe.at(apart, q.dtype).transpose(0, 1)
    if isinstance(pe, posenc.ShawBias):
        vectors = pe.weight[apart.clamp(-pe.left, pe.right) + pe.left][:, None]
        return ((q[:, :, :, None] + pe.keys * k[:, :, None]) * vectors).sum(-1) * scale
    if isinstance(pe, posenc.TransformerXL):
        angles = -apart.double()[..., None] * 10000 ** -(torch.arange(0, pe.dim, 2).double() / pe.dim)
        vectors = by_head(pe.projection(torch.stack((angles.sin(), angles.cos()), -1).flatten(-2)))
        return (((q + pe.v[:, None])[:, :, :, None] * vectors).sum(-1) + pe.u[:, None] @ k.mT) * scale
    if isinstance(pe, posenc.Disentangled):
        buckets = torch.tensor(functional.deberta_buckets(pe.buckets, pe.max_distance))
        vectors = pe.embeddings(buckets[apart.clamp(-pe.max_distance, pe.max_distance) + pe.max_distance])
        products = q[:, :, :, None] * by_head(pe.key_proj(vectors)) + k[:, :, None] * by_head(pe.query_proj(vectors))
        return products.sum(-1) * scale
    if isinstance(pe, posenc.CappedRotary):
        pairs = pe.rotary.rotary_dim // 2
        q, k = (torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) for x in (q, k))
        turn = torch.exp(1j * (pe.distances(i, j) - apart)[:, None, :, :, None] * pe.rotary.frequencies())
        return (q[:, :, :, None].conj() * k[:, :, None] * (turn - 1)).real.sum(-1) * scale
    if isinstance(pe, (posenc.GridBiasBase, posenc.DecomposedBias)):
        down, across = (torch.tensor(pe.shape) - 1 - apart).unbind(-1)
        if isinstance(pe, posenc.GridBiasBase):
            return pe.table()[down * (2 * pe.shape[1] - 1) + across].movedim(-1, 1)
        return (q[:, :, :, None] * (pe.tables[0][down] + pe.tables[1][across])[:, None]).sum(-1)
    assert type(pe).score_terms is posenc.Encoding.score_terms, "give this scheme's definition above"
    return torch.zeros((), dtype=q.dtype)


def cooling(pe, q, k, apart, options):
    """What a temperature adds to the far scores, from the weights that the keys have without it."""
    keys = k.shape[2]
    weights = dense(posenc.Encoding(), q, k, torch.eye(keys).double().expand(*k.shape[:2], -1, -1), **options)
    added = 0
    for is_far in apart <= -pe.window, apart >= pe.window:
        is_far = is_far & (weights > 0)
        scores = torch.where(is_far, weights, 1).log()
        cooled = torch.where(is_far, scores / pe.far_temperature, -1e4)
        together = pe.far_temperature * cooled.logsumexp(3, keepdim=True)
        added = added + torch.where(is_far, together + cooled.log_softmax(3) - scores, 0)
    return added


def by_head(vectors):
    return vectors.unflatten(-1, (HEADS, HEAD_DIM)).movedim(3, 1)


def random_case(rng, pe, takes_fractions):
    """q, k and v, the options of `attend`, and the same for the oracle."""
    batch, keys = rng.randint(1, 2), rng.randint(1, 40)
    queries, key_heads = rng.choice([1, keys, rng.randint(1, keys)]), rng.choice([1, HEADS])
    shapes = (HEADS, queries, HEAD_DIM), (key_heads, keys, HEAD_DIM), (key_heads, keys, rng.choice([HEAD_DIM, 3]))
    q, k, v = (torch.randn(batch, *shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
    choices = {
        "mask": torch.rand(rng.choice([(batch, keys), (1, HEADS, queries, keys)])) < rng.choice([0.3, 0.9, 1]),
        "documents": torch.randint(3, (batch, keys)).sort().values,
        "window": rng.choice([1, 4, 20]),
        "scale": rng.choice([0.3, -0.2]),
    }
    options = {name: value for name, value in choices.items() if rng.random() < 0.3} | {"causal": rng.random() < 0.6}
    index, placed = torch.arange(keys), {}
    if pe.axes:
        cells = torch.randperm(LIMIT)[:keys]
        j = positions = torch.stack((cells // 8, cells % 8), -1)
    else:
        fractional = [0.7 * index.double()] if takes_fractions else []
        positions = rng.choice([None, None, index + 3, index.roll(5), torch.randint(900, (keys,)), *fractional])
        j = index if positions is None else positions
        placed = {"positions": positions}
    i = j[keys - queries :]
    if not pe.axes and "documents" not in options and rng.random() < 0.3:
        placed["q_positions"] = i = j[torch.randint(keys, (queries,))]

    has_deberta = any(isinstance(part, posenc.Disentangled) for part in pe.modules())
    scale = options.get("scale", ((3 if has_deberta else 1) * HEAD_DIM) ** -0.5)
    bias = defined_term(pe, q, k.repeat_interleave(HEADS // key_heads, 1), i[None], j[None], scale)
    theirs = options | placed | {"scale": scale, "bias": bias}
    ours = options | placed | {"positions": positions}
    if rng.random() < 0.3:
        ours["bias"] = torch.randn(queries, keys).double().masked_fill(torch.rand(queries, keys) < 0.5, -math.inf)
        theirs["bias"] = bias + ours["bias"]
    if getattr(pe, "far_temperature", 1) != 1:
        theirs["bias"] = theirs["bias"] + cooling(pe, q, k, j - i[:, None], theirs)
    return (q, k, v), ours, theirs


def check_random_cases(names, count, attend_of=lambda pe: pe.attend):
    parts = [MAKERS[name]().double() for name in names]
    pe, rng = parts[0] if len(parts) == 1 else posenc.Compose(*parts), random.Random(str(names))
    weights = [weight for weight in pe.parameters() if weight.requires_grad]
    for weight in weights:
        weight.data.normal_(std=0.5)
    attend = attend_of(pe)
    for _ in range(count):
        qkv, ours, theirs = random_case(rng, pe, not set(names) & set(WHOLE))
        found, expected = attend(*qkv, **ours), dense(posenc.Encoding(), *qkv, **theirs)
        close(found, expected, 1e-10)
        with torch.no_grad():
            close(pe.attend(*qkv, **ours), expected, 1e-10)
        incoming = torch.randn_like(found)
        both = (torch.autograd.grad(x, [*qkv, *weights], incoming, materialize_grads=True) for x in (found, expected))
        for a, b in zip(*both, strict=True):
            close(a, b, 1e-9 * max(1, float(b.abs().max())))


@pytest.mark.parametrize("name", MAKERS)
def test_a_scheme(name, small_blocks, device):
    check_random_cases([name], 12)


@pytest.mark.parametrize("names", PAIRS, ids="+".join)
def test_a_pair(names, small_blocks, device):
    check_random_cases(names, 8)


@pytest.mark.parametrize("names", PAIRS, ids="+".join)
@pytest.mark.slow
def test_a_pair_without_the_flash_kernel(names, small_blocks, monkeypatch):
    monkeypatch.setattr(flash, "serves", lambda call: False)
    check_random_cases(names, 6)


@needs_compile_told_from_export
@pytest.mark.parametrize("names", [("leaky", "t5"), ("self-extend", "transformer-xl")], ids="+".join)
@pytest.mark.slow
def test_a_pair_in_a_compiled_graph(names, small_blocks):
    torch.compiler.reset()
    check_random_cases(names, 3, lambda pe: torch.compile(pe.attend, fullgraph=True, backend="aot_eager"))


def test_a_bias_that_hides_all_the_far_keys(small_blocks):
    class Local(posenc.RelativeBias):
        def at(self, distances, dtype):
            return torch.where(distances.abs() < 4, -9.0, -math.inf).to(dtype)[None]

    q, k, v = torch.randn(3, 1, 1, 30, HEAD_DIM, dtype=torch.float64)
    pe = posenc.Compose(MAKERS["leaky"](), Local(1))
    check(Local(1), q, k, v, attend=pe.attend, causal=True)


@pytest.mark.parametrize("size", [1e-30, 1e25])
def test_gradients_of_any_size_pass_through_the_merge(size, small_blocks):
    qkv, pe = torch.randn(3, 1, 2, 30, HEAD_DIM, requires_grad=True), MAKERS["leaky"]()
    incoming = torch.randn(1, 2, 30, HEAD_DIM) * (torch.arange(30)[:, None] > 3)
    usual, scaled = (torch.autograd.grad(pe.attend(*qkv), qkv, incoming * factor)[0] for factor in (1, size))
    close(scaled / size, usual, 1e-5)


@dataclass(frozen=True)
class Forgetting(Term):
    """A kind of term that posenc does not have: a difference of two running sums, as in the Forgetting Transformer."""

    of_queries: torch.Tensor
    of_keys: torch.Tensor

    def part(self, call, block):
        return Forgetting(sliced(self.of_queries, *block[:3]), sliced(self.of_keys, *block[:2], block.keys))

    def values(self, call):
        return self.of_queries[..., None] - self.of_keys[:, :, None]


@pytest.mark.parametrize(
    "is_compiled", [False, pytest.param(True, marks=[pytest.mark.slow, needs_compile_told_from_export])]
)
def test_a_new_kind_of_term_needs_only_its_own_class(is_compiled, small_blocks, plans):
    def attend(q, k, v):
        return functional.attend(q, k, v, terms=[Forgetting(sums, sums)], causal=True)

    sums = torch.randn(2, 2, 30, dtype=torch.float64, requires_grad=True)
    q, k, v = torch.randn(3, 2, 2, 30, 4, dtype=torch.float64)
    run = torch.compile(attend, fullgraph=True, backend="aot_eager") if is_compiled else attend
    found, expected = run(q, k, v), dense(None, q, k, v, causal=True, bias=-sums[:, :, None])
    close(found, expected, 1e-12)
    close(*(torch.autograd.grad(out.sin().sum(), sums)[0] for out in (found, expected)), 1e-11)
    assert len(plans[0]) > 1

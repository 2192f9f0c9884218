"""Terms that depend on content, against their definition, on every route."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import posenc
from posenc.functional import Lookup
from tests.attention.dense import build, check
from tests.processes import needs_compile_told_from_export

HEADS, WIDTH = 4, 3
OPTIONS = {
    "plain": lambda at, queries: {},
    "causal": lambda at, queries: {"causal": True, "scale": -0.7},
    "window": lambda at, queries: {"window": 9, "mask": at[None] % 5 > 0},
    "shifted": lambda at, queries: {"positions": at + torch.tensor([[5], [9]]), "causal": True},
    "ring": lambda at, queries: {"positions": at.roll(7), "q_positions": at[:queries], "causal": True},
    "packed": lambda at, queries: {"positions": at % 11, "documents": at[None] // 11, "bias": at.double().sin()},
}


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def inputs(queries, keys):
    return random(2, HEADS, queries, WIDTH), random(2, 2, keys, WIDTH), random(2, 2, keys, 5)


LOOKUPS = {
    "queries": lambda q, k: [Lookup(q, random(6, WIDTH), -4)],
    "one row": lambda q, k: [Lookup(k, random(1, WIDTH), 0, of_keys=True)],
    "out of reach": lambda q, k: [Lookup(q, random(3, WIDTH), 99), Lookup(k, random(3, WIDTH), -99, of_keys=True)],
    "long": lambda q, k: [Lookup(random(*q.shape[:3], 2), random(HEADS, 99, 2), -50, scaled=False)],
    "both": lambda q, k: [
        Lookup(q, random(HEADS, 9, WIDTH), -2),
        Lookup(k, random(HEADS, 12, WIDTH), -7, of_keys=True),
    ],
}


@pytest.fixture(autouse=True)
def _short_runs(monkeypatch):
    monkeypatch.setattr("posenc._ops.attention.terms.lookups.RUN", 5)


@pytest.mark.parametrize("kind", LOOKUPS)
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize(("queries", "keys"), [(1, 20), (23, 23), (10, 31)])
def test_values_and_gradients(kind, option, queries, keys, small_blocks, device):
    q, k, v = inputs(queries, keys)
    check(posenc.Encoding(), q, k, v, lookups=LOOKUPS[kind](q, k), **OPTIONS[option](torch.arange(keys), queries))


@pytest.mark.parametrize("name", ["alibi", "t5"])
@pytest.mark.parametrize("option", ["causal", "ring"])
def test_beside_a_relative_bias(name, option, small_blocks):
    q, k, v = inputs(19, 19)
    check(build(name, HEADS), q, k, v, lookups=LOOKUPS["both"](q, k), **OPTIONS[option](torch.arange(19), 19))


@pytest.mark.parametrize("shape", [(4, 7), (1, 9), (9, 1), (2, 3, 7)])
@pytest.mark.parametrize("order", ["row-major", "shuffled", "one row shuffled"])
@pytest.mark.parametrize("causal", [False, True])
def test_along_the_axes_of_a_grid(shape, order, causal, small_blocks):
    cells = posenc.positions.grid(*shape)
    mixed = cells[torch.randperm(len(cells))]
    at = {"row-major": cells[None], "shuffled": mixed[None], "one row shuffled": torch.stack((cells, mixed))}[order]
    q, k, v = inputs(len(cells), len(cells))
    lookups = [Lookup(q, random(7, WIDTH), -3, q_coordinates=x, k_coordinates=x) for x in at.unbind(-1)]
    check(posenc.Encoding(), q, k, v, lookups=lookups, causal=causal)


def test_lookups_may_come_from_a_generator():
    q, k, v = inputs(5, 7)
    lookups, pe = LOOKUPS["both"](q, k), posenc.Encoding()
    assert torch.equal(pe.attend(q, k, v, lookups=iter(lookups)), pe.attend(q, k, v, lookups=lookups))


def test_second_derivatives(small_blocks):
    def attend(q, k, v, table):
        return posenc.Encoding().attend(q, k, v, causal=True, lookups=[Lookup(q, table, -3), Lookup(k, table, 0, True)])

    assert torch.autograd.gradgradcheck(attend, (*inputs(9, 9), random(5, WIDTH)), fast_mode=True)


@needs_compile_told_from_export
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.graphs)])
@pytest.mark.parametrize("option", ["causal", "ring"])
@pytest.mark.slow
def test_two_graphs_serve_all_lengths(option, compiler, small_blocks):
    torch.compiler.reset()
    pe, counter = posenc.Encoding(), CompileCounterWithBackend(compiler)
    compiled = torch.compile(pe.attend, fullgraph=True, backend=counter)
    for length in (20, 33, 70):
        q, k, v = inputs(length, length)
        options = OPTIONS[option](torch.arange(length), length)
        check(pe, q, k, v, attend=torch.enable_grad()(compiled), lookups=LOOKUPS["both"](q, k), **options)
    assert counter.frame_count <= 2


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (lambda q, k: Lookup(q, random(6, 2), 0), {}, ValueError, r"\(6, 2\).*\(distances, 3\)"),
        (lambda q, k: Lookup(q, random(3, 6, WIDTH), 0), {}, ValueError, r"\(3, 6, 3\).*\(4, distances, 3\)"),
        (lambda q, k: Lookup(k, random(6, WIDTH), 0), {}, ValueError, r"\(2, 2, 7, 3\).*\(2, 4, 5\)"),
        (lambda q, k: Lookup(q, random(6, WIDTH), 0), {"positions": torch.rand(7)}, TypeError, "must be integers"),
        (lambda q, k: Lookup(q, random(6, WIDTH), 0, q_coordinates=torch.arange(5)), {}, TypeError, "k_coordinates"),
    ],
)
def test_what_does_not_fit(make, options, error, message):
    q, k, v = inputs(5, 7)
    with pytest.raises(error, match=message):
        posenc.Encoding().attend(q, k, v, lookups=[make(q, k)], **options)

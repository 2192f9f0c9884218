"""`audit(run=)` checks where a decoding loop puts each token."""

import copy
import functools
import types

import pytest
import torch
from torch import nn

import posenc
from tests.migrate import written
from tests.migrate.test_layers import Table, sinusoid
from tests.migrate.written import WIDTH, Cache, Model, Ring, alibi, decode, ids, rope

SCHEMES = {
    "rotary": {"turn": rope()},
    "fused": {"turn": written.with_complex_numbers, "attend": written.by_sdpa, "fused": True, "norm": True},
    "alibi": {"bias": alibi()},
}
CACHES = {
    "growing": Cache,
    "sliding": functools.partial(Cache, window=6),
    "preallocated": functools.partial(Ring, 32),
    "ring": functools.partial(Ring, 7),
}


def audited(model, example=None, **loop):
    return posenc.audit(model, (ids() if example is None else example,), run=lambda: decode(model, **loop))


def restarts(done, caches, layer):
    return 0


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_cache_is_sound_unless_its_positions_restart(scheme, cache):
    model = Model(**SCHEMES[scheme])
    assert audited(model, cache=CACHES[cache]).verdict == "sound"
    audit = audited(model, cache=CACHES[cache], offset=restarts)
    assert [layer.problems for layer in audit.layers] == [("cache_positions",)] * 2
    assert "Trained weights can stay" in str(audit)


def test_the_evidence_gives_the_distances():
    (layer, _) = audited(Model(turn=rope()), offset=restarts).layers
    assert layer.details["cache_positions"] == (
        "in call 2 of run, a query sees its keys at the distances 0, -1, -2, -3, -4, 0, and not 5, 4, 3, 2, 1, 0"
    )


@pytest.mark.parametrize("scheme", ["rotary", "alibi"])
def test_the_size_of_a_cache_is_no_position_once_it_drops_keys(scheme):
    def size(done, caches, layer):
        return len(caches[layer])

    model = Model(**SCHEMES[scheme])
    assert audited(model, offset=size).verdict == "sound"
    assert audited(model, offset=size, cache=CACHES["sliding"]).problems == ("cache_positions",)


def test_a_cache_may_keep_its_first_tokens():
    assert audited(Model(turn=rope()), cache=functools.partial(Cache, window=4, sinks=2)).verdict == "sound"


@pytest.mark.parametrize("prompt", [1, 5])
def test_the_first_layer_advances_the_count(prompt):
    audit = audited(Model(turn=rope()), offset=lambda done, caches, layer: done and len(caches[0]), prompt=prompt)
    assert [layer.problems for layer in audit.layers] == [(), ("cache_positions",)]


@pytest.mark.parametrize("add", [sinusoid, Table(torch.randn(64, WIDTH), True), Table(torch.zeros(64, WIDTH), True)])
def test_an_added_table_that_restarts(add):
    model = Model(add=add)
    assert audited(model).verdict == "sound"
    assert "follows position 4 gets row 0" in audited(model, table_offset=0).model_problems["cache_positions"]


@pytest.mark.parametrize("options", [{"turn": rope()}, {"add": sinusoid}])
def test_a_causal_flag_that_hides_the_cache(options):
    def attend(q, k, v, bias):
        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    assert audited(Model(attend=attend, **options)).problems == ("cache_positions",)


@pytest.mark.parametrize(("turn", "problems"), [(rope(), ()), (rope(written.in_pairs), ("not_relative",))])
def test_a_model_that_takes_one_token_a_call(turn, problems):
    audit = audited(Model(turn=turn), ids(2, 1), prompt=1, steps=16)
    assert (audit.problems, audit.verdict != "unchecked") == (problems, True)


def test_inference_mode_and_a_loop_without_a_cache():
    model = Model(turn=rope())
    for offset, verdict in (restarts, "faulty"), (lambda done, *_: done, "sound"):
        run = torch.inference_mode()(functools.partial(decode, model, offset=offset))
        assert posenc.audit(model, (ids(),), run=run).verdict == verdict
    assert posenc.audit(model, (ids(),), run=lambda: [model(ids(1, n)) for n in (4, 5, 6)]).verdict == "sound"


def test_a_run_that_shows_nothing_is_unchecked():
    model = Model(turn=rope())
    for run, reason in (lambda: None, "did not reach"), (lambda: model(ids()), "no call with"), (lambda: 1 / 0, "Zero"):
        audit = posenc.audit(model, (ids(),), run=run)
        assert (audit.verdict, reason in audit.doubts[0]) == ("unchecked", True)
    with pytest.raises(TypeError, match="run must be a function"):
        posenc.audit(model, (ids(),), run=ids())


@pytest.mark.parametrize("cache", ["growing", "preallocated"])
def test_caches_that_the_model_holds_are_put_back(cache):
    model = Model(turn=rope())
    model.caches = [types.SimpleNamespace(**vars(CACHES[cache]())) for _ in model.layers]
    before = copy.deepcopy(model.caches)

    def run():
        caches = [functools.partial(type(CACHES[cache]()).__call__, each) for each in model.caches]
        model(ids(2, 4), caches), model(ids(2, 1), caches, lambda layer: 4)

    assert posenc.audit(model, (ids(),), run=run).verdict == "sound"
    torch.testing.assert_close(list(map(vars, model.caches)), list(map(vars, before)), rtol=0, atol=0)


def test_a_cache_that_was_filled_before_is_unchecked_and_put_back():
    model, caches = Model(turn=rope()), [types.SimpleNamespace(**vars(Cache())) for _ in range(2)]

    def step(tokens, offset):
        model(tokens, [functools.partial(Cache.__call__, each) for each in caches], lambda layer: offset)

    step(ids(2, 4), 0)
    audit = posenc.audit(model, (ids(),), run=functools.partial(step, ids(2, 1), 4))
    assert (audit.verdict, "not made under run" in audit.doubts[0], caches[0].kept[0].shape[2]) == (
        "unchecked",
        True,
        4,
    )


def test_a_loop_that_forgets_its_cache_is_not_sound():
    model = Model(turn=rope())
    audit = posenc.audit(model, (ids(),), run=lambda: [model(ids(1, n)) for n in (5, 1, 1)])
    assert audit.verdict == "unchecked"


def test_steps_with_another_base_and_a_table_row_far_away():
    def turn(x, positions):
        return rope(speeds=written.frequencies(base=1e4 if len(positions) > 1 else 5e4))(x, positions)

    assert "other frequencies" in audited(Model(turn=turn)).layers[0].details["cache_positions"]
    audit = audited(Model(add=sinusoid), offset=lambda done, caches, layer: done and done + 600)
    assert "gets a far row" in audit.model_problems["cache_positions"]


def test_autocast():
    with torch.autocast("cpu"):
        assert audited(Model(turn=rope())).verdict == "sound"
        assert audited(Model(turn=rope()), offset=restarts).problems == ("cache_positions",)


def test_a_loop_that_calls_the_layers_by_itself():
    model = Model(turn=rope(), add=Table(torch.randn(64, WIDTH), True))

    def run(rows):
        caches = [Cache() for _ in model.layers]
        for positions in torch.arange(8).split([5, 1, 1, 1]):
            x = model.embedding(ids(2, len(positions))) + model.add(torch.zeros(()), rows(positions))
            for layer, cache in zip(model.layers, caches, strict=True):
                x = x + written.Attention.forward(layer, x, positions, cache)

    for rows, problems in (lambda p: p, ()), (lambda p: p - p[0], ("cache_positions",)):
        audit = posenc.audit(model, (ids(),), run=functools.partial(run, rows))
        assert (audit.problems, audit.doubts) == (problems, ())


def test_one_tensor_that_holds_the_keys_of_every_layer():
    model = Model(turn=rope())

    def run():
        caches, keys = [Ring(32), Ring(32)], torch.zeros(2, 2, written.HEADS, 32, written.HEAD_DIM)
        caches[0].k, caches[1].k = keys
        decode(model, cache=iter(caches).__next__)

    assert posenc.audit(model, (ids(),), run=run).verdict == "sound"

"""`audit(reference=)` says where a port differs, and why."""

import re

import pytest
import torch
from torch import nn

import posenc
from posenc import Rotary
from posenc.functional import convert_layout
from posenc.scaling import DynamicNTK, YaRN
from tests.migrate import written
from tests.migrate.test_layers import Table, of_scheme, sinusoid
from tests.migrate.written import HEAD_DIM, HEADS, WIDTH, Model, alibi, frequencies, ids, rope
from tests.oracle import close

PLAIN, NONE = {"turn": rope()}, {}
INTERLEAVED = {"turn": rope(written.in_pairs, written.swap_neighbours)}
SCALED = Rotary(HEAD_DIM, scaling=YaRN(4, 2048))
YARN = {"turn": of_scheme(SCALED)}


def pair(here, there, **shared):
    """With the same weights, under other names."""
    port, reference = Model(here, **shared), Model(there, **shared)
    port.load_state_dict(reference.state_dict())
    return port, nn.Sequential(reference)


def differences(port, reference):
    audit = posenc.audit(port, (ids(),), reference=reference)
    assert (audit.verdict, audit.problems) in (("sound", ()), ("faulty", ("differs",))), audit
    return [layer.details.get("differs", "") for layer in audit.layers]


@pytest.mark.parametrize(
    ("here", "there", "reason"),
    [
        (PLAIN, {"turn": rope(speeds=frequencies(base=5e5))}, "^base 10000 here, 500000 there$"),
        (PLAIN, INTERLEAVED, "^layout 'half' here, 'interleaved' there; change the layout, or load posenc"),
        (PLAIN, {"turn": rope(speeds=frequencies(8))}, "^16 channels turn here, 8 there$"),
        (YARN, PLAIN, r"^YaRN\(4, 2048\) here, no scaling there; attention factor 1.139 here, 1 there$"),
        (
            {"turn": rope(speeds=frequencies().clamp(max=0.05), gain=SCALED.attention_factor)},
            YARN,
            r"^pair \d has the frequency \S+ here, \S+ there, under YaRN\(4, 2048\)$",
        ),
        (PLAIN, NONE, "^it rotates here, and not there$"),
        (PLAIN, {"turn": rope(swap=lambda x: -written.swap_halves(x))}, "^direction 1 here, -1 there$"),
        ({"bias": alibi(lambda d: d / 4)}, {"bias": alibi()}, r"^ALiBi\(num_heads=4, slopes=.*\) here, ALiBi"),
    ],
)
def test_the_layer_that_differs_and_why(here, there, reason):
    first, second, third = differences(*pair((PLAIN, here, PLAIN), (PLAIN, there, PLAIN)))
    assert (first, third) == ("", "")
    assert re.search(reason, second), second
    assert differences(*pair((PLAIN, there), (PLAIN, there))) == ["", ""]


def permute(model, change, which=(0, 1)):
    for layer in model.layers:
        for index in which:
            for weight in layer.projections[index].parameters():
                weight.data = change(weight.data)


@pytest.mark.parametrize("causal", [True, False])
def test_the_conversion_that_it_gives_mends_the_port(causal):
    port, reference = pair((PLAIN,) * 2, (INTERLEAVED,) * 2, key_heads=2, causal=causal)
    first, second = differences(port, reference)
    assert first == second
    call = re.search(r"posenc\.functional\.convert_layout\(.*\)", first)[0]
    permute(port, lambda weight: eval(call, {"posenc": posenc, "weight": weight}))
    close(port(ids()), reference(ids()), 1e-5)
    assert differences(port, reference) == ["", ""]


def test_keys_that_were_permuted_with_the_queries_number_of_heads():
    port, reference = pair((PLAIN,) * 2, (INTERLEAVED,) * 2, key_heads=2)
    permute(port, lambda weight: convert_layout(weight, len(weight) // HEADS, source="interleaved", target="half"))
    assert "the keys hold the reference's values in another order, as when" in differences(port, reference)[0]


def test_weights_that_were_permuted_needlessly():
    port, reference = pair((PLAIN,) * 2, (PLAIN,) * 2)
    permute(port, lambda weight: convert_layout(weight, HEAD_DIM, source="interleaved", target="half"))
    assert differences(port, reference)[0].endswith("load them as they are")


def test_a_scheme_as_the_reference():
    model = Model((PLAIN, YARN))
    assert differences(model, SCALED) == [
        "no scaling here, YaRN(4, 2048) there; attention factor 1 here, 1.139 there",
        "",
    ]
    assert "layout 'half' here" in differences(Model(**PLAIN), Rotary(HEAD_DIM, layout="interleaved"))[0]
    assert differences(Model(bias=alibi()), posenc.ALiBi(HEADS)) == ["", ""]
    assert differences(Model(add=sinusoid), posenc.Sinusoidal(WIDTH)) == ["", ""]
    audit = posenc.audit(Model(add=sinusoid), (ids(),), reference=posenc.Sinusoidal(WIDTH, start=2))
    assert audit.model_problems == {"differs": "the added table starts 2 rows later there"}


@pytest.mark.parametrize("speeds", [frequencies(base=100), frequencies(base=1e8), 1 / torch.arange(1.0, 9)])
def test_a_reference_settles_frequencies_that_look_wrong(speeds):
    model = Model(turn=rope(speeds=speeds))
    assert posenc.audit(model, (ids(),)).verdict != "sound"
    assert differences(model, Rotary(HEAD_DIM, frequencies=speeds)) == ["", ""]


def test_a_learned_table_with_another_start():
    values = torch.randn(64, WIDTH)
    port, reference = pair((NONE,), (NONE,))
    port.add, reference[0].add = Table(values), Table(values[2:])
    assert "2 rows later there" in posenc.audit(port, (ids(),), reference=reference).model_problems["differs"]


@pytest.mark.parametrize(
    ("reference", "reason"),
    [
        (Model(**PLAIN), "compare their weights"),
        (Model((PLAIN,)), "cannot be matched"),
        (nn.Linear(3, 3), "the reference raised RuntimeError"),
        (posenc.ShawBias(HEAD_DIM), "pass reference= a model"),
    ],
)
def test_what_cannot_be_compared_is_unchecked(reference, reason):
    audit = posenc.audit(Model(**PLAIN), (ids(),), reference=reference)
    assert (audit.verdict, reason in audit.doubts[0]) == ("unchecked", True)


def test_frequencies_that_follow_the_length():
    dynamic = Rotary(HEAD_DIM, scaling=DynamicNTK(4, 64))
    changing = {"turn": lambda x, positions: dynamic(x, length=len(positions))}
    for port, reference in pair((PLAIN,), (changing,)), pair((changing,), (PLAIN,)), (Model((PLAIN,)), dynamic):
        assert differences(port, reference) == ["the frequencies agree on 19 tokens, but not on 383"]
    assert differences(*pair((changing,), (changing,))) == differences(Model((changing,)), dynamic) == [""]

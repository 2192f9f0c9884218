"""`audit` reads each layer's positions from its attention. Each fault has a sound twin."""

import inspect
import math
import re

import pytest
import torch
from torch import nn

import posenc
from posenc import Rotary, scaling
from posenc.plot.subjects import charts
from tests.migrate import written
from tests.migrate.written import HEAD_DIM, HEADS, WIDTH, Model, alibi, frequencies, ids, in_halves, in_pairs, rope
from tests.migrate.written import swap_halves as halves
from tests.migrate.written import swap_neighbours as neighbours
from tests.oracle import close

INTERLEAVED = Rotary(HEAD_DIM, layout="interleaved")
ATTENTIONS = [written.by_matmul, written.by_sdpa, written.by_einsum, written.by_exp, written.by_flex]


def audited(model, *example, **options):
    return posenc.audit(model, example or (ids(),), **options)


def assert_reads(model, *schemes):
    audit = audited(model)
    assert audit.verdict == "sound", audit
    assert [repr(layer.encoding) for layer in audit.layers] == [repr(scheme) for scheme in (schemes * 2)[:2]]


def of_scheme(scheme):
    return rope(speeds=scheme.frequencies().float(), gain=scheme.attention_factor)


@pytest.mark.parametrize(
    ("turn", "scheme"),
    [
        (rope(), Rotary(HEAD_DIM)),
        (rope(in_pairs, neighbours), INTERLEAVED),
        (written.with_complex_numbers, INTERLEAVED),
        (written.with_matrices, INTERLEAVED),
        (written.by_slices(), INTERLEAVED),
        (written.by_slices(join=lambda a, b: torch.cat((a, b), -1)), INTERLEAVED),
        (written.in_place, INTERLEAVED),
        (rope(swap=lambda x: -halves(x)), Rotary(HEAD_DIM, direction=-1)),
        (rope(speeds=frequencies(base=5e5)), Rotary(HEAD_DIM, base=5e5)),
        (rope(speeds=frequencies(base=1234)), Rotary(HEAD_DIM, base=1234)),
        (rope(speeds=frequencies(8)), Rotary(HEAD_DIM, rotary_dim=8)),
        (rope(in_pairs, neighbours, frequencies(12)), Rotary(HEAD_DIM, rotary_dim=12, layout="interleaved")),
        (rope(gain=1.25), Rotary(HEAD_DIM, attention_factor=1.25)),
    ],
)
def test_each_spelling_of_a_rotation(turn, scheme):
    assert_reads(Model(turn=turn), scheme)


@pytest.mark.parametrize(
    "options",
    [
        {"layout": "half", "rotary_dim": 8, "channels": "last"},
        {"layout": "interleaved", "rotary_dim": 8, "channels": "last"},
        {"scaling": scaling.Linear(4)},
        {"scaling": scaling.Proportional(0.5)},
        {"scaling": scaling.YaRN(4, 2048)},
        {"scaling": scaling.YaRN(32, 4096, truncate=False), "base": 150000},
        {"scaling": scaling.Llama3(8, 8192), "base": 500000},
    ],
)
def test_posencs_own_rotation_and_each_rule(options):
    scheme = Rotary(HEAD_DIM, **options)
    (found, _) = audited(Model(turn=lambda x, positions: scheme(x, positions))).layers
    x = torch.randn(1, 1, 3, HEAD_DIM, dtype=torch.float64)
    close(found.encoding(x, offset=100_000), scheme(x, offset=100_000), 1e-6)
    assert (found.doubt, type(found.encoding.scaling)) == ("", type(scheme.scaling))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("attend", ATTENTIONS)
@pytest.mark.parametrize("options", [{}, {"key_heads": 2, "fused": True, "norm": True, "causal": False}])
def test_each_spelling_of_attention(attend, options):
    layers = {"turn": rope()}, {"bias": alibi()}
    assert_reads(Model(layers, attend=attend, **options), Rotary(HEAD_DIM), posenc.ALiBi(HEADS))
    assert audited(Model(turn=rope(in_pairs), attend=attend, **options)).problems == ("not_relative",)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes(dtype):
    layers = {"turn": rope(speeds=frequencies(base=5e5))}, {"bias": alibi()}
    assert_reads(Model(layers).to(dtype), Rotary(HEAD_DIM, base=5e5), posenc.ALiBi(HEADS))
    assert audited(Model(turn=rope(in_pairs)).to(dtype)).problems == ("not_relative",)


@pytest.mark.parametrize(
    "scheme",
    [
        Rotary(8),
        posenc.ALiBi(2),
        posenc.ALiBi(2, slopes=[0.3, 0.02]),
        posenc.T5Bias(2, num_buckets=16, max_distance=64),
    ],
)
def test_torchs_own_layers(scheme):
    model = nn.Transformer(16, 2, 1, 1, 16, batch_first=True)
    audit = posenc.audit(posenc.attach(model, scheme), (torch.randn(2, 9, 16), torch.randn(2, 9, 16)))
    assert [layer.path for layer in audit.layers] == ["encoder.layers.0.self_attn", "decoder.layers.0.self_attn"]
    assert (audit.verdict, {repr(layer.encoding) for layer in audit.layers}) == ("sound", {repr(scheme)})
    if isinstance(scheme, posenc.T5Bias):
        close(*(each.bias(300, 300).softmax(-1) for each in (audit.layers[0].encoding, scheme)), 1e-6)


def test_layers_without_positions_a_bias_of_any_shape_and_both_at_once():
    def logarithmic(queries, keys):
        return -(queries[:, None] - keys).abs().log1p().expand(HEADS, -1, -1)

    audit = audited(Model(({}, {"bias": logarithmic}, {"turn": rope(), "bias": alibi()}), causal=False))
    assert (audit.verdict, [layer.kind for layer in audit.layers]) == ("sound", ["none", "bias", "rotary"])
    close(audit.layers[1].encoding.bias(50, 50), logarithmic(torch.arange(50), torch.arange(50)), 1e-6)
    assert [type(part) for part in audit.layers[2].encoding.parts] == [Rotary, posenc.ALiBi]


def test_the_reference_score():
    """The sound rotation of these tests is the usual one, and the faulty one is not."""
    q, k = torch.tensor([[1.0, 2, 3, 4]]), torch.tensor([[4.0, 3, 2, 1]])

    def scores(turn):
        return [float(turn(q, torch.tensor([i])) @ turn(k, torch.tensor([i - 3])).T) for i in (5, 13)]

    assert scores(rope(speeds=frequencies(4))) == pytest.approx([-1.615580] * 2, abs=1e-5)
    assert math.dist(*zip(scores(rope(in_pairs, speeds=frequencies(4))), strict=True)) > 1


def along_the_heads(x, positions):
    return rope()(x.transpose(1, 2), torch.arange(HEADS)).transpose(1, 2)


def along_the_batch(x, positions):
    return rope()(x.transpose(0, 2), torch.arange(len(x))).transpose(0, 2)


def across_heads(x, positions):
    wide = rope(speeds=frequencies(WIDTH))(x.transpose(1, 2).flatten(2), positions)
    return wide.unflatten(-1, (HEADS, -1)).transpose(1, 2)


def by_channel_index(x, positions):
    angles = in_halves(torch.arange(HEAD_DIM // 2) * frequencies())
    return x * angles.cos() + halves(x) * angles.sin()


def dropping(function):
    return lambda x, positions: (function(x, positions), x)[1]


def sinusoid(x, positions, speeds=None):
    angles = positions[:, None] * (frequencies(WIDTH) if speeds is None else speeds)
    return x + torch.stack((angles.sin(), angles.cos()), -1).flatten(1)


class Table(nn.Module):
    def __init__(self, values, trainable=False, is_called=True):
        super().__init__()
        self.rows, self.is_called = nn.Parameter(values, trainable), is_called

    def forward(self, x, positions):
        return x + self.rows[positions] if self.is_called else x


def seq_first(seq_dim):
    scheme = Rotary(HEAD_DIM, seq_dim=seq_dim)
    return lambda x, positions: scheme(x.transpose(1, 2)).transpose(1, 2)


ROTARY, TABLE = {"turn": rope()}, {"add": sinusoid}
ZEROS, FROM_MINUS_ONE = torch.zeros(400, WIDTH), lambda dim: frequencies(dim) * 10000 ** (2 / dim)
#: The options of a faulty model and of its twin, its code, and words of the evidence.
FAULTS = {
    "angles in halves, swapped in pairs": ({"turn": rope(in_halves, neighbours)}, ROTARY, "not_relative", "no pair"),
    "angles in pairs, swapped in halves": ({"turn": rope(in_pairs, halves)}, ROTARY, "not_relative", "no pair"),
    "only the queries": ({"turn": rope(), "turn_keys": written.leave}, ROTARY, "not_relative", "only the queries"),
    "a wrong sign": ({"turn": written.by_slices(-1)}, {"turn": written.by_slices()}, "not_relative", "no pair"),
    "no sign": ({"turn": rope(swap=lambda x: x.roll(HEAD_DIM // 2, -1))}, ROTARY, "not_relative", "no pair"),
    "keys the other way": (
        {"turn": rope(), "turn_keys": rope(swap=lambda x: -halves(x))}, ROTARY, "not_relative", "different angles",
    ),
    "a table for the model's width": (
        {"turn": rope(lambda angles: in_halves(angles)[:, :HEAD_DIM], speeds=frequencies(WIDTH))},
        ROTARY, "not_relative", "no pair",
    ),
    "turned before the heads are split": ({"turn": across_heads}, ROTARY, "not_relative", "no pair"),
    "turned before the projections": ({"before": rope(speeds=frequencies(WIDTH))}, ROTARY, "not_relative", "before"),
    "the embeddings are turned": ({"add": rope(speeds=frequencies(WIDTH))}, ROTARY, "not_relative", "before"),
    "it counts heads": ({"turn": along_the_heads}, ROTARY, "wrong_axis", "counts the heads"),
    "it counts rows": ({"turn": along_the_batch}, ROTARY, "wrong_axis", "rows of the batch"),
    "posenc's counts heads": ({"turn": seq_first(-2)}, {"turn": seq_first(1)}, "wrong_axis", "counts the heads"),
    "the channel's index": ({"turn": by_channel_index}, ROTARY, "no_positions", "Equal tokens"),
    "a dropped rotation": ({"turn": dropping(rope())}, ROTARY, "no_positions", "never reaches"),
    "a dropped table": ({"add": dropping(sinusoid)}, TABLE, "no_positions", "never reaches"),
    "a dropped rotation beside a table": (TABLE | {"turn": dropping(rope())}, TABLE, "constant", "never reaches"),
    "never called": (
        {"add": Table(torch.randn_like(ZEROS), True, False)}, {"add": Table(torch.randn_like(ZEROS), True)},
        "no_positions", "Equal tokens",
    ),
    "frozen zeros": ({"add": Table(ZEROS)}, {"add": Table(ZEROS, True)}, "no_positions", "Equal tokens"),
    "an exponent from -1": ({"turn": rope(speeds=FROM_MINUS_ONE(HEAD_DIM))}, ROTARY, "wrong_frequencies", "at -1"),
    "a table's exponent from -1": (
        {"add": lambda x, positions: sinusoid(x, positions, FROM_MINUS_ONE(WIDTH))},
        TABLE, "wrong_frequencies", "at -1",
    ),
    "a doubled exponent": ({"turn": rope(speeds=frequencies() ** 2)}, ROTARY, "wrong_frequencies", "4k/d"),
    "a positive exponent": ({"turn": rope(speeds=1 / frequencies(base=500))}, ROTARY, "wrong_frequencies", "radians"),
    "one angle for each token": ({"turn": rope(speeds=torch.ones(8))}, ROTARY, "wrong_frequencies", "Every pair"),
    "one number for each token": (
        {"add": lambda x, positions: x + positions[:, None].sin()}, TABLE, "wrong_frequencies", "one number",
    ),
    "counted in bfloat16": (
        {"turn": lambda x, positions: rope()(x, positions.bfloat16().float())}, ROTARY, "merged_positions", "256 and",
    ),
    "signed ALiBi in an encoder": (
        {"bias": alibi(lambda d: d), "causal": False}, {"bias": alibi(lambda d: d)}, "one_sided_bias", "places ahead",
    ),
    "ALiBi with the wrong sign": ({"bias": alibi(torch.neg)}, {"bias": alibi()}, "one_sided_bias", "places behind"),
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_and_its_twin_is_sound(name):
    faulty, twin, problem, evidence = FAULTS[name]
    audit = audited(Model(**faulty))
    assert (audit.verdict, audit.problems) == ("faulty", (problem,))
    assert evidence in " ".join(str(audit).split())
    assert audited(Model(**twin)).verdict == "sound"


def test_the_report_names_equal_layers_once_with_their_line_and_draws_them():
    audit = audited(Model(({"turn": rope(in_pairs)},) * 3 + (ROTARY,)))
    source, first = inspect.getsourcelines(rope)
    line = first + next(index for index, text in enumerate(source) if "x * cos" in text)
    text = str(audit)
    assert (text.count("usual cause"), text.count("retrain")) == (1, 1)
    assert "layers.{0-2} (3 layers): FAULTY" in text
    assert f"{written.__file__}:{line}\n" in text
    assert "layers.3: rotary\n  in posenc         posenc.Rotary(head_dim=16)" in text
    assert audit._repr_html_().count("As it should be</text>") == 2
    layer = audit.layers[0]
    assert layer.expected.diagonal(-3).std() < 1e-5 < 0.1 < layer.scores.diagonal(-3).std()


class Pictures(nn.Module):
    def __init__(self, turn=None, has_table=False):
        super().__init__()
        self.patches, self.first = nn.Conv2d(3, WIDTH, 4, 4), nn.Parameter(torch.randn(1, 1, WIDTH))
        self.table = nn.Parameter(torch.zeros(1, 21, WIDTH)) if has_table else 0
        self.layer = written.Attention(turn, causal=False)

    def forward(self, pixels):
        x = torch.cat((self.first.expand(len(pixels), -1, -1), self.patches(pixels).flatten(2).mT), 1) + self.table
        return self.layer(x, torch.arange(21))[:, 0]


def test_images():
    cells, scheme = torch.cat((torch.zeros(1, 2), posenc.positions.grid(4, 5))), posenc.MultiAxisRotary(HEAD_DIM)
    pixels = torch.randn(2, 3, 16, 20)
    assert audited(Pictures(), pixels).problems == ("order_blind",)
    assert audited(Pictures(has_table=True), pixels).verdict == "sound"
    assert audited(Pictures(rope(in_pairs)), pixels).problems == ("not_relative",)
    grid = audited(Pictures(lambda x, _: scheme(x, cells)), pixels)
    assert (grid.verdict, grid.layers[0].grid) == ("sound", "rows of 5, after 1 other token")
    close(grid.layers[0].encoding.frequencies(), scheme.frequencies(), 1e-5)
    for others in cells[torch.randperm(21)], cells * torch.tensor([1, 0]):  # in no order, and without columns
        audit = audited(Pictures(lambda x, _: scheme(x, others)), pixels)  # noqa: B023
        assert (audit.verdict, "as on a grid" in audit.layers[0].doubt) == ("unchecked", True)


def test_each_line_of_python_builds_the_scheme():
    turn = of_scheme(Rotary(HEAD_DIM, scaling=scaling.YaRN(4, 2048)))
    audit = audited(Model(({"turn": turn}, {"turn": turn, "bias": alibi()})))
    lines = re.findall(r"in posenc +(.*)", str(audit))
    assert [repr(eval(line)) for line in lines] == [repr(layer.encoding) for layer in audit.layers]


def attached(scheme):
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 16, batch_first=True)
    return nn.Sequential(nn.Embedding(written.VOCABULARY, WIDTH), posenc.attach(layer, scheme))


def linear_attention(q, k, v, bias):
    return q @ (k.mT @ v)


def decaying(x, positions, sign):
    return rope()(x, positions) * in_halves(torch.linspace(0.99, 0.999, 8) ** (sign * positions[:, None]))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: attached(posenc.ShawBias(HEAD_DIM)), "both content and position"),
        (lambda: attached(posenc.ReRoPE(Rotary(HEAD_DIM), window=4)), "distances are capped"),
        (lambda: Model(turn=rope(), attend=linear_attention), "no self-attention was seen"),
        (lambda: Model(({"attend": linear_attention}, {}), turn=rope()), "reaches no softmax"),
        (lambda: Model(turn=rope(speeds=1 / torch.arange(1.0, 9))), "no formula"),
        (lambda: Model(turn=rope(speeds=frequencies(base=100))), "k/d and not 2k/d"),
        (lambda: Model(add=lambda x, p: x + (p[:, None] * torch.arange(WIDTH) % 7)), "no formula"),
        (lambda: Model(turn=lambda x, p: decaying(x, p, 1), turn_keys=lambda x, p: decaying(x, p, -1)), "steady"),
        (lambda: Model(add=lambda x, p: torch.cat((x[..., 1:], p.expand(len(x), -1)[..., None]), -1)), "tokens differ"),
        (lambda: torch.jit.trace(nn.Embedding(written.VOCABULARY, 4), ids()), "TorchScript"),
    ],
)
def test_what_is_not_understood_is_unchecked(make, reason):
    audit = audited(make())
    assert (audit.verdict, audit.problems) == ("unchecked", ())
    assert reason.lower() in " ".join(str(audit).lower().split())


def test_one_token_and_a_model_that_refuses_to_be_watched():
    audit = audited(Model(turn=rope(in_pairs)), ids(2, 1))
    assert (audit.verdict, "give an example of at least 4" in audit.layers[0].doubt) == ("unchecked", True)

    def shy(x, positions):
        if torch.utils._python_dispatch._get_current_dispatch_mode():
            raise NotImplementedError("no modes")
        return x

    (doubt,) = audited(Model(add=shy)).doubts
    assert "raised NotImplementedError: no modes" in doubt


def test_a_convolution_or_a_recurrence_gives_positions():
    convolution, recurrence = nn.Conv1d(WIDTH, WIDTH, 3, padding=1), nn.GRU(WIDTH, WIDTH, batch_first=True)
    for module, add in (convolution, lambda x, _: convolution(x.mT).mT), (recurrence, lambda x, _: recurrence(x)[0]):
        model = Model(add=add)
        model.module = module
        assert audited(model).verdict == "sound"


def test_rotations_and_a_mask_that_the_caller_passes_in():
    class Block(nn.Module):
        def __init__(self, swap):
            super().__init__()
            self.qk, self.swap = nn.Linear(HEAD_DIM, 2 * HEAD_DIM), swap

        def forward(self, x, cos, sin, hidden):
            q, k = (each * cos + self.swap(each) * sin for each in self.qk(x).chunk(2, -1))
            return (q @ k.mT + hidden).softmax(-1) @ x

    angles = in_halves(torch.arange(30)[:, None] * frequencies())
    example = torch.randn(2, 30, HEAD_DIM), angles.cos(), angles.sin(), torch.full((30, 30), -math.inf).triu(1)
    assert repr(audited(Block(halves), *example).layers[0].encoding) == "Rotary(head_dim=16)"
    assert audited(Block(neighbours), *example).problems == ("not_relative",)


def test_a_large_weight_is_put_back_without_a_copy_of_the_others():
    model = Model(turn=rope())
    model.embedding = nn.Embedding(2000, WIDTH, max_norm=1.0)
    before = model.embedding.weight.clone(), torch.get_rng_state()
    assert audited(model, run=lambda: written.decode(model)).verdict == "sound"
    assert all(map(torch.equal, before, (model.embedding.weight, torch.get_rng_state())))


def test_queries_one_position_ahead_of_their_keys():
    ahead = lambda x, positions: rope()(x, positions + 1)  # noqa: E731
    (layer, _) = audited(Model(turn=ahead, turn_keys=rope())).layers
    assert layer.details == {"not_relative": "the first query is turned to position 1, and its own key to 0"}
    assert_reads(Model(turn=ahead), Rotary(HEAD_DIM))


def test_a_factor_after_the_rotation_and_values_that_are_turned():
    def turning_values(q, k, v, bias):
        return written.by_matmul(q, k, rope()(v, torch.arange(v.shape[2])), bias)

    assert_reads(Model(turn=lambda x, p: rope()(x, p) * 1.25), Rotary(HEAD_DIM, attention_factor=1.25))
    assert "values are turned too" in audited(Model(turn=rope(), attend=turning_values)).doubts[0]


def test_one_layer_drops_its_rotation_or_the_model_returns_no_tensor():
    class ToNumpy(Model):
        def forward(self, tokens):
            return super().forward(tokens).numpy()

    assert audited(Model((ROTARY, {"turn": dropping(rope())}))).problems == ("constant",)
    assert audited(ToNumpy(turn=dropping(rope()))).problems == ("no_positions",)
    assert audited(ToNumpy(turn=rope())).verdict == "sound"


def test_a_long_example_is_followed_further():
    model = Model(turn=lambda x, positions: rope()(x, positions % 512))
    assert "turns otherwise on 552 tokens" in audited(model, ids(1, 552)).layers[0].doubt


@pytest.mark.parametrize(("in_decoder", "problems"), [(True, ()), (False, ("no_positions",))])
def test_a_decoder_that_was_forgotten(in_decoder, problems):
    class Translator(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.table = nn.Embedding(written.VOCABULARY, 16), posenc.Sinusoidal(16)
            self.core = nn.Transformer(16, 2, 1, 2, 16, batch_first=True)

        def forward(self, source, target):
            x = self.table(self.embedding(target)) if in_decoder else self.embedding(target)
            mask = self.core.generate_square_subsequent_mask(target.shape[1])
            return self.core(self.table(self.embedding(source)), x, tgt_mask=mask)

    assert audited(Translator(), ids(2, 12), ids(2, 9)).problems == problems


@pytest.mark.parametrize("tokens", [ids(), torch.zeros(2, 12, dtype=torch.long)])
def test_padding_in_every_row(tokens):
    class Padded(nn.Sequential):
        def forward(self, x, mask):
            return self[1](self[0](x), src_key_padding_mask=mask | (x == 0))

    mask = torch.arange(12) >= torch.tensor([[8], [10]])
    audit = audited(Padded(*attached(posenc.ALiBi(HEADS))), tokens, mask)
    assert (audit.verdict, audit.layers[0].kind) == ("sound", "alibi")


def test_a_tower_that_the_example_does_not_need():
    class Both(Model):
        def forward(self, tokens, pixels):
            self.pictures(pixels)
            return super().forward(tokens)

    model = Both(turn=rope())
    model.pictures = Pictures(has_table=True)
    nn.init.normal_(model.pictures.table)
    assert audited(model, ids(), torch.randn(2, 3, 16, 20)).verdict == "sound"


def test_plot_draws_the_scheme_that_was_read():
    titles = ([chart.title for chart in charts(thing)] for thing in (audited(Model(**ROTARY)), Rotary(HEAD_DIM)))
    assert next(titles) == next(titles) != []


def test_a_held_tensor_without_values_is_passed_over():
    model = Model(turn=rope())
    model.shapes = [torch.empty(3, device="meta")]
    assert audited(model).verdict == "sound"

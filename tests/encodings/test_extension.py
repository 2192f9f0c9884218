"""The surface for writing a scheme."""

import copy
import io
import math
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import posenc
from posenc import functional, scaling
from posenc.testing import check_encoding
from tests.oracle import close


class Ramp(posenc.Additive):
    def __init__(self, dim, *, slope=1.0, **options):
        super().__init__(dim, **options)
        self.set_options(slope=slope, shape="straight")
        self.register_constant("steps", torch.arange(dim) * slope / 3)

    def encode(self, positions, *, dtype=None):
        return positions[..., None] * self.steps.to(dtype)


class LearnedFrequencies(posenc.RotaryBase):
    def __init__(self, head_dim):
        start = torch.logspace(0, -2, head_dim // 2)
        super().__init__(head_dim, start)
        self.rates = nn.Parameter(start)

    def cos_sin(self, positions, *, length=None, dtype=None):
        angles = positions[..., None] * self.rates.to(dtype)
        return angles.cos(), angles.sin()


def test_an_additive_scheme_inherits_positions_scale_axis_and_dropout():
    pe, x = Ramp(2, slope=3.0, input_scale=2, seq_dim=0, dropout=0.5).eval(), torch.ones(3, 2, 2)
    close(pe(x, offset=4)[:, 0], [[2, 6], [2, 7], [2, 8]])
    close(pe.embed(x, torch.tensor([[0, 1, 2], [9, 8, 0.5]]))[:, 1, 1], [11, 10, 2.5])
    close(pe.table(2, offset=-1), [[0, -1], [0, 0]])
    assert set(pe.train()(torch.ones(99, 1, 2))[..., 0].flatten().tolist()) == {0, 4}
    with pytest.raises(ValueError, match="width 1 .*dim=2"):
        pe(torch.ones(3, 2, 1))


def test_a_formula_of_the_wrong_shape_is_refused():
    class OneChannel(posenc.Additive):
        def encode(self, positions, *, dtype=None):
            return positions[..., None].to(dtype)

    class OneHead(posenc.RelativeBias):
        def at(self, distances, dtype):
            return distances[None].to(dtype)

    with pytest.raises(ValueError, match=r"OneChannel.encode returned shape \(1, 3, 1\), but must return \(1, 3, 4\)"):
        OneChannel(4)(torch.zeros(3, 4))
    pe, q = OneHead(4), torch.zeros(1, 4, 3, 2)
    for use in (
        lambda: pe.attend(q, q, q),
        lambda: pe.attend(q, q, q, torch.arange(3)),
        lambda: pe.bias(3, 3),
        lambda: pe.score_mod(3, 3),
        lambda: posenc.plot.biases(pe),
        lambda: posenc.Compose(pe, posenc.ALiBi(4)).attend(q, q, q),
    ):
        with pytest.raises(ValueError, match=r"OneHead.at returned shape \(1, .*must return \(4, "):
            use()


@pytest.mark.parametrize("make", [lambda: posenc.IndexColumn(start=0), lambda: Ramp(1)])
def test_float_positions_that_an_offset_would_merge_are_refused(make):
    with pytest.raises(ValueError, match="torch.float32 cannot hold the index 16777217 exactly"):
        make()(torch.zeros(2, 1), torch.tensor([0.0, 1.0]), offset=2**24)


def test_float_positions_take_an_offset_exactly():
    positions = torch.tensor([-(2.0**30), 0.25])
    assert functional.token_positions(torch.zeros(1, 1), positions[:1], offset=2**30 + 1).tolist() == [[1]]
    column = posenc.IndexColumn(start=0)(torch.zeros(1, 0, dtype=torch.float64), positions[1:], offset=2**24)
    assert column.tolist() == [[2**24 + 0.25]]


@pytest.mark.slow
def test_a_rotary_scheme_that_overrides_its_angles_is_honoured():
    rope, x = LearnedFrequencies(4), torch.tensor([[0.0, 1.0, 0.0, 0.0]])
    rope.rates.data[1] = 0.5
    for rotated in (rope(x, offset=2), *rope.rotate(x, x, torch.tensor([2]))):
        close(rotated, [[0, math.cos(1), 0, math.sin(1)]])
    check_encoding(lambda model: LearnedFrequencies(model.head_dim))


def test_overriding_the_formula_of_a_built_in_scheme_is_honoured():
    for kind, arguments in ((posenc.Sinusoidal, (4,)), (posenc.Learned, (9, 4))):

        class Doubled(kind):
            def encode(self, positions, *, dtype=None):
                return 2 * super().encode(positions, dtype=dtype)

        pe = Doubled(*arguments)
        for result in (pe(torch.zeros(3, 4), offset=2), pe.table(3, offset=2)):
            close(result, 2 * kind.encode(pe, torch.arange(2, 5)))


def test_angles_that_repeat_each_value_are_refused():
    class FullWidth(posenc.Rotary):
        def cos_sin(self, positions, **options):
            return [torch.cat((half, half), -1) for half in super().cos_sin(positions, **options)]

    with pytest.raises(ValueError, match=r"FullWidth.cos_sin returned shape \(1, 3, 4\), but must return \(1, 3, 2\)"):
        FullWidth(8, rotary_dim=4)(torch.randn(3, 8))


def test_plots_show_learned_angles_and_the_parts_of_a_composition():
    rope = LearnedFrequencies(4)
    rope.rates.data *= 2
    both = posenc.Compose(rope, posenc.ALiBi(2))
    close(torch.as_tensor(posenc.plot.wavelengths(both).axes[0].lines[0].get_ydata()), [math.pi, 100 * math.pi], 1e-3)
    assert posenc.plot.biases(both).axes[0].get_title() == "ALiBi"
    with pytest.raises(ValueError, match="seq_dim=0"):
        posenc.lab.Transformer(5, dim=8, num_heads=2, num_layers=1, encoding=posenc.Compose(Ramp(8, seq_dim=0)))


def test_options_are_read_only_and_shown():
    pe = Ramp(4, slope=2.0)
    assert repr(pe) == "Ramp(dim=4, slope=2.0, shape='straight')"
    assert repr(Ramp(4)) == "Ramp(dim=4, shape='straight')"
    for name in ("slope", "steps"):
        with pytest.raises(AttributeError, match=f"{name} is fixed"):
            setattr(pe, name, 3)
    with pytest.raises(TypeError, match="use register_constant"):
        pe.set_options(table=torch.ones(2))


def test_a_constant_is_never_cast_saved_or_lost_on_the_meta_device():
    with torch.device("meta"):
        from_meta = Ramp(4, slope=2.0)
    torch.save(from_meta.to_empty(device="cpu"), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False, map_location="meta")
    for pe in (Ramp(4, slope=2.0).bfloat16(), from_meta, copy.deepcopy(from_meta), loaded):
        assert torch.equal(pe.steps, torch.arange(4) * 2.0 / 3)
        assert not pe.state_dict()


def test_a_constant_follows_the_device(monkeypatch):
    # The meta device stands in for a second one, so here it must not be treated as holding no values.
    monkeypatch.setattr(posenc.encodings.base, "_anchor_like", lambda x: x)
    pe = Ramp(4).to("meta")
    assert (pe.steps.device.type, copy.deepcopy(pe).steps.device.type, pe.table(2).device.type) == ("meta",) * 3
    assert pe.get_constant("steps", torch.device("cpu"))[3] == 1


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("steps", torch.ones(1), "already has an attribute 'steps'"),
        ("rates", torch.ones(1, requires_grad=True), "would get no gradient"),
        ("rates", torch.ones(1, device="meta"), "has no values"),
        ("rates", [1.0], "must be a torch.Tensor"),
    ],
)
def test_wrong_constants(name, tensor, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Ramp(4).register_constant(name, tensor)


@dataclass  # not frozen, so it cannot be hashed
class Halving(scaling.Scaling):
    long: object

    def frequencies(self, dim, base, length=0):
        return [float(f) / (2 if self.long(length) else 1) for f in super().frequencies(dim, base, length)]


@pytest.mark.parametrize(
    "long",
    [
        lambda n: n > 5,
        lambda n: n == 9,
        lambda n: n in {9},
        lambda n: math.log(n) > 2,
        lambda n: n and n // 8,
        lambda n: isinstance(n, int) and n > 5,
    ],
)
def test_a_rule_that_reads_the_length_without_saying_so_works(long):
    rope, x = posenc.Rotary(4, scaling=Halving(long)), torch.randn(2, 9, 4)
    plain, halved = posenc.Rotary(4), posenc.Rotary(4, scaling=scaling.Linear(2))
    close(rope(x), halved(x))
    close(rope(x[:, :5]), plain(x[:, :5]))
    close(rope(x[:, :5], length=9), halved(x[:, :5]))
    rows = torch.tensor([[0, 8], [0, 4]])
    close(rope(x[:, :2], rows), torch.cat((halved(x[:1, :2], rows[0]), plain(x[1:, :2], rows[1]))))
    with pytest.raises(ValueError, match="Halving gives these tokens other frequencies"):
        rope(x[:, 5:], offset=5)
    with pytest.raises(TypeError, match="does not depend on length"):
        posenc.MultiAxisRotary(8, scaling=Halving(long))


def test_a_users_rule_is_in_a_graph_only_if_it_ignores_the_length():
    class Slower(scaling.DynamicNTK):
        def frequencies(self, dim, base, length=0):
            return [f / 2 for f in super().frequencies(dim, base, length)]

    x, by_length = torch.randn(9, 4), posenc.Rotary(4, scaling=Slower(2, 4))
    torch.compiler.reset()
    with pytest.raises(Exception, match="a graph cannot hold"):
        torch.compile(by_length, fullgraph=True, backend="eager")(x)
    close(torch.compile(by_length, backend="eager")(x), by_length(x))
    fixed = posenc.Rotary(4, scaling=Halving(lambda length: True))
    close(torch.compile(fixed, fullgraph=True, backend="eager")(x, torch.arange(9)), fixed(x))


def test_compose_follows_edits_to_its_parts():
    pe, q = posenc.Compose(posenc.ALiBi(2), posenc.T5Bias(2)), torch.randn(1, 2, 5, 4)
    before = pe.attend(q, q, q)
    pe.parts[1] = posenc.ALiBi(2, slopes=[1.0, 2.0])
    assert not torch.allclose(pe.attend(q, q, q), before)
    close(pe.attend(q, q, q), posenc.Compose(*pe.parts).attend(q, q, q))
    del pe.parts[0]
    close(pe.attend(q, q, q), pe.parts[0].attend(q, q, q))


def test_compose_applies_every_part():
    parts = posenc.Sinusoidal(8), posenc.Rotary(4), posenc.ALiBi(2), posenc.T5Bias(2), posenc.IndexColumn()
    pe, x, q = posenc.Compose(posenc.Compose(*parts[:3]), *parts[3:]), torch.randn(1, 5, 8), torch.randn(1, 2, 5, 4)
    close(pe.embed(x, offset=3), parts[4](parts[0](x, offset=3), offset=3))
    close(pe.rotate(q, q, offset=3)[0], parts[1](q, offset=3))
    dense = nn.functional.scaled_dot_product_attention(q, q, q, parts[2].bias(5, 5) + parts[3].bias(5, 5))
    close(pe.attend(q, q, q), dense)
    assert (pe.extra_channels, list(pe.state_dict())) == (1, ["parts.3.weight"])
    close(posenc.Compose().attend(q, q, q), posenc.Encoding().attend(q, q, q))


class OwnAttend(posenc.Encoding):
    def attend(self, *arguments, **options):
        return 2 * super().attend(*arguments, **options)


def test_compose_counts_only_the_heads_that_have_terms():
    other, q = posenc.Encoding(), torch.randn(1, 4, 5, 4)
    other.num_heads = 2
    close(posenc.Compose(other, posenc.ALiBi(4)).attend(q, q, q), posenc.ALiBi(4).attend(q, q, q), 0)


def test_compose_calls_a_part_that_has_its_own_attend():
    q = torch.randn(1, 2, 5, 4)
    close(
        posenc.Compose(posenc.Rotary(4), OwnAttend()).attend(q, q, q, causal=True),
        OwnAttend().attend(q, q, q, causal=True),
    )


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([nn.Identity()], "must be a posenc.Encoding"),
        ([posenc.ALiBi(2), posenc.ALiBi(4)], "same num_heads"),
        ([posenc.ReRoPE(posenc.Rotary(4), window=2)] * 2, "only one scheme can say where far keys stand"),
        ([OwnAttend(), posenc.ShawBias(4)], "OwnAttend has an attend of its own.*override score_terms"),
        ([posenc.SinusoidalGrid(8), posenc.ALiBi(4)], r"same positions, but have axes=\[2, None\]"),
    ],
)
def test_parts_that_do_not_go_together(parts, message):
    with pytest.raises((ValueError, TypeError), match=message):
        posenc.Compose(*parts)

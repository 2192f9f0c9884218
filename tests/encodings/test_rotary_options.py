"""Trailing channels, the direction, the attention factor, and moving cached keys."""

import runpy

import pytest
import torch

import posenc
from posenc import functional, scaling
from tests.oracle import close, drift
from tests.processes import ROOT

layouts = pytest.mark.parametrize("layout", ["half", "interleaved"])


@layouts
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("skipped", "length"), [(16, 5), (3, 5), (16, 2500)], ids=["even", "odd", "large"])
def test_last_channels(layout, dtype, skipped, length, backend):
    rope = posenc.Rotary(skipped + 16, rotary_dim=16, channels="last", layout=layout)
    q, k = (torch.randn(2, length, heads, skipped + 16).to(dtype).transpose(1, 2).requires_grad_() for heads in (2, 1))
    tails = posenc.Rotary(16, layout=layout).rotate(q[..., skipped:], k[..., skipped:], offset=9)
    expected = [torch.cat((x[..., :skipped], tail), -1) for x, tail in zip((q, k), tails, strict=True)]
    found, incoming = rope.rotate(q, k, offset=9), [torch.randn_like(x) for x in (q, k)]
    torch.testing.assert_close(list(found), expected)
    torch.testing.assert_close(*(torch.autograd.grad(outs, (q, k), incoming) for outs in (found, expected)))
    with torch.no_grad():
        cos, sin = rope.cos_sin(torch.arange(9, 9 + length))
        torch.testing.assert_close(functional.rotate(q, cos, sin, layout=layout, channels="last"), expected[0])
        assert rope.rotate(q, k, offset=9, inplace=True)[0] is q
        torch.testing.assert_close([q, k], expected)


@pytest.mark.parametrize("name", ["reference", "cpu"])
@pytest.mark.parametrize("inplace", [False, True])
def test_the_unrotated_channels_go_through_no_temporary(name, inplace):
    rope, x = posenc.Rotary(192, rotary_dim=16, channels="last"), torch.randn(1, 32, 128, 192)
    with posenc.use_backend(name):
        rope(x)
        with torch.profiler.profile(profile_memory=True) as found:
            rope(x, inplace=inplace)
    sizes = [event.nbytes() for event in found.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert sum(size for size in sizes if size > 0) < x.nbytes * (0.25 if inplace else 1.25)


def test_deepseek_v4_turns_its_output_back():
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb

    x, options = torch.randn(2, 3, 9, 20), {"rotary_dim": 8, "channels": "last", "layout": "interleaved"}
    angles = (torch.arange(9)[None, :, None] * 10000 ** -(torch.arange(4) / 4)).repeat_interleave(2, -1)
    for direction in (1, -1):
        theirs = apply_rotary_pos_emb(x, angles.cos(), direction * angles.sin())
        close(posenc.Rotary(20, direction=direction, **options)(x), theirs, drift(range(9)))


@layouts
def test_the_other_direction_undoes_a_rotation(layout, backend):
    x, positions = torch.randn(2, 3, 5, 8), torch.tensor([0, 1, -7, 10**6, 2**31])
    forth, back = (posenc.Rotary(8, layout=layout, direction=direction) for direction in (1, -1))
    close(back(forth(x, positions), positions), x, 2e-6)
    close(back(x), forth(x, -torch.arange(5)), 2e-6)
    close(torch.stack(back.cos_sin(positions)), torch.stack(forth.cos_sin(-positions)))


def test_attention_factor_replaces_that_of_the_rule(backend):
    x, rule = torch.randn(1, 2, 5, 8), scaling.YaRN(4, 64)
    usual = posenc.Rotary(8, scaling=rule)
    close(posenc.Rotary(8, scaling=rule, attention_factor=2)(x), usual(x) * 2 / usual.attention_factor, 2e-6)
    assert usual.attention_factor == pytest.approx(1.138629)


def test_shift_applies_yarns_factor_once(backend):
    rope = posenc.Rotary(4, scaling=scaling.YaRN(4, 64))
    cached = rope(torch.tensor([[1.0, 0, 0, 0]]), offset=10)
    close(rope.shift(cached, -7), [[-1.127235, 0, 0.160683, 0]])


@pytest.mark.parametrize("delta", [-7, 2**31, 0.25, [3, 0, -2, 9, 1], [[4], [-4]], [[1] * 5, [0, 1, 2, 3, 4]]])
@pytest.mark.parametrize("options", [{}, {"direction": -1, "channels": "last", "rotary_dim": 4, "seq_dim": 1}])
def test_shifted_keys_equal_keys_rotated_there(delta, options, backend):
    rope, k = (
        posenc.Rotary(8, scaling=scaling.DynamicNTK(2, 4), attention_factor=1.3, **options),
        torch.randn(2, 5, 5, 8),
    )
    delta = torch.tensor(delta) if isinstance(delta, list) else delta
    expected, cache = rope(k, torch.arange(5) + delta, length=20), rope(k, length=20)
    close(rope.shift(cache, delta, length=20), expected, 3e-6)
    rope.shift(cache, delta, length=20, inplace=True)
    close(cache, expected, 3e-6)


def test_shift_on_a_grid(backend):
    rope, k, cells = posenc.MultiAxisRotary(8), torch.randn(1, 2, 6, 8), posenc.positions.grid(2, 3)
    close(rope.shift(rope(k, cells), torch.tensor([5, -1])), rope(k, cells + torch.tensor([5, -1])), 2e-6)


def test_a_layout_converts_within_the_last_channels():
    weight, x = torch.randn(2 * 10, 6), torch.randn(7, 6)
    converted = functional.convert_layout(
        weight, 10, source="interleaved", target="half", rotary_dim=6, channels="last"
    )
    scores = []
    for layout, projection in (("interleaved", weight), ("half", converted)):
        q = posenc.Rotary(10, rotary_dim=6, channels="last", layout=layout)(
            (x @ projection.T).view(7, 2, 10).transpose(0, 1)
        )
        scores.append(q @ q.mT)
    torch.testing.assert_close(*scores)


def test_the_learned_example_matches_rotary_embedding_torch():
    from rotary_embedding_torch import RotaryEmbedding

    theirs, x = RotaryEmbedding(8, learned_freq=True), torch.randn(2, 3, 9, 8)
    theirs.freqs.data.uniform_()
    ours = runpy.run_path(str(ROOT / "examples" / "learned_rotary.py"))["LearnedRotary"](8)
    ours.load_state_dict(theirs.state_dict())
    close(ours(x), theirs.rotate_queries_or_keys(x), 2e-6)
    close(ours.shift(ours(x), 3), ours(x, offset=3), 1e-5)


class Logarithmic(posenc.Rotary):
    def cos_sin(self, positions, **options):
        return super().cos_sin(positions.double().log1p(), **options)


X = torch.zeros(2, 1, 5, 8)


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (lambda: posenc.Rotary(8, channels="middle"), "first, last"),
        (lambda: Logarithmic(8).shift(X, 3), "has_linear_angles"),
        (lambda: posenc.Rotary(8, direction=0), "1 or -1"),
        (lambda: posenc.Rotary(8, attention_factor=0), "attention_factor must be above 0"),
        (lambda: posenc.Rotary(8).shift(X, torch.tensor([1, 2])), r"\(2,\).*\(2, 5\).*delta\[:, None\]"),
        (lambda: posenc.Rotary(8, scaling=scaling.DynamicNTK(2, 4)).shift(X, 1), "pass the length="),
    ],
)
def test_errors(fail, message):
    with pytest.raises(ValueError, match=message):
        fail()


@pytest.mark.parametrize("layout", ["half", "interleaved"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length", [8, 2100])
def test_a_result_keeps_the_order_in_memory_and_may_be_edited(layout, dtype, length, backend):
    q = torch.randn(1, length, 4, 64, dtype=dtype, requires_grad=True).transpose(1, 2)
    out = posenc.Rotary(64, layout=layout)(q)
    assert out.transpose(1, 2).is_contiguous()
    assert not torch.autograd.grad(out.mul_(0).sum(), q)[0].any()

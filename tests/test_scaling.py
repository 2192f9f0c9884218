import dataclasses
import decimal
import random

import pytest
import torch

from posenc import Rotary, scaling


def draw(kind, rng, pairs, original):
    """A rule, and the same in the spelling of transformers."""
    factor = rng.choice([1.0, 2.0, 3.5, 8.0, 40.0])
    keys, own = {"factor": factor}, {"original_max_position_embeddings": original}
    if kind == "linear":
        return scaling.Linear(factor), keys
    if kind == "dynamic":
        return scaling.DynamicNTK(factor, original), keys
    if kind == "proportional":
        fraction = rng.choice([0.25, 0.4, 1.0])
        return scaling.Proportional(fraction, factor), keys | {"partial_rotary_factor": fraction}
    if kind == "llama3":
        more = {"low_freq_factor": rng.choice([1.0, 2.0]), "high_freq_factor": rng.choice([4.0, 32.0])}
        return scaling.Llama3(factor, original, **more), keys | own | more
    more = rng.choice([{}, {"attention_factor": 1.3}])
    if kind == "longrope":
        more |= {name: [rng.uniform(1, 9) for _ in range(pairs)] for name in ("short_factor", "long_factor")}
        return scaling.LongRoPE(original_length=original, factor=factor, **more), keys | own | more
    more |= rng.choice([{}, {"beta_fast": 16.0, "beta_slow": 2.0}, {"beta_fast": 1.0}, {"beta_slow": 0.001}])
    more |= rng.choice([{}, {"mscale": 0.707, "mscale_all_dim": 1.0}]) | {"truncate": rng.random() < 0.5}
    return scaling.YaRN(factor, original, **more), keys | own | more


@pytest.mark.parametrize("kind", ["linear", "dynamic", "yarn", "llama3", "longrope", "proportional"])
def test_rules_match_transformers(kind):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rng = random.Random(kind)
    for _ in range(60):
        head_dim, base = rng.choice([16, 64, 80, 128]), rng.choice([1e4, 1.5e5, 1e6])
        share, original = 1.0 if kind == "proportional" else rng.choice([1.0, 0.5]), rng.choice([64, 2048, 8192])
        rule, keys = draw(kind, rng, int(head_dim * share) // 2, original)
        config = LlamaConfig(
            head_dim=head_dim,
            max_position_embeddings=original if kind == "dynamic" else int(original * keys["factor"]) + 1,
            rope_parameters={"rope_type": kind, "rope_theta": base, "partial_rotary_factor": share} | keys,
        )
        rope = Rotary(head_dim, base=base, rotary_dim=int(head_dim * share), scaling=rule)
        for length in (original, original + 1, 5 * original):
            frequencies, attention_factor = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length)
            torch.testing.assert_close(rope.frequencies(length).float(), frequencies, rtol=1e-5, atol=0)
            assert rope.attention_factor == pytest.approx(attention_factor, rel=1e-12)


def test_ntk_matches_rotary_embedding_torch():
    from rotary_embedding_torch import RotaryEmbedding

    theirs = RotaryEmbedding(64, theta_rescale_factor=4).freqs.detach()
    torch.testing.assert_close(Rotary(64, scaling=scaling.NTK(4)).frequencies().float(), theirs, rtol=1e-6, atol=0)


def test_equal_llama3_bounds_make_a_step():
    rule = scaling.Llama3(16, 100, high_freq_factor=1)
    assert Rotary(4, scaling=rule).frequencies().tolist() == pytest.approx([1, 0.01 / 16])


def test_rules_are_frozen_values():
    rule = scaling.LongRoPE([1, 2], torch.tensor([3.0, 4.0]), 8, factor=2)
    assert {rule} == {scaling.LongRoPE((1.0, 2.0), (3, 4), 8, factor=2.0)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        rule.factor = 3


def test_the_callers_decimal_settings_do_not_matter():
    expected = Rotary(64, scaling=scaling.YaRN(4, 512)).frequencies()
    with decimal.localcontext(decimal.Context(prec=3, traps=[decimal.Inexact, decimal.FloatOperation])):
        assert torch.equal(Rotary(64, scaling=scaling.YaRN(4, 512)).frequencies(), expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: scaling.Linear(0), "factor must be above 0"),
        (lambda: scaling.NTK("2"), "factor must be a number"),
        (lambda: scaling.DynamicNTK(0.5, 64), "factor must be at least 1"),
        (lambda: scaling.DynamicNTK(2, 64.0), "original_length must be an integer"),
        (lambda: scaling.YaRN(2, 64, mscale=1), "both or neither"),
        (lambda: scaling.YaRN(2, 64, beta_fast=0.5), "beta_fast=0.5"),
        (lambda: scaling.Llama3(2, 64, low_freq_factor=5), "high_freq_factor=4"),
        (lambda: scaling.LongRoPE([1], [1, 2], 64, factor=2), "short_factor has 1"),
        (lambda: scaling.LongRoPE([1], [1], 64), "needs factor"),
        (lambda: scaling.Proportional(2), "at most 1"),
    ],
)
def test_wrong_values(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()

import pytest

from posenc.lab.comparison import Comparison, Run, Settings
from posenc.lab.comparison.records import VERSION, Text
from posenc.lab.comparison.summary import summarize


def summary(losses, size=10**7):
    """`losses` has a row for each seed of each scheme; one number stands for the same loss at every length."""
    runs = tuple(
        Run(name, seed, row if isinstance(row, tuple) else (row,) * 4, "it broke", ())
        for name, rows in losses.items()
        for seed, row in enumerate(rows)
    )
    settings = Settings(seeds=len(runs) // len(losses))
    return summarize(Comparison(VERSION, settings, Text((), "", size, size // 10), (), {}, runs=runs))


def test_a_lead_beyond_the_spread_wins():
    found = summary({"a": [1.6, 1.7, 1.8], "b": [1.0, 1.1, 1.2]})
    assert found.scores[1].cells() == ["b", *["1.100 ± 0.100"] * 4, ""]
    assert found.winners == ("b",) * 4
    assert "At 8×, b has the lowest loss" in found.findings[3]


@pytest.mark.parametrize(
    "losses",
    [
        {"a": [1.0, 1.1, 1.2], "b": [1.15, 1.25, 1.35]},
        {"a": [1.0, 1.0, 1.0], "near": [1.1, 1.1, 1.1], "noisy": [0.9, 1.3, 1.7]},
        {"a": [1.0, 1.0], "b": [1.0, 1.0]},
        {"one seed": [1.0], "b": [3.0]},
        {"alone": [1.0, 1.1]},
    ],
)
def test_no_winner_is_named_within_the_spread_or_without_one(losses):
    found = summary(losses)
    assert found.winners == (None,) * 4
    assert not any("lowest" in line for line in found.findings)


def test_rotary_does_not_tie_with_its_own_copy_at_the_training_length():
    losses = {"rotary": [(1, 2, 3, 4)] * 2, "rotary+yarn": [(1, 1.5, 2, 3)] * 2, "alibi": [1.7, 1.7]}
    found = summary(losses)
    assert found.winners == ("rotary", "rotary+yarn", "alibi", "alibi")
    assert found.findings[4].endswith("with alibi.")
    assert found.findings[5].endswith("rises with rotary+yarn (+2.000) and rotary (+3.000).")


def test_a_rise_is_judged_before_it_is_rounded():
    findings = summary({"over": [(2.311, 2.3, 2.3, 2.365)], "under": [(2.311, 2.3, 2.3, 2.360)]}).findings
    assert findings[1].endswith("holds (rises by 0.05 at most) with under.")
    assert findings[2].endswith("rises with over (+0.054).")


def test_a_scheme_is_not_averaged_over_only_the_seeds_that_survived():
    found = summary({"a": [1.0, (1.0, 1.0, None, None)], "b": [2.0, 2.0]})
    assert found.scores[0].cells()[2:5] == ["1.000 ± 0.000", "cannot run", "cannot run"]
    assert "a cannot run at 4× or more: it broke." in found.findings


def test_a_small_text_brings_cautions_and_a_small_model_always_does():
    small, large = (" ".join(summary({"a": [1.0]}, size).findings) for size in (50_000, 10**7))
    for caution in ("over the text 32 times", "Only 5,000 bytes"):
        assert caution in small
    assert "over the text" not in large
    assert "Only" not in large
    assert "may rank the schemes otherwise" in large

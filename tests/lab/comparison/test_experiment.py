import dataclasses
import math

import pytest
import torch
from torch import nn

import posenc
from posenc.lab import Transformer
from posenc.lab.comparison import Comparison, Settings, compare
from posenc.lab.comparison.schemes import new_model, prepare_schemes, with_yarn
from posenc.lab.comparison.scoring import position_losses
from posenc.lab.comparison.training import learning_rate


class Idle(posenc.Encoding):
    """Draws random numbers when built and when called, and changes nothing."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16))

    def embed(self, x, positions=None, *, offset=0):
        return x + 0 * self.weight * torch.rand(16)


class Table(posenc.Encoding):
    def __init__(self, rows):
        super().__init__()
        self.rows = nn.Embedding(rows, 16)

    def embed(self, x, positions=None, *, offset=0):
        return x + self.rows(torch.arange(x.shape[1]))


def test_every_scheme_is_scored_and_the_folder_holds_the_result(trial, tmp_path):
    found = trial(schemes=posenc.SCHEMES)
    scores = {score.scheme: score for score in found.scores}
    assert list(scores) == ["none", "index", "sinusoidal", "learned", "rotary", "rotary+yarn", "alibi", "t5"]
    assert scores.pop("learned").means[1:] == (None, None, None)
    assert all(0 < mean < math.log(256) + 1 for score in scores.values() for mean in score.means)
    assert len({score.means[-1] for score in scores.values()}) == len(scores)
    assert scores["rotary+yarn"].means[0] == scores["rotary"].means[0]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["report.html", "results.json"]
    assert Comparison.load(tmp_path / "out") == found
    assert found.environment["torch"] == torch.__version__


def test_the_model_learns_the_text(trial):
    (run,) = trial(schemes=["alibi"], steps=120, learning_rate=0.02).runs
    assert run.curve[0][1] > 5
    assert max(run.losses) < 1
    assert run.curve[-1][0] == 120


def test_only_the_encoding_differs_between_schemes(trial):
    runs = trial(
        schemes={"none": "none", "function": Idle, "of the model": lambda model: Idle(), "instance": Idle()}, seeds=2
    ).runs
    assert [run.seed for run in runs] == [0, 0, 0, 0, 1, 1, 1, 1]
    for seed in (runs[:4], runs[4:]):
        assert len({(run.losses, run.curve) for run in seed}) == 1
    assert runs[0].losses != runs[4].losses


def test_every_scheme_starts_from_the_same_shared_weights(tiny):
    specs = prepare_schemes({name: name for name in posenc.SCHEMES} | {"own": lambda: Table(8)}, tiny)
    shared, *others = (new_model(one.make, tiny, 3, num_layers=2).state_dict() for one in specs)
    assert all(torch.equal(shared[key], other[key]) for other in others for key in shared)


def test_the_callers_encoding_and_random_state_are_left_alone(trial):
    own = posenc.Learned(8, 16)
    weight, state = own.weight.detach().clone(), torch.get_rng_state()
    with torch.no_grad():
        (run,) = trial(schemes={"own": own}).runs
    assert torch.equal(own.weight, weight)
    assert torch.equal(torch.get_rng_state(), state)
    assert 1e-3 < (torch.tensor(run.table) - weight).abs().max() < 0.02  # trained, from these weights


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: posenc.Learned(8, 16), "no trained row past the first 8"),
        (lambda: posenc.Learned(64, 16), "training never reaches"),
        (lambda: posenc.T5Bias(2, bidirectional=False), "training never reaches"),
        (lambda: Table(64), "training never reaches"),
        (lambda: Table(8), "index out of range"),
    ],
)
def test_untrained_rows_are_never_scored(trial, make, reason):
    found = trial(schemes={"own": make})
    assert [loss is None for loss in found.runs[0].losses] == [False, True, True, True]
    assert any(line.startswith("own cannot run at 2×") and reason in line for line in found.findings)


@pytest.mark.parametrize("length", [8, 9, 33, 64, 300])
def test_t5_by_name_trains_every_bucket_that_it_reads(tiny, length):
    (t5,) = prepare_schemes(["t5"], dataclasses.replace(tiny, length=length, held_out=4096))
    assert t5.lengths == (length, 2 * length, 4 * length, 8 * length)


@pytest.mark.parametrize("length", [8, 16, 64])
def test_each_length_predicts_each_held_out_byte_once(tiny, length, monkeypatch):
    monkeypatch.setattr("posenc.lab.comparison.scoring.BYTES_AT_ONCE", 48)
    model = Transformer(256, dim=16, num_heads=2, num_layers=1, encoding="sinusoidal", causal=True)
    held_out, expected = torch.randint(256, (2, 65)), torch.zeros(length)
    for passage in held_out:
        for index in range(64):
            context = passage[None, index - index % length : index + 1]
            expected[index % length] -= model(context)[0, -1].log_softmax(-1)[passage[index + 1]].item()
    torch.testing.assert_close(position_losses(model, held_out, length, tiny).float(), expected * length / 128)


def test_a_trained_rotary_model_is_scored_under_rerope_and_self_extend(tmp_path):
    settings = Settings(steps=3, length=8, held_out=256, dim=16, num_layers=1, seeds=2)
    found = compare(output=tmp_path / "a", schemes=["rotary+rerope", "rotary", "rotary+self-extend"], settings=settings)
    means = {score.scheme: score.means for score in found.scores}
    assert list(means) == ["rotary", "rotary+yarn", "rotary+rerope", "rotary+self-extend"]
    assert len({each[0] for each in means.values()}) == 1
    assert len({each[-1] for each in means.values()}) == 4
    assert found.schemes[1].description == "ReRoPE(Rotary(head_dim=4), window=4, trained_length=8)"
    assert "rotary+self-extend" in (tmp_path / "a" / "report.html").read_text(encoding="utf-8")
    with pytest.raises(FileExistsError, match="holds another run"):
        compare(output=tmp_path / "a", schemes=["rotary"], settings=settings)
    with pytest.raises(ValueError, match="rerope needs a rotary scheme"):
        compare(output=tmp_path / "b", schemes=["alibi+rerope"], settings=settings)


def test_yarn_keeps_the_options_of_a_plain_rotary_and_leaves_others_alone():
    options = {"base": 500.0, "layout": "interleaved", "rotary_dim": 8}
    expected = posenc.Rotary(16, **options, scaling=posenc.scaling.YaRN(4, 64))
    assert repr(with_yarn(posenc.Rotary(16, **options), 64, 256)) == repr(expected)
    for other in (expected, posenc.Rotary(4, frequencies=[1.0, 0.5]), posenc.ALiBi(2)):
        assert with_yarn(other, 64, 256) is None


def test_the_schedule_warms_up_and_falls_to_a_tenth():
    rates = [learning_rate(step, Settings(steps=200, learning_rate=1.0)) for step in range(200)]
    assert [rates[step] for step in (0, 9, 105, 199)] == pytest.approx([0.1, 1, 0.55, 0.1], abs=1e-4)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_16_bit_precision_is_near_float32_and_not_equal(trial, precision):
    exact, rounded = (trial(name, precision=name).runs[0].losses for name in ("float32", precision))
    assert rounded != exact
    assert rounded == pytest.approx(exact, abs=0.01)


def test_a_run_that_diverges_is_reported_and_the_folder_is_finished(trial, tmp_path):
    found = trial(schemes=["learned", "rotary"], learning_rate=1e30)
    assert all(score.means == (None,) * 4 and "diverged" in score.unable for score in found.scores)
    assert Comparison.load(tmp_path / "out") == found


def test_progress_runs_to_the_end(trial):
    calls = []
    trial(schemes=["none", "alibi"], report=lambda *call: calls.append(call))
    assert [call[1:] for call in calls if call[0] == "all schemes"] == [(done, 12) for done in range(1, 13)]
    assert calls[-1] == ("alibi", 6, 6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"schemes": ["none", "rope"]}, ValueError, "unknown scheme 'rope'"),
        ({"schemes": []}, ValueError, "no scheme"),
        ({"schemes": "alibi"}, TypeError, "list of names"),
        ({"schemes": [posenc.ALiBi(2)]}, TypeError, "give each encoding a name"),
        ({"schemes": ["rotary+yarn"]}, ValueError, "scored whenever rotary is"),
        ({"schemes": {"own": nn.Linear(2, 2)}}, TypeError, "got a Linear"),
        ({"schemes": {"none": "none", "own": posenc.Sinusoidal(4)}}, ValueError, "width 16"),
        ({"dim": 15}, ValueError, "multiple of num_heads"),
        ({"steps": 0}, ValueError, "steps must be at least 1"),
        ({"length": 64}, ValueError, "held_out=256 must be at least 8 times length=64"),
        ({"learning_rate": math.nan}, ValueError, "must be finite"),
        ({"precision": "half"}, ValueError, "unknown precision"),
        ({"device": "gpu"}, ValueError, "cannot use device=gpu: Expected one of cpu, cuda"),
        ({"device": "cuda:99"}, ValueError, "cannot use device=cuda:99"),
        ({"sources": "missing.txt"}, FileNotFoundError, "missing.txt"),
    ],
)
def test_a_bad_request_fails_before_anything_is_written(trial, tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        trial(**options)
    assert not (tmp_path / "out").exists()


def test_an_encoding_without_files_is_not_ignored(tmp_path, tiny):
    with pytest.raises(ValueError, match="none was named"):
        compare(output=tmp_path, settings=tiny, encoding="cp1252")

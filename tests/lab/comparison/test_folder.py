import itertools
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import posenc
from posenc.lab.comparison import training

SCHEMES = {"dropout": lambda: posenc.Learned(8, 16, dropout=0.3), "rotary": "rotary"}


@pytest.fixture(autouse=True)
def _checkpoint_every_step(monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)


def stop_at(step):
    def report(task, done, total):
        if (task, done) == ("all schemes", step):
            raise KeyboardInterrupt

    return report


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_run_stopped_again_and_again_repeats_no_step_and_ends_the_same(trial, figures, precision):
    options, steps = {"schemes": SCHEMES, "seeds": 2, "precision": precision}, []
    for step in (2, 6, 9, 20):
        with pytest.raises(KeyboardInterrupt):
            trial(report=stop_at(step), **options)
    resumed = trial(report=lambda task, done, total: task == "all schemes" and steps.append(done), **options)
    assert steps == [21, 22, 23, 24]
    assert figures(resumed) == figures(trial("unbroken", **options))


def test_a_kill_may_fall_before_any_write(trial, figures, tmp_path, monkeypatch):
    expected, replace = figures(trial("unbroken", SCHEMES, steps=1)), Path.replace
    for fatal in range(7):  # the plan, a checkpoint and a record for each scheme, the results, the page
        count = itertools.count()

        def failing(self, target, count=count, fatal=fatal):
            if next(count) == fatal:
                raise KeyboardInterrupt
            return replace(self, target)

        monkeypatch.setattr(Path, "replace", failing)
        with pytest.raises(KeyboardInterrupt):
            trial(str(fatal), SCHEMES, steps=1)
        assert figures(trial(str(fatal), SCHEMES, steps=1)) == expected
        assert set(contents(tmp_path / str(fatal))) == {"results.json", "report.html"}


def test_a_finished_run_is_returned_without_training(trial, tmp_path):
    first, files = trial(), contents(tmp_path / "out")
    (tmp_path / "out/report.html").unlink()
    assert trial(report=stop_at(1)) == first
    assert contents(tmp_path / "out") == files


@pytest.mark.parametrize("finished", [True, False])
def test_another_runs_folder_is_refused_and_untouched(trial, tmp_path, text, finished):
    if finished:
        trial()
    else:
        with pytest.raises(KeyboardInterrupt):
            trial(report=stop_at(3))
    before = contents(tmp_path / "out")
    (other := tmp_path / "other.txt").write_bytes(text.read_bytes().upper())
    for change, message in [
        ({"steps": 7}, "steps 6, not 7"),
        ({"schemes": ["alibi"]}, "schemes rotary, not alibi"),
        ({"sources": other}, "a different text"),
        ({"schemes": {"rotary": posenc.Rotary(8, base=100)}}, "rotary had other code, options"),
    ]:
        with pytest.raises(FileExistsError, match=f"holds another run .{message}.*output="):
            trial(**change)
    assert contents(tmp_path / "out") == before


def test_an_encoding_whose_code_changed_does_not_get_the_old_figures(trial):
    class Own(posenc.Encoding):
        gain = 1.0

        def embed(self, x, positions=None, *, offset=0):
            return self.gain * x

    trial(schemes={"own": Own})
    Own.gain = 1.1
    with pytest.raises(FileExistsError, match="own had other code"):
        trial(schemes={"own": Own})


@pytest.mark.parametrize("name", ["results.json", "progress.json", "report.html", "checkpoint.safetensors"])
def test_a_users_file_of_the_same_name_is_kept(trial, tmp_path, name):
    (folder := tmp_path / "out").mkdir()
    (folder / name).write_bytes(b'{"mine": 1}')
    with pytest.raises(FileExistsError, match=f"{name} .*choose another folder"):
        trial()
    assert contents(folder) == {name: b'{"mine": 1}'}


@pytest.mark.parametrize("is_copy", [False, True])
def test_a_rerun_keeps_a_users_files_in_a_finished_folder(trial, tmp_path, is_copy):
    first, folder = trial(), tmp_path / "out"
    (folder / "progress.json").write_bytes((folder / "results.json").read_bytes() if is_copy else b'{"mine": 1}')
    save_file({"weight": torch.ones(2)}, folder / "checkpoint.safetensors")
    before = contents(folder)
    assert trial() == first
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["report.html", "checkpoint.safetensors"])
def test_a_users_file_in_a_stopped_folder_is_refused_before_the_text_is_read(trial, tmp_path, name):
    with pytest.raises(KeyboardInterrupt):
        trial(report=stop_at(3))
    save_file({"weight": torch.ones(2)}, tmp_path / "out" / name)
    before = contents(tmp_path / "out")
    with pytest.raises(FileExistsError, match=f"{name} already exists and is not from this run; move it"):
        trial(sources=tmp_path / "never opened.txt")
    assert contents(tmp_path / "out") == before


def test_a_damaged_checkpoint_says_what_to_do(trial, figures, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        trial(report=stop_at(3))
    path = tmp_path / "out/checkpoint.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(FileExistsError, match="checkpoint.safetensors .* move it"):
        trial()
    path.unlink()
    assert figures(trial()) == figures(trial("new/unbroken"))


def test_the_output_must_be_a_folder_outside_the_text(trial, tmp_path):
    with pytest.raises(NotADirectoryError, match="text.txt is not a folder"):
        trial("text.txt/out")
    with pytest.raises(ValueError, match="would be read as text"):
        trial(sources=tmp_path)


def test_a_second_run_into_a_folder_in_use_is_refused(trial, figures):
    refusals = []

    def start_another(task, done, total):
        if (task, done) == ("all schemes", 2):
            with pytest.raises(FileExistsError, match="in use by a run that is still going") as refusal:
                trial()
            refusals.append(refusal)

    assert figures(trial(report=start_another)) == figures(trial("alone"))
    assert len(refusals) == 1


def test_a_run_that_failed_before_its_first_step_does_not_keep_the_folder(trial, monkeypatch):
    def exhaust(*arguments):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(training, "byte_losses", exhaust)
        with pytest.raises(MemoryError):
            trial(batch_size=50)
    assert trial().settings.batch_size == 5

"""What users stored with release 0.1.0 opens whole."""

import copy
import pickle
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

import posenc
from posenc.lab.comparison import Comparison
from tests.released.cases import HERE, MODULES, result, run_comparison

RESULTS = load_file(HERE / "results.safetensors")


def without_addresses(text):
    return re.sub(" at 0x[0-9a-f]+", "", text)


@pytest.mark.parametrize("name", MODULES)
def test_a_pickled_module_opens_whole(name):
    module, description = pickle.loads((HERE / "modules.pickle").read_bytes())[name]
    for twin in (module, MODULES[name]()):  # `compare` knows a scheme by its repr
        assert without_addresses(repr(twin)) == without_addresses(description)
    for twin in (module, copy.deepcopy(module).bfloat16().float(), pickle.loads(pickle.dumps(module))):
        twin.load_state_dict(module.state_dict())
        torch.testing.assert_close(result(twin), RESULTS[name])


@pytest.mark.parametrize("name", MODULES)
def test_a_state_dict_gives_the_stored_result(name):
    state = load_file(HERE / "state_dicts.safetensors")
    holder = torch.nn.ModuleDict({name: MODULES[name]()})
    holder.load_state_dict({key: value for key, value in state.items() if key.startswith(f"{name}.")}, strict=True)
    torch.testing.assert_close(result(holder[name]), RESULTS[name])


@pytest.mark.parametrize(
    ("name", "module", "run"),
    [
        ("learned", posenc.Learned(6, 4, start=2), lambda pe: pe(torch.zeros(6, 4))),
        ("learned_grid", posenc.LearnedGrid((2, 3), 4, prefix_tokens=1), lambda pe: pe(torch.zeros(7, 4))),
        ("resized_grid", posenc.LearnedGrid((2, 3), 4).resized((3, 2)), lambda pe: pe(torch.zeros(6, 4))),
        ("t5_bias", posenc.T5Bias(2, num_buckets=8, max_distance=6), lambda pe: pe.bias(9, 9)),
        (
            "transformer",
            posenc.lab.Transformer(5, dim=4, num_heads=2, num_layers=1, encoding="learned", causal=True, max_length=5),
            lambda model: model(torch.arange(5)[None]),
        ),
    ],
)
def test_stored_state_dicts_give_the_stored_results(name, module, run):
    state = load_file(HERE / f"{name}.safetensors")
    expected = state.pop("expected")
    module.load_state_dict(state, strict=True)
    torch.testing.assert_close(run(module), expected)


@pytest.mark.parametrize(("folder", "steps"), [("finished", []), ("interrupted", list(range(22, 43)))])
def test_a_comparison_goes_on_from_where_it_stopped(folder, steps, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(HERE / folder, "out")
    taken = []
    found = run_comparison("out", report=lambda task, done, total: task == "all schemes" and taken.append(done))
    assert taken == steps
    for run, stored in zip(found.runs, Comparison.load(HERE / "finished").runs, strict=True):
        assert run.scheme == stored.scheme
        assert run.losses == pytest.approx(stored.losses, abs=1e-5)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["report.html", "results.json"]

"""What users have written against release 0.1.0, or stored with it, keeps working."""

import copy
import inspect
import pickle
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from typer.main import get_command

import posenc
from posenc._progress import silent
from posenc.cli import app
from posenc.lab import Cache
from posenc.lab.comparison import Comparison
from tests.released.cases import HERE, MODULES, result, run_comparison

API = (HERE / "api.txt").read_text().splitlines()
DEFAULTS = {"torch": torch, "silent": silent, "factory": inspect.signature(Cache).parameters["keys_values"].default}
RESULTS = load_file(HERE / "results.safetensors")


def without_addresses(text):
    return re.sub(" at 0x[0-9a-f]+", "", text)


def parameters_of(function):
    """Each parameter by name, as its kind and the text of its default."""
    return {
        name: (parameter.kind, repr(parameter.default))
        for name, parameter in inspect.signature(function).parameters.items()
    }


def test_released_names_take_their_released_arguments():
    for line in (line for line in API if line.startswith("posenc")):
        path, _, arguments = line.partition("(")
        found = posenc
        for name in path.split(".")[1:]:
            found = getattr(found, name)
        if not arguments:
            continue
        now = parameters_of(found.__init__ if inspect.isclass(found) else found)
        arguments = arguments[:-1].replace("<function silent>", "silent").replace("<factory>", "factory")
        then = parameters_of(eval(f"lambda {arguments}: None", DEFAULTS))
        assert {name: now.get(name) for name in then} == then, path
        positional = [name for name, (kind, _) in then.items() if kind is inspect.Parameter.POSITIONAL_OR_KEYWORD]
        assert list(now)[: len(positional)] == positional, path
        for name in now.keys() - then.keys():
            kind, default = now[name]
            assert default != repr(inspect.Parameter.empty) or kind.name.startswith("VAR"), f"{path} now needs {name}"


def test_released_flags_are_still_there():
    commands = get_command(app).commands
    for line in (line for line in API if line.startswith("$")):
        _, _, command, *spellings = line.split()
        offered = {spelling for parameter in commands[command].params for spelling in parameter.opts}
        assert {spelling for spelling in spellings if spelling.startswith("-")} <= offered, line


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

"""What users have written against, or stored, keeps working.

After adding to the API, record it with `python -m tests.test_released`. Only additions are acceptable in that diff.
"""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import posenc
from tests.processes import python

STORED = Path(__file__).parent / "stored"
MODULES = ["", ".compat", ".functional", ".lab", ".lab.comparison", ".plot", ".positions", ".pretrained", ".scaling"]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    return re.sub(" at 0x[0-9a-f]+", "", str(bare))


def describe(name, value):
    if inspect.isfunction(value) or inspect.ismethod(value):
        yield name + signature(value)
    elif inspect.isclass(value):
        yield name + (signature(value.__init__) if inspect.isfunction(value.__init__) else "")
        ours = [base for base in value.__mro__ if base.__module__.startswith("posenc")]
        for member in sorted({member for base in ours for member in vars(base) if not member.startswith("_")}):
            yield from describe(f"{name}.{member}", getattr(value, member))
    else:
        yield name


def public_api():
    from typer.main import get_command

    from posenc.cli import app

    for module in (importlib.import_module("posenc" + suffix) for suffix in MODULES):
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for name, command in get_command(app).commands.items():
        yield from (f"$ posenc {name} {' '.join(parameter.opts)}" for parameter in command.params)


def test_names_and_signatures():
    assert list(public_api()) == (STORED / "api.txt").read_text().splitlines()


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
    state = load_file(STORED / f"{name}.safetensors")
    expected = state.pop("expected")
    module.load_state_dict(state, strict=True)
    torch.testing.assert_close(run(module), expected)


def test_importing_loads_nothing_that_torch_does_not():
    script = """
import sys, torch
before = {name.partition(".")[0] for name in sys.modules} | set(sys.stdlib_module_names)
torch_modules = {name for name in sys.modules if name.startswith("torch")}
from posenc import *
Rotary(4)(Sinusoidal(4)(torch.zeros(2, 4)))
print({name.partition(".")[0] for name in sys.modules} - before)
print({name for name in sys.modules if name.startswith("torch")} - torch_modules)
"""
    assert python("-c", script) == "{'posenc'}\nset()\n"


if __name__ == "__main__":
    (STORED / "api.txt").write_text("".join(line + "\n" for line in public_api()))

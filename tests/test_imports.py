"""What importing the package costs, and what each part of it may name."""

from tests.processes import python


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

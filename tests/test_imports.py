"""What importing the package costs, and what each part of it may name."""

import ast
import re
from collections import Counter

import torch

import posenc
from tests.processes import ROOT, python

SOURCE = ROOT / "src/posenc"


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


def names_in(path):
    """Each imported name with its module, and each dotted expression."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield re.sub(r".*[])]", "", ast.unparse(node))  # from the last call or index on
        elif isinstance(node, ast.FunctionDef):
            yield f"self.{node.name}"


def private(names):
    return {name for name in names if re.fullmatch(r"_[^_].*", name)}


def test_private_names_of_torch_are_in_one_module():
    members = private({*dir(torch.nn.Module()), *dir(torch.Tensor)})
    found = {
        (path.name, name)
        for path in SOURCE.rglob("*.py")
        for name in names_in(path)
        if name.rpartition(".")[2] in members or (name.startswith("torch.") and private(name.split(".")))
    }
    assert {file for file, _ in found} == {"torch_compat.py"}, found


def test_our_schemes_and_the_transformer_use_only_public_names():
    bases = posenc.Additive(1), posenc.RotaryBase(2, [1.0]), posenc.RelativeBias(1)
    hidden = private(name for base in bases for name in dir(base))
    base_files = {"base.py", "additive.py", "rotary_base.py", "relative_bias.py"}
    schemes = [path for path in SOURCE.glob("encodings/*.py") if path.name not in base_files]
    assert len(schemes) > 10
    for path in (*schemes, SOURCE / "lab/transformer.py"):
        for name in names_in(path):
            words = name.split(".")
            assert words[-1] not in hidden, f"{path.name} uses {name}"
            assert not (words[0] == "posenc" and private(words)), f"{path.name} uses {name}"
            if "functional" in words[:-1] and words[0] in ("posenc", "functional"):
                assert words[words.index("functional") + 1] in posenc.functional.__all__, f"{path.name} uses {name}"


def test_only_the_command_line_names_flags():
    library = [path for path in SOURCE.rglob("*.py") if "cli" not in path.parts and path != SOURCE / "__init__.py"]
    flag = r"(?<![\w-])(--(?!rope-|yarn-|max-model-len)[a-z]|-o\b)"  # those three are llama.cpp's and vLLM's
    assert [path for path in library if re.search(flag, path.read_text(encoding="utf-8"))] == []


def test_each_class_has_a_name_of_its_own():
    """The two exceptions are released names, each in a module of its own."""
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in SOURCE.rglob("*.py")]
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert {name: count for name, count in names.items() if count > 1} == {"Finding": 2, "Score": 2}

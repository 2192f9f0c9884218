"""The examples, and the Python blocks of the README and docs, run."""

import re
import runpy

import pytest
import torch

from tests.processes import FSDP_RUNS_ON_CPU, ROOT, torchrun

BLOCK = re.compile(r"(<!-- needs a GPU -->\s*)?^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = {path: path.read_text(encoding="utf-8") for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(path, id=path.name, marks=[pytest.mark.pretrained] * text.startswith("<!-- downloads -->"))
        for path, text in PAGES.items()
        if BLOCK.search(text)
    ],
)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "page"}
    for needs_gpu, code in BLOCK.findall(PAGES[page]):
        if not needs_gpu or torch.cuda.is_available():
            exec(compile(code, page.name, "exec"), namespace)


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example(script, capsys):
    if script.name.startswith("torchrun"):
        if not FSDP_RUNS_ON_CPU:
            pytest.skip("FSDP2 needs a GPU in this release of torch")
        print(torchrun(script))
    else:
        runpy.run_path(str(script))
    assert capsys.readouterr().out

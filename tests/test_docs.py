"""The examples, the notebook, and the Python blocks of the README and docs, run."""

import re
import runpy

import nbformat
import pytest
from nbclient import NotebookClient

import posenc
from tests import pages
from tests.processes import FSDP_RUNS_ON_CPU, ROOT, torchrun

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
#: For each example, what to pick out of its output, and what must be true of that.
EXPECTED = {
    "audit_rope": (r"(?m)^(Faulty|Sound): ", lambda *verdicts: verdicts == ("Faulty", "Sound")),
    "decode_with_caches": (r"(\w+): three", lambda *names: names == tuple(posenc.SCHEMES)),
    "kerple": (r"([\d.]+) against", lambda near: float(near) > 0.5),
    "learned_rotary": (r"\d\.\d+", lambda found, wanted: abs(float(found) - float(wanted)) < 0.01),
    "long_sequence": (r"largest error (\S+)", lambda error: 0 < float(error) < 5e-7),
    "migrate_from_tutorial": (r" = (.*)", lambda saved, shape: (saved, shape) == ("['0.weight']", "(1, 20000, 64)")),
    "torchrun_fsdp": (r"[\d.]+", lambda first, last, ranks: float(last) < float(first) / 2 and ranks == "2"),
    "transformer_encoder": (r"(\d+)%", lambda none, rotary: (none, rotary) == ("50", "100")),
    "vit_resolution": (r"(\d+)% right", lambda trained, resized, tuned: int(trained) > 90 < int(tuned)),
}


@pytest.mark.parametrize("page", pages.with_python(PAGES))
def test_page(page, tmp_path, monkeypatch, registry):
    monkeypatch.chdir(tmp_path)
    pages.run(page, tmp_path)


def printed(script, capsys):
    if not script.name.startswith("torchrun"):
        runpy.run_path(str(script), run_name="__main__")
        return capsys.readouterr().out
    if not FSDP_RUNS_ON_CPU:
        pytest.skip("FSDP2 needs a GPU in this release of torch")
    return torchrun(script)


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
@pytest.mark.slow
def test_example(script, capsys):
    pattern, is_right = EXPECTED[script.stem]
    found = re.findall(pattern, printed(script, capsys))
    assert is_right(*found), found


@pytest.mark.parametrize("page", ["README.md", "docs/migration.md"])
def test_the_report_that_a_page_shows_is_real(page, capsys):
    report = printed(ROOT / "examples/audit_rope.py", capsys).replace(f"{ROOT}/", "")
    shown = re.search(r"```text\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)[1]
    assert "FAULTY" in shown
    assert report.startswith(shown)


@pytest.mark.notebook
def test_notebook(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # beside other work, two threads spend minutes waiting for each other
    notebook = nbformat.read(ROOT / "examples" / "from_formula_to_model.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    text = "\n".join(output.get("text") or output["data"]["text/plain"] for output in outputs)
    assert re.findall(r"^(Not yet|Right)\.", text, re.MULTILINE) == ["Not yet", "Not yet", "Right"]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 4
    scores = dict(re.findall(r"^(\w+) +(\d+)% right$", text, re.MULTILINE))
    assert int(scores["none"]) < 30
    assert min(int(scores["sinusoid"]), int(scores["learned"])) > 95
    assert int(re.findall(r"beyond it (\d+)%", text)[0]) < 50

"""Running the code blocks of a page of docs."""

import re

import pytest
import torch

from tests.migrate.pasted import Model, Stored, table
from tests.pretrained import tiny

_BLOCK = re.compile(r"(?:<!-- needs ([\w ]+) -->\s*)?^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks_of(page):
    """Those that can run here, each with what it needs."""
    found = _BLOCK.findall(page.read_text(encoding="utf-8"))
    return [(needs, code) for needs, code in found if needs != "a GPU" or torch.cuda.is_available()]


def with_python(pages):
    """As parameters of a test. A page with nothing to run is left out, and so cannot pass for nothing."""
    downloads = [page for page in pages if page.read_text(encoding="utf-8").startswith("<!-- downloads -->")]
    return [
        pytest.param(page, id=page.name, marks=[pytest.mark.pretrained] * (page in downloads))
        for page in pages
        if blocks_of(page)
    ]


def run(page, folder):
    namespace = {"__name__": "page"}
    for needs, code in blocks_of(page):
        if needs == "your model":
            namespace |= {"model": Model(Stored(table(dim=128)), dim=128), "example_tokens": torch.arange(8)[None]}
        if needs == "a language model":
            namespace["model"] = tiny.save(folder, "llama", vocab_size=100)
        exec(compile(code, page.name, "exec"), namespace)

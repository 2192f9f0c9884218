"""A program that follows the docs of release 0.2.0 keeps working. `v0_2/docs` has their code; never edit it."""

import re
import shlex
from pathlib import Path

import pytest
from typer.main import get_command

from posenc.cli import app
from tests import pages

PAGES = sorted(Path(__file__).parent.glob("v0_2/docs/*.md"))
COMMAND = re.compile(r"(?m)(?:^|[|/] ?|-m |--no-python )posenc (\w[^#|\n]*)")
COMMANDS = sorted({line.strip() for page in PAGES for line in COMMAND.findall(page.read_text(encoding="utf-8"))})


@pytest.mark.parametrize("page", pages.with_python(PAGES))
@pytest.mark.slow
def test_its_python_runs(page, tmp_path, monkeypatch, registry):
    monkeypatch.chdir(tmp_path)
    pages.run(page, tmp_path)


def test_its_commands_parse():
    commands = get_command(app).commands
    for line in COMMANDS:
        name, *arguments = shlex.split(line)
        commands[name].make_context(name, arguments)
    assert {line.split()[0] for line in COMMANDS} == {"compare", "evaluate", "extend", "inspect", "order", "plot"}

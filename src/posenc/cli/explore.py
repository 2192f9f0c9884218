import itertools
import os
import webbrowser
from pathlib import Path
from typing import Annotated

import typer

import posenc
from posenc.cli._arguments import Overwrite, Revision, Subfolder
from posenc.cli._output import progress, say


def explore(
    sentence: Annotated[str, typer.Argument(help="Words, separated by spaces.")] = "the lion kills a tiger",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="An .html file.", show_default="explore.html, or a free name")
    ] = None,
    should_open: Annotated[bool, typer.Option("--open/--no-open", help="Open it in a browser.")] = True,
    overwrite: Overwrite = False,
    model: Annotated[
        str | None, typer.Option(help="Also show this model: a name on the Hugging Face hub, or a folder.")
    ] = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
) -> None:
    """Write a page that explains position encodings, with things to play with. The page needs no network."""
    from posenc.lab import explorer

    if output is None:
        names = ("explore.html" if number == 1 else f"explore-{number}.html" for number in itertools.count(1))
        output = Path(next(name for name in names if overwrite or not os.path.lexists(name)))
    found = None
    if model is not None:
        with progress() as report:
            found = posenc.pretrained.inspect(model, revision=revision, subfolder=subfolder, report=report)
    elif revision or subfolder:
        raise ValueError("--revision and --subfolder describe a model, but none was named; add --model")
    explorer.write(output, sentence, model=found, overwrite=overwrite)
    say(f"Wrote {output}.")
    if should_open and not webbrowser.open(output.resolve().as_uri()):
        say("No browser was found; open it yourself.")

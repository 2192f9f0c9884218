from pathlib import Path
from typing import Annotated

import typer

from posenc.cli._arguments import Overwrite, integers, names, scheme_names
from posenc.cli._output import say


def plot(
    kind: Annotated[
        str, typer.Argument(help="heatmap, waves, similarity, bounds, wavelengths, scores, biases or patches.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="A .png, .svg or .pdf file.")],
    scheme: Annotated[
        str | None, typer.Option(help="A scheme, package.module:factory, or a sinusoid's preset.")
    ] = None,
    dim: Annotated[int | None, typer.Option(help="Width of the embedding or head.")] = None,
    length: Annotated[int | None, typer.Option(help="How many positions to show.")] = None,
    base: Annotated[float | None, typer.Option(help="Base of the frequencies.")] = None,
    channels: Annotated[list[str] | None, typer.Option(help="waves: which, as in 0,1,8.")] = None,
    rules: Annotated[
        list[str] | None, typer.Option(help="wavelengths, scores: some of none,linear,ntk,dynamic,yarn,llama3.")
    ] = None,
    factor: Annotated[float | None, typer.Option(help="wavelengths, scores: the rules' factor.")] = None,
    trained_length: Annotated[int | None, typer.Option(help="wavelengths, scores: the length trained on.")] = None,
    heads: Annotated[int | None, typer.Option(help="biases: how many heads.")] = None,
    shape: Annotated[list[str] | None, typer.Option(help="patches: height,width.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Draw an encoding."""
    from posenc.plot import figures, gallery

    figures.check_output(output, overwrite=overwrite)
    options = {
        "scheme": scheme and ",".join(scheme_names([scheme])),
        "dim": dim,
        "length": length,
        "base": base,
        "channels": integers("--channels", channels),
        "rules": names(rules),
        "factor": factor,
        "trained_length": trained_length,
        "heads": heads,
        "shape": integers("--shape", shape),
    }
    figure = gallery.draw(kind.lower(), **{name: value for name, value in options.items() if value is not None})
    figures.save(figure, output, overwrite=overwrite)
    say(f"Wrote {output}.")

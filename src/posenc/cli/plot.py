from pathlib import Path
from typing import Annotated

import typer

from posenc.cli._output import Force, say


def plot(
    kind: Annotated[
        str, typer.Argument(help="heatmap, waves, similarity, bounds, wavelengths, scores, biases or patches.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="A .png, .svg or .pdf file.")],
    scheme: Annotated[str | None, typer.Option(help="A scheme, or a preset of the sinusoid.")] = None,
    dim: Annotated[int | None, typer.Option(help="Width of the embedding or head.")] = None,
    length: Annotated[int | None, typer.Option(help="How many positions to show.")] = None,
    base: Annotated[float | None, typer.Option(help="Base of the frequencies.")] = None,
    channels: Annotated[str | None, typer.Option(help="waves: which, as in 0,1,8.")] = None,
    rules: Annotated[
        str | None, typer.Option(help="wavelengths, scores: some of none,linear,ntk,dynamic,yarn,llama3.")
    ] = None,
    factor: Annotated[float | None, typer.Option(help="wavelengths, scores: the rules' factor.")] = None,
    trained_length: Annotated[int | None, typer.Option(help="wavelengths, scores: the length trained on.")] = None,
    heads: Annotated[int | None, typer.Option(help="biases: how many heads.")] = None,
    shape: Annotated[str | None, typer.Option(help="patches: height,width.")] = None,
    force: Force = False,
) -> None:
    """Draw an encoding."""
    from posenc.plot import _canvas, gallery

    _canvas.check_output(output, overwrite=force)
    options = {
        "scheme": scheme,
        "dim": dim,
        "length": length,
        "base": base,
        "channels": _integers("--channels", channels),
        "rules": None if rules is None else [rule.strip() for rule in rules.split(",")],
        "factor": factor,
        "trained_length": trained_length,
        "heads": heads,
        "shape": _integers("--shape", shape),
    }
    figure = gallery.draw(kind, **{name: value for name, value in options.items() if value is not None})
    _canvas.save(figure, output, overwrite=force)
    say(f"Wrote {output}.")


def _integers(option: str, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"{option} takes whole numbers separated by commas, but got {text!r}") from None

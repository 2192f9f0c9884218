from pathlib import Path
from typing import Annotated, Any

import typer

from posenc.cli._arguments import Json, Schemes, TextEncoding, scheme_names
from posenc.cli._output import fail, print_json, print_table, progress, say


def _option(panel: str, description: str, *names: str) -> Any:
    return typer.Option(*names, help=description, rich_help_panel=panel)


def compare(
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for results.json and report.html.")],
    files: Annotated[
        list[str] | None,
        typer.Argument(help="Text files, folders, or - for standard input. By default, the text of Python's help."),
    ] = None,
    schemes: Schemes = None,
    encoding: TextEncoding = None,
    seeds: Annotated[int, _option("Training", "Runs of each scheme; two or more give a spread.")] = 1,
    steps: Annotated[int, _option("Training", "Steps in each run.")] = 1400,
    length: Annotated[int, _option("Training", "Bytes in a training sequence.")] = 64,
    batch_size: Annotated[int, _option("Training", "Sequences in a step, over all processes.")] = 16,
    learning_rate: Annotated[float, _option("Training", "At the peak of the schedule.")] = 3e-3,
    held_out: Annotated[int, _option("Training", "The most bytes to keep back and score.")] = 65536,
    device: Annotated[str, _option("Training", "cpu, cuda, cuda:N or mps; auto is a GPU if there is one.")] = "auto",
    precision: Annotated[str, _option("Training", "float32, bfloat16 or float16.")] = "float32",
    dim: Annotated[int, _option("Model", "Width.")] = 64,
    num_heads: Annotated[int, _option("Model", "Attention heads.", "--heads")] = 4,
    num_layers: Annotated[int, _option("Model", "Layers.", "--layers")] = 2,
    as_json: Json = False,
) -> None:
    """Train a small model with each scheme on your text, and score it at up to 8 times its training length.

    After Ctrl-C or a kill, the same command resumes.
    """
    from posenc.lab import comparison
    from posenc.lab.comparison.process_group import own_rank

    settings = comparison.Settings(
        steps=steps, length=length, batch_size=batch_size, learning_rate=learning_rate, seeds=seeds, held_out=held_out,
        dim=dim, num_heads=num_heads, num_layers=num_layers, device=device.lower(),
        precision=precision.lower(),  # type: ignore[arg-type]
    )  # fmt: skip
    chosen = scheme_names(schemes)
    try:
        with progress() as report:
            found = comparison.compare(
                files or (), output=output, schemes=chosen, settings=settings, encoding=encoding, report=report
            )
    except KeyboardInterrupt:
        fail("stopped; run the same command again to resume", 130)
    if own_rank():
        return
    if as_json:
        return print_json(found)
    say("Held-out loss in nats per byte (lower is better) at each length, and training speed:")
    say()
    print_table(found.headers(), [score.cells() for score in found.scores])
    say()
    for finding in found.findings:
        say(finding)
    say()
    say(f"The charts are in {output / 'report.html'}, and the figures in {output / 'results.json'}.")

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import posenc
from posenc.cli._arguments import Json, Overwrite, TextEncoding, integers, names
from posenc.cli._output import print_json, print_table, progress, say

if TYPE_CHECKING:
    from posenc.pretrained import Finding

Model = Annotated[str, typer.Argument(help="A name on the Hugging Face hub, or a folder.")]
Plot = Annotated[Path | None, typer.Option(help="Also draw a picture: a .png, .svg or .pdf file.")]
Device = Annotated[str, typer.Option(help="Where to run the model: cpu, cuda, cuda:N or mps.")]
TrainedLength = Annotated[
    int | None, typer.Option(help="The length that the model was trained at, where its config does not tell.")
]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of a model on the hub.")]
Subfolder = Annotated[str | None, typer.Option(help="The folder inside the model that holds config.json.")]
_METHODS = "yarn, linear, ntk, dynamic or llama3 for a rotary model; interpolate or append for a table; or extrapolate."
_ENGINES = "transformers, transformers-4, vllm, sglang, llama.cpp or mlx-lm."
_HONOURED = {True: "yes", False: "no", None: "not known"}


def inspect(
    model: Model,
    plot: Plot = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    revision: Revision = None,
    subfolder: Subfolder = None,
) -> None:
    """Say how a pretrained model encodes positions, how long an input it takes, and what disagrees."""
    _check_plot(plot, overwrite)
    with progress() as report:
        found = posenc.pretrained.inspect(model, revision=revision, subfolder=subfolder, report=report)
    if plot is not None:
        from posenc.pretrained import plots

        posenc.plot.save(plots.encodings(found), plot, overwrite=overwrite)
    if as_json:
        return print_json(found)
    say(f"{found.model} ({found.model_type}){f' at {found.commit[:12]}' if found.commit else ''}")
    for part in found.parts:
        settings = ", ".join(f"{name}={value}" for name, value in part.settings.items())
        say()
        lines = {
            "part": part.name,
            "scheme": part.scheme,
            "settings": settings,
            "takes": _size(part),
            "table": part.table,
        }
        for label, value in (lines | {"python": part.python}).items():
            if value:
                say(f"{label:<9} {value}")
        for remark in part.remarks:
            say(f"{'note':<9} {remark}")
    _remarks("warning", found.warnings)


def evaluate(
    model: Model,
    text: Annotated[list[str], typer.Argument(help="Text files, folders, or - for standard input.")],
    length: Annotated[int, typer.Option(help="How many tokens to score.")],
    method: Annotated[list[str] | None, typer.Option(help=f"Try only these: {_METHODS}")] = None,
    start: Annotated[
        list[str] | None, typer.Option(help="The character where a sample begins. List several for their mean.")
    ] = None,
    buckets: Annotated[int, typer.Option(help="Ranges of positions in the table.")] = 4,
    trained_length: TrainedLength = None,
    encoding: TextEncoding = None,
    device: Device = "cpu",
    dtype: Annotated[str, typer.Option(help="float32, bfloat16 or float16.")] = "float32",
    plot: Plot = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    revision: Revision = None,
    subfolder: Subfolder = None,
) -> None:
    """Measure a causal model's loss by position on your text, with each way of extending it, and rank them."""
    from posenc._text import read_chunks

    _check_plot(plot, overwrite)
    with progress() as report:
        found = posenc.pretrained.evaluate(
            model, read_chunks(text, encoding=encoding), length=length, buckets=buckets,
            starts=integers("--start", start) or (0,),
            methods=names(method), trained_length=trained_length, device=device.lower(), dtype=dtype.lower(),
            revision=revision, subfolder=subfolder, report=report,
        )  # fmt: skip
    if as_json:
        print_json(found)
    else:
        edge = f"{min(found.original_length, found.length):,}"
        say(f"Loss in nats per token at these positions (lower is better), ranked by the loss past {edge}:")
        say()
        print_table(
            ("method", *(f"{first}-{end}" for first, end in found.buckets), "beyond", "inside", "cost"),
            [
                (
                    score.method,
                    *("cannot run" if loss is None else f"{loss:.2f}" for loss in score.buckets),
                    "" if score.beyond is None else f"{score.beyond:.2f}",
                    f"{score.inside:.2f}",
                    f"{round(score.cost, 2) + 0:+.2f}",
                )
                for score in found.scores
            ],
        )
        say()
        say(f"inside is the loss on an input of {edge} tokens, and cost is what the method adds to that.")
        say("A low loss does not prove that distant context is used: the sliding window sees none.")
        _remarks("note", found.notes)
    if plot is not None:  # last, so that a failure here does not lose the figures
        from posenc.pretrained import plots

        posenc.plot.save(plots.losses(found), plot, overwrite=overwrite)


def extend(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new folder for the result.")],
    length: Annotated[int | None, typer.Option(help="The new length in tokens.")] = None,
    image_size: Annotated[int | None, typer.Option(help="The new side of an image in pixels.")] = None,
    method: Annotated[str | None, typer.Option(help=f"{_METHODS} By default the first that applies.")] = None,
    replace_scaling: Annotated[
        bool, typer.Option("--replace-scaling", help="Replace a scaling rule that the model already has.")
    ] = False,
    trained_length: TrainedLength = None,
    check: Annotated[bool, typer.Option(help="Reload the result and run it at the new size.")] = True,
    device: Device = "cpu",
    engine: Annotated[
        str | None, typer.Option("--for", metavar="ENGINE", help=f"Write what this needs, or refuse: {_ENGINES}")
    ] = None,
    as_json: Json = False,
    revision: Revision = None,
    subfolder: Subfolder = None,
) -> None:
    """Write a copy of a pretrained model that takes longer text or larger images, and run it to prove that."""
    with progress() as report:
        done = posenc.pretrained.extend(
            model, output, length=length, image_size=image_size, method=method and method.lower(),
            replace_scaling=replace_scaling, trained_length=trained_length, check=check, device=device.lower(),
            engine=engine and engine.lower(), revision=revision, subfolder=subfolder, report=report,
        )  # fmt: skip
    if as_json:
        return print_json(done)
    before = "" if done.before is None else f"from {done.before:,} "
    say(f"Wrote {done.output}: {before}to {done.after:,} {'pixels' if length is None else 'tokens'}, by {done.method}.")
    for name, python in done.encodings.items():
        say(f"{name or 'encoding':<9} {python}")
    say(f"changed   {', '.join(done.changed) or 'nothing'}")
    if done.left_out:
        more = f" and {len(done.left_out) - 8} more" if len(done.left_out) > 8 else ""
        say(f"left out  {', '.join(done.left_out[:8])}{more}")
    say(f"checked   {done.proof or 'no: the result has not been run'}")
    say()
    print_table(
        ("engine", "version", "honours it", ""),
        [(verdict.engine, verdict.version, _HONOURED[verdict.honoured], verdict.reason) for verdict in done.engines],
    )
    _remarks("note", done.notes)


def _size(part: "Finding") -> str:
    if part.image_size is not None:
        return f"{part.image_size[0]} x {part.image_size[1]} pixels"
    size = "no limit"
    if part.length is not None:
        unit = "frames" if part.unit == "frames" else "positions"
        size = f"{part.length:,} {unit}; a longer input {'fails' if part.hard_limit else 'runs, but scores worse'}"
    elif part.unit == "pixels":
        size = "images of any size"
    elif part.trained_length is None and part.scheme in ("none", "temperature"):
        return ""  # the model's other layers decide
    if part.trained_length not in (None, part.length):
        size += f" (first trained at {part.trained_length:,})"
    return size


def _check_plot(path: Path | None, overwrite: bool) -> None:
    if path is not None:
        from posenc.plot.figures import check_output

        check_output(path, overwrite=overwrite)


def _remarks(label: str, remarks: list[str]) -> None:
    if remarks:
        say()
    for remark in remarks:
        say(f"{label}: {remark}")

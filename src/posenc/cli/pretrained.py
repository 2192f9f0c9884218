import itertools
import shlex
from pathlib import Path
from string import digits
from typing import TYPE_CHECKING, Annotated

import typer

import posenc
from posenc.cli._arguments import Json, Overwrite, Revision, Subfolder, TextEncoding, integers, names
from posenc.cli._evaluation import print_evaluation
from posenc.cli._output import print_json, print_table, progress, say

if TYPE_CHECKING:
    from posenc.pretrained import Finding

Model = Annotated[str, typer.Argument(help="A name on the Hugging Face hub, or a folder.")]
Plot = Annotated[Path | None, typer.Option(help="Also draw a picture: a .png, .svg or .pdf file.")]
Device = Annotated[str, typer.Option(help="Where to run the model: cpu, cuda, cuda:N or mps.")]
TrainedLength = Annotated[
    int | None, typer.Option(help="The length that the model was trained at, where its config does not tell.")
]
Samples = Annotated[int, typer.Option(help="Stretches of the text to plant needles in, if it has so many; 0 for none.")]
_METHODS = (
    "rerope, self-extend, window, yarn, linear, ntk, dynamic or llama3 for a rotary model; "
    "interpolate, append or repeat for a table; or extrapolate."
)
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
    for (_, lines), alike in itertools.groupby(found.parts, lambda part: (part.name.rstrip(digits), _lines(part))):
        first, *later = (part.name for part in alike)
        say()
        for label, value in (("part", f"{first} to {later[-1]}" if later else first), *lines):
            if value:
                say(f"{label:<9} {value}")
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
    samples: Samples = 3,
) -> None:
    """Measure a causal model's loss and its use of distant text under each way of extending it, and recommend one."""
    from posenc._text import read_chunks

    _check_plot(plot, overwrite)
    with progress() as report:
        found = posenc.pretrained.evaluate(
            model, read_chunks(text, encoding=encoding), length=length, buckets=buckets,
            starts=integers("--start", start) or (0,),
            methods=names(method), trained_length=trained_length, device=device.lower(), dtype=dtype.lower(),
            revision=revision, subfolder=subfolder, samples=samples, report=report,
        )  # fmt: skip
    command = None
    if found.recommendation is not None and (best := found.recommendation.method) is not None:
        flags = {"--length": length, "--method": best, "--trained-length": trained_length}
        flags |= {"--revision": revision, "--subfolder": subfolder}
        words = [str(word) for pair in flags.items() if pair[1] is not None for word in pair]
        words += ["--replace-scaling"] * found.recommendation.replaces_scaling
        command = shlex.join(["posenc", "extend", model, *words, "-o", f"{Path(model).resolve().name}-{length}"])
    if as_json:
        print_json(vars(found) | {"command": command})
    else:
        print_evaluation(found)
        _remarks("note", found.notes)
        if found.recommendation is not None:
            say()
            say(found.recommendation.summary)
        if command is not None:
            say(f"  {command}")
    if plot is not None:  # last, so that a failure here does not lose the figures
        from posenc.pretrained import plots

        posenc.plot.save(plots.evaluation(found), plot, overwrite=overwrite)


def extend(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new folder for the result.")],
    length: Annotated[int | None, typer.Option(help="The new length in tokens.")] = None,
    image_size: Annotated[int | None, typer.Option(help="The new side of an image in pixels.")] = None,
    method: Annotated[
        str | None, typer.Option(help=f"{_METHODS} The default leaves short text as it was; best needs --text.")
    ] = None,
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
    text: Annotated[
        list[str] | None, typer.Option(help="Measure the result on this file or folder, or - for standard input.")
    ] = None,
    encoding: TextEncoding = None,
    samples: Samples = 3,
) -> None:
    """Write a copy of a pretrained model that takes longer text or larger images, and run it to prove that."""
    from posenc._text import read_chunks

    with progress() as report:
        done = posenc.pretrained.extend(
            model, output, length=length, image_size=image_size, method=method and method.lower(),
            replace_scaling=replace_scaling, trained_length=trained_length, check=check, device=device.lower(),
            engine=engine and engine.lower(), revision=revision, subfolder=subfolder, samples=samples,
            text=read_chunks(text, encoding=encoding) if text else None, report=report,
        )  # fmt: skip
    if as_json:
        return print_json(done)
    if done.evaluation is not None:
        print_evaluation(done.evaluation)
        _remarks("note", [note for note in done.evaluation.notes if note not in done.notes])
        if done.evaluation.recommendation is not None:
            say(done.evaluation.recommendation.summary)
        say()
    before = "" if done.before is None else f"from {done.before:,} "
    say(f"Wrote {done.output}: {before}to {done.after:,} {'pixels' if length is None else 'tokens'}, by {done.method}.")
    for name, python in done.encodings.items():
        say(f"{name or 'encoding':<9} {python}")
    say(f"changed   {', '.join(done.changed) or 'nothing'}")
    if done.left_out:
        more = f" and {len(done.left_out) - 8} more" if len(done.left_out) > 8 else ""
        say(f"left out  {', '.join(done.left_out[:8])}{more}")
    say(f"checked   {done.proof or 'no: the result has not been run'}")
    if done.difference is not None:
        say(f"compared  {done.difference}")
    say()
    print_table(
        ("engine", "version", "honours it", ""),
        [(verdict.engine, verdict.version, _HONOURED[verdict.honoured], verdict.reason) for verdict in done.engines],
    )
    _remarks("note", [note.replace(" text= ", " --text ") for note in done.notes])


def _lines(part: "Finding") -> list[tuple[str, object]]:
    """Its description without its name, so that layers which are alike are printed once."""
    settings = ", ".join(f"{name}={value}" for name, value in part.settings.items())
    return [
        ("scheme", part.scheme),
        ("settings", settings),
        ("takes", _size(part)),
        ("table", part.table),
        ("python", part.python),
        *(("note", remark) for remark in part.remarks),
    ]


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

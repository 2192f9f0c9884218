from pathlib import Path
from typing import Annotated, Literal

import typer

import posenc
from posenc.cli._arguments import Json, Overwrite
from posenc.cli._output import print_json, progress, say


def table(
    length: Annotated[int, typer.Argument(help="Number of positions.")],
    dim: Annotated[int, typer.Argument(help="Number of channels.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A .npy, .safetensors or .csv file.")],
    preset: Annotated[str, typer.Option(help="paper, marian, whisper, fairseq, musicgen or diffusers_unet.")] = "paper",
    offset: Annotated[int, typer.Option(help="Rows to skip at the start; may be negative.")] = 0,
    dtype: Annotated[
        Literal["float16", "bfloat16", "float32", "float64"], typer.Option(case_sensitive=False)
    ] = "float32",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write a sinusoid table to a file."""
    import torch

    encoding = posenc.Sinusoidal.preset(preset.lower(), dim)
    with progress() as report:
        size = posenc.lab.write_table(
            encoding, length, output, offset=offset, dtype=getattr(torch, dtype), overwrite=overwrite, report=report
        )
    if as_json:
        return print_json(
            {"file": output, "shape": (length, dim), "preset": preset, "offset": offset, "dtype": dtype, "bytes": size}
        )
    say(f"Wrote {output}: {length:,} x {dim:,} {dtype}, {size:,} bytes.")

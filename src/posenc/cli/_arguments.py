"""Between the command line's words and the library's: lists, names of schemes, and flags in messages."""

import pkgutil
import re
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

import posenc

Json = Annotated[bool, typer.Option("--json", help="Print JSON instead.")]
Overwrite = Annotated[bool, typer.Option("--force", help="Replace the output file if it exists.")]
TextEncoding = Annotated[str | None, typer.Option(help="That of every file, where it is not Unicode; such as cp1252.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of a model on the hub.")]
Subfolder = Annotated[str | None, typer.Option(help="The folder inside the model that holds config.json.")]
_SCHEMES = "Separated by commas: any of none,index,sinusoidal,learned,rotary,alibi,t5, or package.module:factory."
Schemes = Annotated[list[str] | None, typer.Option(help=_SCHEMES, show_default="those seven")]


def split(values: Sequence[str] | None) -> list[str]:
    """The items of a flag that may be repeated, and may list several with commas or spaces."""
    return " ".join(values or ()).replace(",", " ").split()


def names(values: Sequence[str] | None) -> list[str] | None:
    return None if values is None else [name.lower() for name in split(values)]


def integers(flag: str, values: Sequence[str] | None) -> list[int] | None:
    try:
        return None if values is None else [int(item) for item in split(values)]
    except ValueError:
        raise ValueError(f"{flag} takes whole numbers separated by commas, but got {split(values)}") from None


def scheme_names(values: Sequence[str] | None) -> Sequence[str]:
    """Registered names, typed in any case. `package.module:factory` is imported, and registered under that name."""
    for name in (item.partition("+")[0] for item in split(values)):
        if ":" in name and name not in posenc.registered_schemes():
            sys.path.append("")  # the working folder, as `python -m posenc` has it
            try:
                factory = pkgutil.resolve_name(name)
            except (ImportError, AttributeError, ValueError) as error:
                raise ImportError(f"cannot import the scheme {name}: {error}") from error
            posenc.register(name, factory)
    registered = {name.lower(): name for name in posenc.registered_schemes()}
    parts = [name.partition("+") for name in names(values) or ()]  # as in rotary+rerope
    return (
        posenc.SCHEMES if values is None else [registered.get(name, name) + plus + rest for name, plus, rest in parts]
    )


def with_flags(message: str, command: Any, typed: Sequence[str]) -> str:
    """Spell each `argument=value` or `argument must` of a library message as this command's flag."""
    flags: dict[str, str] = {}
    for parameter in command.params:
        if (flag := parameter.opts[0]).startswith("--"):
            flags[parameter.name] = flags[flag[2:].replace("-", "_")] = flag

    def spell(found: re.Match[str]) -> str:
        if found["name"] not in flags:
            return found[0]
        value = (found["value"] or "").strip("'\"")
        return flags[found["name"]] + ("" if value in ("", "True") else f" {value}")

    # Python calls, and what the user typed, are matched first so that they stay as they are.
    kept = [r"\w\([^)]*\)", *(re.escape(word) for word in typed if "=" in word)]
    argument = r"(?<!\S)(?P<name>\w+)(=(?P<value>[^\s;,]*)|(?= must be ))"
    return re.sub("|".join([*kept, argument]), spell, message)

"""Naming and listing the files in a model's folder."""

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path


def check_subfolder(subfolder: str | os.PathLike[str] | None) -> str:
    """The subfolder in its plainest spelling, which is empty if there is none."""
    if subfolder is not None and not isinstance(subfolder, (str, os.PathLike)):
        raise TypeError(f"subfolder= must be the name of a folder, but got a {type(subfolder).__name__}")
    path = Path(subfolder or "")
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"subfolder={str(path)!r} is not inside the model; give a path from the model's own folder")
    return "/".join(path.parts)


def walk(folder: Path, modules: Collection[str] = ()) -> Iterator[str]:
    """Files and dangling links: two levels deep, since the folder may hold much else, and all through `modules`."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        inside = Path(parent).relative_to(folder)
        if inside.parts and not any(inside.is_relative_to(m) or Path(m).is_relative_to(inside) for m in modules):
            folders.clear()
        for name in names:
            if os.path.isfile(path := Path(parent, name)) or dangles(path):
                yield (inside / name).as_posix()


def visible(files: Iterable[str]) -> list[str]:
    return sorted(file for file in files if not any(part.startswith(".") for part in file.split("/")))


def dangles(path: Path) -> bool:
    return os.path.islink(path) and not os.path.exists(path)

"""Writing files and folders so that each is complete or absent, and none of the user's is lost."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def check_writable(path: Path, *, overwrite: bool = False) -> None:
    """Fail now, before the work, if `atomic` would fail after it."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file")
    if not overwrite and os.path.lexists(path):
        raise FileExistsError(f"{path} already exists; choose another name, or pass --force to replace it")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"cannot write {path}: the folder {path.parent} is not writable")


def check_new_folder(path: Path) -> None:
    """The same for `atomic_folder`."""
    if os.path.lexists(path):
        raise FileExistsError(f"{path} already exists, and what is there is never changed; name a new folder")
    check_writable(path)


@contextmanager
def atomic(path: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a hidden path beside `path` to write to. It becomes `path` if the block succeeds, and is removed if not."""
    check_writable(path, overwrite=overwrite)
    partial = _beside(path)
    try:
        try:
            partial.touch(exist_ok=False)
        except OSError as error:
            raise OSError(f"cannot write {path}: {error.strerror}") from error
        yield partial
        _flush(partial)
        check_writable(path, overwrite=overwrite)  # the work may have taken long
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """`atomic` for a new folder."""
    (partial := _beside(path)).mkdir()
    try:
        yield partial
        for file in filter(Path.is_file, partial.rglob("*")):
            _flush(file)
        check_new_folder(path)
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _beside(path: Path) -> Path:
    return path.with_name(f".posenc-{secrets.token_hex(6)}.partial")


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())

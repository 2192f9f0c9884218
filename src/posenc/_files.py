"""Writing files so that each is complete or absent, and none of the user's is lost."""

import os
import secrets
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


@contextmanager
def atomic(path: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a hidden path beside `path` to write to. It becomes `path` if the block succeeds, and is removed if not."""
    check_writable(path, overwrite=overwrite)
    partial = path.with_name(f".posenc-{secrets.token_hex(6)}.partial")
    try:
        try:
            partial.touch(exist_ok=False)
        except OSError as error:
            raise OSError(f"cannot write {path}: {error.strerror}") from error
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        check_writable(path, overwrite=overwrite)  # the work may have taken long
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

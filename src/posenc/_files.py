"""Writing files and folders so that each is complete or absent, and none of the user's is lost."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock


def check_writable(path: Path, *, overwrite: bool = False) -> None:
    """Fail now, before the work, if `atomic` would fail after it."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file")
    if not overwrite and os.path.lexists(path):
        raise FileExistsError(f"{path} already exists; choose another name, or pass overwrite=True to replace it")
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is a device or a pipe, and cannot be replaced; name a file")
    folder = _target(path).parent
    if not folder.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {folder}")
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"cannot write {path}: the folder {folder} is not writable")


def check_new_folder(path: Path) -> None:
    """The same for `atomic_folder`."""
    if os.path.lexists(path):
        raise FileExistsError(f"{path} already exists, and what is there is never changed; name a new folder")
    check_writable(path)


@contextmanager
def atomic(path: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a hidden path to write to. It becomes `path`, with the old file's mode, if the block succeeds."""
    check_writable(path, overwrite=overwrite)
    path = _target(path)
    with _workspace(path) as partial:
        yield partial
        _flush(partial)
        check_writable(path, overwrite=overwrite)  # the work may have taken long
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """`atomic` for a new folder."""
    with _workspace(path) as partial:
        partial.mkdir()
        yield partial
        for file in filter(Path.is_file, partial.rglob("*")):
            _flush(file)
        check_new_folder(path)
        partial.rename(path)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a lock file, and then remove it. If another process holds it, raise `TimeoutError` at once."""
    with FileLock(path, blocking=False):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot remove an open file, so there filelock does
                path.unlink()


@contextmanager
def naming_full_disk(target: object) -> Iterator[None]:
    """A write that finds no room does not say what it was writing."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
            raise OSError(f"cannot write {target}: {error.strerror}") from error
        raise


@contextmanager
def _workspace(path: Path) -> Iterator[Path]:
    """A path in a private folder beside `path`. A lock tells the folders in use from those that killed runs left."""
    for abandoned in path.parent.glob(f".posenc-{'[0-9a-f]' * 12}.partial"):
        with suppress(OSError), locked(abandoned.with_suffix(".lock")):
            shutil.rmtree(abandoned) if abandoned.is_dir() else abandoned.unlink()
    folder = path.with_name(f".posenc-{secrets.token_hex(6)}.partial")
    with naming_full_disk(path), locked(folder.with_suffix(".lock")):
        try:
            folder.mkdir(0o700)
            yield folder / "content"
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _target(path: Path) -> Path:
    """A symbolic link stays, and the file that it names is written."""
    return Path(os.path.realpath(path)) if path.is_symlink() else path


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())

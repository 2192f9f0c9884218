"""The one reader of text, for every command that takes some."""

import codecs
import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from charset_normalizer.utils import identify_sig_or_bom

CHUNK_BYTES = 2**20
# What file managers and archivers leave in a folder, and hide.
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx"}
# A byte that cannot be decoded becomes NUL, which no text holds, so that one test finds both and can name the line.
codecs.register_error("posenc.nul", lambda error: ("\0", error.end))


def read_chunks(sources: Sequence[str | Path], *, encoding: str | None = None) -> Iterator[str]:
    r"""Yield the text of files, folders or `"-"` (standard input), in pieces of about a million characters at most.

    Byte order marks are removed and every line end becomes `"\n"`. Each file starts on a new line. A folder stands for
    the files below it in order of name, less the hidden and the empty ones.

    Args:
        encoding: of the files that have no byte order mark; by default UTF-8.
    """
    if isinstance(sources, (str, Path)):
        raise TypeError(f"sources must be a list of files or folders; pass [{str(sources)!r}]")
    if not sources:
        raise ValueError("there is no text to read; name a file, a folder, or - for standard input")
    if sum(str(source) == "-" for source in sources) > 1:
        raise ValueError("standard input can be read only once; give - once")
    try:
        "a".encode(encoding or "utf-8")  # unlike codecs.lookup, this refuses base64 and its kind
    except LookupError:
        raise ValueError(f"unknown encoding={encoding!r}; some usual ones are utf-8, cp1252 and utf-16-le") from None

    last = "\n"
    # Listed first, so that a mistyped last name is reported before a gigabyte has been read.
    for source, paths in [(source, _files_of(source)) for source in sources]:
        blank = True
        for path in paths:
            for index, chunk in enumerate(_read(path, encoding)):
                if index == 0 and last != "\n":
                    yield "\n"
                yield chunk
                last, blank = chunk[-1], blank and chunk.isspace()
        if blank:
            raise ValueError(f"{_name(source)} is empty; give a file, a folder or standard input with text in it")


def _name(source: str | Path) -> str:
    return "standard input" if str(source) == "-" else str(source)


def _files_of(source: str | Path) -> list[str]:
    def refuse(error: OSError) -> None:
        raise type(error)(f"cannot read {error.filename}: {error.strerror}")

    def shown(names: list[str]) -> list[str]:
        return [name for name in names if not name.startswith(".") and name.lower() not in _CLUTTER]

    if str(source) != "-" and not os.path.exists(source):
        raise FileNotFoundError(f"there is no file or folder {str(source)!r}")
    if str(source) == "-" or not os.path.isdir(source):
        return [str(source)]
    found = []
    for folder, folders, names in os.walk(source, onerror=refuse):
        folders[:] = shown(folders)
        found += [os.path.join(folder, name) for name in shown(names)]
    return sorted(found, key=lambda path: Path(path).parts)


def _read(path: str, encoding: str | None) -> Iterator[str]:
    if path == "-" and sys.stdin is None:
        raise OSError("standard input is closed; name a file")
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb", buffering=0) as file:
            yield from _decode(file, _name(path), encoding)
    except OSError as error:
        raise type(error)(f"cannot read {_name(path)}: {error.strerror}") from error
    except UnicodeError as error:  # such as UTF-16 of unknown byte order
        raise ValueError(f"cannot read {_name(path)}: {error}") from error


def _decode(file: Any, name: str, encoding: str | None) -> Iterator[str]:
    buffered = io.BufferedReader(file)
    marked, mark = identify_sig_or_bom(buffered.peek(4))
    codec = (encoding or "utf-8") if mark.isascii() else marked  # UTF-7's mark is also ordinary text
    stream = io.TextIOWrapper(buffered, codec, errors="posenc.nul")
    line = 1
    try:
        while text := stream.read(CHUNK_BYTES):
            readable, nul, _ = text.partition("\0")
            line += readable.count("\n")
            if nul:
                fix = "name its encoding, as in encoding='cp1252' or encoding='utf-16-le'"
                fix = fix if mark.isascii() else "its byte order mark names that encoding, so save it again"
                raise ValueError(f"{name} is binary, or is not valid {codec} at line {line:,}; {fix}")
            if text := text.replace("\ufeff", ""):  # `cat` leaves the marks of the files that it joins
                yield text
    finally:
        stream.detach().detach()  # or they would close standard input

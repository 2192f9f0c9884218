"""Users' text: the one way to read it, and the one way to show it."""

import codecs
import io
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

CHUNK_BYTES = 2**20
# What file managers and archivers leave in a folder, and hide.
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx"}
_ONE_ENCODING = "save all the files as UTF-8, and leave encoding= out"


def read_chunks(sources: Sequence[str | Path], *, encoding: str | None = None) -> Iterator[str]:
    r"""Yield the text of files, folders or `"-"` (standard input), in pieces of about a million characters at most.

    Byte order marks are removed and every line end becomes `"\n"`. Each file starts on a new line. A folder stands for
    the files below it in order of name, less the hidden ones, the empty ones and pipes.

    Args:
        encoding: that of every file. Without it, each may be UTF-8, UTF-16 or UTF-32.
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


def escaped(text: object) -> str:
    """With control characters, and bytes that were not text, as escapes that no terminal or plot acts on."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], str(text))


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
    files = [path for path in found if os.path.isfile(path) or not os.path.exists(path)]  # a broken link is reported
    return sorted(files, key=lambda path: Path(path).parts)


def _read(path: str, encoding: str | None) -> Iterator[str]:
    if path == "-" and sys.stdin is None:
        raise OSError("standard input is closed; name a file")
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb", buffering=0) as file:
            yield from _decode(file, _name(path), encoding)
    except OSError as error:
        raise type(error)(f"cannot read {_name(path)}: {error.strerror}") from error
    except UnicodeError:
        raise _not_text(_name(path), encoding) from None


def _decode(file: Any, name: str, encoding: str | None) -> Iterator[str]:
    buffered = io.BufferedReader(file)
    stream = io.TextIOWrapper(buffered, encoding or json.detect_encoding(buffered.peek(4)))
    try:
        while text := stream.read(CHUNK_BYTES):
            if "\0" in text:
                raise _not_text(name, encoding)
            if encoding and _is_misread_utf_8(text, encoding):
                raise ValueError(f"{name} is UTF-8, and encoding={encoding!r} would garble it; {_ONE_ENCODING}")
            if text := text.replace("\ufeff", ""):  # `cat` leaves the marks of the files that it joins
                yield text
    finally:
        stream.detach().detach()  # or they would close standard input


def _is_misread_utf_8(text: str, encoding: str) -> bool:
    """An encoding such as cp1252 takes nearly any bytes, so it raises no error on "café" in UTF-8."""
    try:
        as_utf_8, _ = codecs.utf_8_decode(text.encode(encoding))
    except UnicodeError:
        return False
    return not as_utf_8.isascii() and as_utf_8.lstrip("\ufeff") != text.lstrip("\ufeff")


def _not_text(name: str, encoding: str | None) -> ValueError:
    if encoding:
        return ValueError(f"{name} is binary, or is not valid {encoding}; {_ONE_ENCODING}")
    return ValueError(f"{name} is binary, or is not Unicode text; name its encoding, as in encoding='cp1252'")

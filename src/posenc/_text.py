"""The one reader of text, for every command that takes some."""

import codecs
import io
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

CHUNK_BYTES = 2**20
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
# What file managers and archivers leave in a folder, and hide.
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx"}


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
        raise ValueError(f"unknown --encoding {encoding!r}; some usual ones are utf-8, cp1252 and utf-16-le") from None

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
    if path == "-":
        if sys.stdin is None:
            raise OSError("standard input is closed; name a file")
        yield from _decode(sys.stdin.buffer, _name(path), encoding)
        return
    try:
        with open(path, "rb") as file:
            yield from _decode(file, path, encoding)
    except OSError as error:
        raise type(error)(f"cannot read {path}: {error.strerror}") from error


def _decode(file: BinaryIO, name: str, encoding: str | None) -> Iterator[str]:
    binary = (
        f"{name} is binary, not text; give plain, uncompressed text, "
        "or pass --encoding utf-16-le if it is UTF-16 without a byte order mark"
    )
    data, line = file.read(CHUNK_BYTES), 1
    marked = next((codec for mark, codec in _MARKS.items() if data.startswith(mark)), None)
    codec = marked or encoding or "utf-8"
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(codec)(), translate=True)
    while True:
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeError as error:
            if b"\0" in data and not marked:
                raise ValueError(binary) from None
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].decode(codec, "replace").count("\n")
            fix = "its byte order mark says so, whatever --encoding does, so save it again"
            fix = fix if marked else "name its encoding, as in --encoding cp1252"
            raise ValueError(f"{name} is not valid {codec} at line {line:,}; {fix}") from None
        if "\0" in text:
            raise ValueError(binary)
        line += text.count("\n")
        if text := text.replace("\ufeff", ""):  # not only the first: `cat` leaves the marks of the files that it joins
            yield text
        if not data:
            return
        data = file.read(CHUNK_BYTES)

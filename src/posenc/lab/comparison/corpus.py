"""The text as bytes on disk, split into what is trained on and what is held out."""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from posenc import _files, _text
from posenc.lab.comparison.records import Settings, Text

TEXT_PER_HELD_OUT_BYTE = 10


class Corpus:
    """The text is cut into equal stripes, and each ends in one held-out passage, so that every part of it is scored.

    A passage is as long as the longest scored sequence, plus the byte that its last position predicts.
    """

    def __init__(self, file: IO[bytes], sources: Sequence[str | Path], sha256: str, settings: Settings) -> None:
        self._file, self._settings = file, settings
        size, longest = file.tell(), settings.lengths[-1]
        least = TEXT_PER_HELD_OUT_BYTE * (longest + 1)
        if size < least:
            raise ValueError(
                f"the text has {size:,} bytes, but length={settings.length} needs at least {least:,}; "
                "give more text or a shorter length"
            )
        count = min(size // least, settings.held_out // longest)
        edges = np.arange(count + 1, dtype=np.int64) * size // count
        self._firsts, passages = edges[:-1], edges[1:] - (longest + 1)
        self._room = np.cumsum([0, *(passages - self._firsts - settings.length)])  # the places to start before each
        self.held_out = self._read(passages, longest + 1)
        self.text = Text(tuple(map(str, sources)), sha256, size, count * longest)

    def batch(self, seed: int, step: int) -> Tensor:
        """`(batch_size, length + 1)` bytes, of which none is held out. They depend on the seed and the step alone."""
        draws = np.random.default_rng([seed, step]).integers(self._room[-1], size=self._settings.batch_size)
        stripes = np.searchsorted(self._room, draws, side="right") - 1
        return self._read(self._firsts[stripes] + draws - self._room[stripes], self._settings.length + 1)

    def _read(self, starts: Iterable[int], count: int) -> Tensor:
        rows = bytearray()
        for start in starts:
            self._file.seek(start)
            rows += self._file.read(count)
        return torch.frombuffer(rows, dtype=torch.uint8).view(-1, count).long()


@contextmanager
def open_corpus(
    sources: Sequence[str | Path], settings: Settings, *, encoding: str | None = None, scratch: Path | None = None
) -> Iterator[Corpus]:
    """Copy the text, as UTF-8, to a nameless file in `scratch`, so that its size costs disk and not memory."""
    if encoding is not None and not sources:
        raise ValueError(f"encoding={encoding!r} describes your files, but none was named")
    digest = hashlib.sha256()
    chunks = _text.read_chunks(sources, encoding=encoding) if sources else [python_text()]
    with (
        _files.naming_full_disk(f"a copy of the text in {scratch or tempfile.gettempdir()}"),
        tempfile.TemporaryFile(dir=scratch) as file,
    ):
        for data in map(str.encode, _ending_once(chunks)):
            digest.update(data)
            file.write(data)
        yield Corpus(file, sources, digest.hexdigest(), settings)


def python_text() -> str:
    """The topics of Python's `help`. Many quote others whole, so only the first copy of each paragraph is kept."""
    from pydoc_data.topics import topics

    paragraphs: dict[str, str] = {}
    for topic in topics.values():
        for paragraph in topic.split("\n\n"):
            paragraphs.setdefault(" ".join(paragraph.split()), paragraph.strip("\n"))
    return "\n\n".join(filter(None, paragraphs.values()))


def _ending_once(chunks: Iterable[str]) -> Iterator[str]:
    """The text with exactly one line end at its end: editors differ in that, and its size decides every batch."""
    owed = 0
    for chunk in chunks:
        if body := chunk.rstrip("\n"):
            for done in range(0, owed, _text.CHUNK_BYTES):
                yield "\n" * min(owed - done, _text.CHUNK_BYTES)
            yield body
            owed = 0
        owed += len(chunk) - len(body)
    yield "\n"

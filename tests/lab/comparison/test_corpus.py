import dataclasses
import hashlib
import tracemalloc
from pydoc_data.topics import topics

import pytest
import torch

from posenc import _text
from posenc.lab.comparison import Settings
from posenc.lab.comparison.corpus import Corpus, open_corpus, python_text


@pytest.mark.parametrize("size", [650, 1299, 1301, 4000])
def test_training_reads_every_byte_but_the_held_out_ones(tmp_path, tiny, monkeypatch, size):
    # Each byte is replaced by its place in the file.
    monkeypatch.setattr(
        Corpus, "_read", lambda self, starts, count: torch.tensor(starts)[:, None] + torch.arange(count)
    )
    (path := tmp_path / "a.txt").write_bytes(b"x" * (size - 1) + b"\n")
    with open_corpus([path], dataclasses.replace(tiny, batch_size=2**16)) as corpus:
        trained, held = set(corpus.batch(0, 0).unique().tolist()), corpus.held_out.flatten().tolist()
    assert sorted([*trained, *held]) == list(range(size))
    assert len(held) <= size / 10
    assert corpus.text.held_out == corpus.held_out[:, 1:].numel() <= tiny.held_out


def test_batches_are_the_text_and_depend_on_seed_and_step_alone(text, tiny):
    with open_corpus([text], tiny) as corpus:
        first, *others, again = (corpus.batch(*key) for key in [(0, 1), (1, 0), (0, 2), (1, 1), (0, 1)])
    assert first.shape == (5, 9)
    assert torch.equal(first, again)
    assert not any(torch.equal(first, other) for other in others)
    assert all(bytes(row) in text.read_bytes() for row in [*first.tolist(), *corpus.held_out.tolist()])


@pytest.mark.parametrize("ending", ["", "\n", "\n" * 20])
def test_the_hash_is_of_the_text_with_one_final_line_end(tmp_path, tiny, monkeypatch, ending):
    monkeypatch.setattr(_text, "CHUNK_BYTES", 7)
    body = ("\n" * 15).join(["été"] * 50)
    (path := tmp_path / "a.txt").write_bytes((body + ending).encode())
    with open_corpus([path], tiny) as corpus:
        assert corpus.text.sha256 == hashlib.sha256(f"{body}\n".encode()).hexdigest()


def test_a_short_text_is_told_how_much_is_needed(tmp_path, tiny):
    (path := tmp_path / "a.txt").write_bytes(b"x" * 648 + b"\n")
    with pytest.raises(ValueError, match="has 649 bytes, but length=8 needs at least 650"), open_corpus([path], tiny):
        pass


def test_memory_does_not_grow_with_the_text(tmp_path, tiny):
    (path := tmp_path / "a.txt").write_bytes(b"no line ever ends " * 2**21)
    tracemalloc.start()
    with open_corpus([path], tiny) as corpus:
        corpus.batch(0, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < corpus.text.size / 4


def test_pythons_text_has_every_paragraph_once():
    def paragraphs(text):
        return [" ".join(words) for words in map(str.split, text.split("\n\n")) if words]

    kept = paragraphs(python_text())
    assert sorted(kept) == sorted({one for topic in topics.values() for one in paragraphs(topic)})


def test_blank_lines_take_no_memory(tmp_path):
    (path := tmp_path / "blank.txt").write_bytes(b"a" + b"\n" * 40_000_000 + b"b")
    tracemalloc.start()
    try:
        with open_corpus([path], Settings(length=8, held_out=64)) as corpus:
            peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert corpus.text.size == 40_000_003
    assert peak < 15_000_000

import codecs
import gzip
import io
import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from posenc import _text

TEXT = "Ça va, naïve café?\n\nIt costs 5 € — “really”.\n"


def read(*sources, **options):
    return "".join(_text.read_chunks(sources, **options))


def saved(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_unicode_is_read_and_never_garbled_by_another_encoding(tmp_path, codec, line_end, mark):
    path = saved(tmp_path / "a.txt", (mark + TEXT.replace("\n", line_end)).encode(codec))
    assert read(path) == read(path, encoding=codec) == TEXT
    with pytest.raises(ValueError, match="a.txt is .*leave encoding= out"):
        read(path, encoding="latin-1")


def test_another_encoding_is_refused_until_it_is_named(tmp_path):
    for name, text in [("a.txt", TEXT), ("b.txt", "plain\n"), ("c.txt", "café")]:
        saved(tmp_path / name, text.encode("cp1252"))
    with pytest.raises(ValueError, match="a.txt is .*encoding='cp1252'"):
        read(tmp_path)
    assert read(tmp_path, encoding="cp1252") == TEXT + "plain\ncafé"


@pytest.mark.parametrize("size", [3, 5, 2**20])
def test_a_folder_of_two_encodings_is_refused(tmp_path, monkeypatch, size):
    monkeypatch.setattr(_text, "CHUNK_BYTES", size)
    saved(tmp_path / "a.txt", "café")
    saved(tmp_path / "b.txt", "café".encode("cp1252"))
    with pytest.raises(ValueError, match="a.txt is UTF-8, and encoding='cp1252' would garble it"):
        read(tmp_path, encoding="cp1252")


def test_a_pipe_in_a_folder_is_passed_over(tmp_path):
    os.mkfifo(tmp_path / "a.pipe")
    assert read(saved(tmp_path / "b.txt", TEXT).parent) == TEXT


@given(
    text=st.text("a\né€😀", max_size=30).map("x".__add__),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    codec=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    size=st.integers(4, 9),
)
def test_a_piece_may_end_inside_a_character_or_a_line_end(monkeypatch, text, line_end, codec, size):
    monkeypatch.setattr(_text, "CHUNK_BYTES", size)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.replace("\n", line_end).encode(codec))))
    chunks = list(_text.read_chunks(["-"]))
    assert "".join(chunks) == text
    assert all(0 < len(chunk) <= size + 1 for chunk in chunks)


def test_each_file_starts_on_a_new_line(tmp_path):
    paths = [saved(tmp_path / name, text) for name, text in [("c", "one"), ("b", "two\r"), ("a", "three")]]
    assert read(*paths) == "one\ntwo\nthree"


def test_marks_left_by_joining_files_are_removed(tmp_path):
    assert read(saved(tmp_path / "a.txt", 2 * TEXT.encode("utf-8-sig"))) == 2 * TEXT


def test_a_folder_is_its_visible_files_in_order_of_name(tmp_path):
    files = {"c.txt": "3\n", "b/z.md": "2\n", "a.txt": "1\n", "empty.txt": ""}
    for name, data in (files | dict.fromkeys([".DS_Store", ".git/index", "b/Thumbs.db"], b"\0\1")).items():
        saved(tmp_path / name, data)
    assert read(tmp_path) == "1\n2\n3\n"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8, "is empty"),
        (b" \r\n\t\n", "is empty"),
        (gzip.compress(TEXT.encode(), mtime=0), "is binary"),
        (b"plain, then\0", "is binary"),
        (b"one\ntwo\ncaf\xe9 au lait\n", "is binary, or is not Unicode text; .*encoding="),
        ("cut short: €".encode()[:-1], "is binary, or is not Unicode text"),
        ("one\ntwo".encode("utf-16")[:-1], "is binary, or is not Unicode text"),
    ],
)
@pytest.mark.parametrize("size", [6, 2**20])
def test_what_is_not_text_is_refused_by_name(tmp_path, monkeypatch, data, message, size):
    monkeypatch.setattr(_text, "CHUNK_BYTES", size)
    with pytest.raises(ValueError, match=f"bad.txt {message}"):
        read(saved(tmp_path / "good.txt", TEXT), saved(tmp_path / "bad.txt", data))


def test_a_missing_file_is_reported_before_any_is_read(tmp_path):
    chunks = _text.read_chunks([saved(tmp_path / "a.txt", TEXT), tmp_path / "typo.txt"])
    with pytest.raises(FileNotFoundError, match="no file or folder .*typo.txt"):
        next(chunks)


def test_wrong_arguments(tmp_path):
    for encoding in ("klingon", "base64"):
        with pytest.raises(ValueError, match=f"unknown encoding='{encoding}'"):
            read(tmp_path, encoding=encoding)
    with pytest.raises(ValueError, match="is empty"):
        read(tmp_path)
    with pytest.raises(ValueError, match="only once"):
        read("-", "-")
    with pytest.raises(ValueError, match="no text to read"):
        read()
    with pytest.raises(TypeError, match="must be a list"):
        next(_text.read_chunks("a.txt"))

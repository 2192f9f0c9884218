"""The explorer: one HTML page that explains position encodings, with things to play with."""

from posenc.lab.explorer.page import MAX_CHARACTERS, MAX_WORDS, SENTENCE, render, write

__all__ = ["MAX_CHARACTERS", "MAX_WORDS", "SENTENCE", "render", "write"]

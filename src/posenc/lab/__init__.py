"""A small Transformer, and experiments on it. They return records and print nothing."""

from posenc.lab.comparison import compare
from posenc.lab.exercise import check_sinusoid
from posenc.lab.explanation import explain
from posenc.lab.order import reordered, who_did_it, word_shifts
from posenc.lab.table_files import write_table
from posenc.lab.transformer import Cache, Transformer

__all__ = [
    "Cache",
    "Transformer",
    "check_sinusoid",
    "compare",
    "explain",
    "reordered",
    "who_did_it",
    "word_shifts",
    "write_table",
]

"""Which scheme suits a text: one small language model trained with each, and scored beyond its training length."""

from posenc.lab.comparison.experiment import compare
from posenc.lab.comparison.records import Comparison, Run, Score, Settings

__all__ = ["Comparison", "Run", "Score", "Settings", "compare"]

"""A small Transformer, and experiments on it. They return records and print nothing."""

from posenc.lab.transformer import Cache, Transformer

__all__ = ["Cache", "Transformer"]

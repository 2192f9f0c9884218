"""Pictures of encodings. Each function draws on `ax` if one is given, and returns the matplotlib figure."""

from posenc.plot._canvas import save

__all__ = ["save"]

"""Pictures of encodings. Each function draws on `ax` if one is given, and returns the matplotlib figure.

A plot of two panels takes two axes, or one for its first panel alone.
"""

from posenc.plot._canvas import save
from posenc.plot.grids import patch_similarity
from posenc.plot.growth import bounds
from posenc.plot.relative import biases, scores, wavelengths
from posenc.plot.tables import heatmap, similarity, waves

__all__ = ["biases", "bounds", "heatmap", "patch_similarity", "save", "scores", "similarity", "wavelengths", "waves"]

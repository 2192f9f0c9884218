"""Regenerate the pictures that need no model or training run: `make pictures`."""

from pathlib import Path

from posenc import plot
from posenc.plot.gallery import draw

if __name__ == "__main__":
    for kind in ("heatmap", "waves", "similarity", "bounds", "wavelengths", "scores", "biases", "patches"):
        plot.save(draw(kind), Path(__file__).parent / "images" / f"{kind}.png", overwrite=True)

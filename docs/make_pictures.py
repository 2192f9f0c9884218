"""Regenerate the pictures that need no model or training run: `make pictures`."""

import tempfile
from pathlib import Path

from posenc import plot
from posenc.lab import explorer
from posenc.plot.gallery import draw
from tests.browsers import Browsers

IMAGES = Path(__file__).parent / "images"


def photograph_explorer() -> None:
    with tempfile.TemporaryDirectory() as folder, Browsers() as browsers:
        path = Path(folder) / "page.html"
        explorer.write(path)
        page = browsers.new_page(height=1200)
        page.goto(path.as_uri() + "#reach=64")
        page.locator("#trained figure").screenshot(path=IMAGES / "explorer.png")


if __name__ == "__main__":
    for kind in ("heatmap", "waves", "similarity", "bounds", "wavelengths", "scores", "biases", "patches"):
        plot.save(draw(kind), IMAGES / f"{kind}.png", overwrite=True)
    photograph_explorer()

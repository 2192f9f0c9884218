"""Pictures of encodings on two axes."""

from collections.abc import Sequence

import torch
from torch import Tensor

import posenc
from posenc import _checks
from posenc.functional.grids import grid_shape
from posenc.plot._canvas import Axes, Figure, figure_of, panels, show_signed, spread

Grid = posenc.SinusoidalGrid | posenc.LearnedGrid | posenc.MultiAxisRotary


def patch_similarity(
    encoding: Grid, shape: Sequence[int] | None = None, *, patch: Sequence[int] | None = None, ax: Axes | None = None
) -> Figure:
    """The cosine similarity of one patch's vector to that of every other, as in the ViT paper.

    Args:
        shape: `(height, width)`; by default that of a `LearnedGrid`, or 14 by 14. With more axes, the others are at 0.
        patch: `(row, column)`; by default the centre.

    Examples:
        >>> patch_similarity(posenc.SinusoidalGrid(64), (4, 6)).axes[0].get_title()
        'Similarity to the patch at row 2, column 3'
    """
    if not isinstance(encoding, Grid):
        raise TypeError(
            f"{type(encoding).__name__} is not on a grid; use SinusoidalGrid, LearnedGrid or MultiAxisRotary"
        )
    shape = grid_shape(shape or getattr(encoding, "shape", (14, 14))[-2:], 2)
    patch = grid_shape(patch or (shape[0] // 2, shape[1] // 2), 2, least=0)
    for name, index, size in zip(("row", "column"), patch, shape, strict=True):
        _checks.integer(f"the {name} of patch", index, 0, size - 1)

    @torch.no_grad()
    def vectors(cells: Tensor) -> Tensor:
        if getattr(encoding, "normalize", False):
            cells = (cells + 1) / torch.tensor(shape) * 2 * torch.pi
        cells = torch.nn.functional.pad(cells, (encoding.axes - 2, 0))
        if isinstance(encoding, posenc.MultiAxisRotary):
            return torch.cat(encoding.cos_sin(cells), -1)
        return encoding.encode(cells).cpu().float()

    (axes,) = panels(ax)
    (rows, row_note), (columns, column_note) = spread(shape[0], 128), spread(shape[1], 128)
    chosen = vectors(torch.tensor([patch]))
    cosines = [torch.cosine_similarity(vectors(torch.cartesian_prod(row, columns)), chosen) for row in rows.split(1)]
    show_signed(axes, torch.stack(cosines), rows, columns, "cosine similarity")
    axes.plot(patch[1], patch[0], "+", color="white")
    axes.set(xlabel="column" + column_note, ylabel="row" + row_note, aspect="equal")
    axes.set_title(f"Similarity to the patch at row {patch[0]}, column {patch[1]}")
    return figure_of(axes)

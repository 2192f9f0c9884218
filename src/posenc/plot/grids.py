"""The numbers behind the charts of an encoding on two axes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import posenc
from posenc import checks
from posenc.functional.grids import grid_shape
from posenc.plot.charts import Chart, Heatmap, sample
from posenc.plot.tables import vectors_at


def patch_similarity(encoding: Any, shape: Sequence[int] | None, patch: Sequence[int] | None = None) -> list[Chart]:
    if not isinstance(encoding, posenc.Encoding) or (encoding.axes or 0) < 2:
        raise TypeError(f"{type(encoding).__name__} is not on a grid; use one such as SinusoidalGrid")
    shape = grid_shape(shape or patch_shape(encoding), 2)
    patch = grid_shape(patch or (shape[0] // 2, shape[1] // 2), 2, least=0)
    for name, index, size in zip(("row", "column"), patch, shape, strict=True):
        checks.integer(f"the {name} of patch", index, 0, size - 1)

    vectors = partial(patch_vectors, encoding, shape)
    rows, row_step, row_note = sample(shape[0], 128)
    columns, column_step, column_note = sample(shape[1], 128)
    chosen = vectors(torch.tensor([patch]))
    cosines = [torch.cosine_similarity(vectors(torch.cartesian_prod(row, columns)), chosen) for row in rows.split(1)]
    labels = f"Similarity to the patch at row {patch[0]}, column {patch[1]}", "column" + column_note, "row" + row_note
    return [Heatmap(*labels, torch.stack(cosines), "cosine similarity", (row_step, column_step), patch)]


def patch_shape(encoding: posenc.Encoding) -> tuple[int, ...]:
    """Its own rows and columns, or else those of ViT."""
    return tuple(getattr(encoding, "shape", (14, 14))[-2:])


def patch_vectors(encoding: posenc.Encoding, shape: Sequence[int], cells: Tensor) -> Tensor:
    """At each `(row, column)` of `cells`, with any other axes at 0."""
    if getattr(encoding, "normalize", False):
        cells = (cells + 1) / torch.tensor(shape) * 2 * torch.pi
    return vectors_at(encoding, torch.nn.functional.pad(cells, ((encoding.axes or 2) - 2, 0)))


def mean_bias(encoding: posenc.GridBiasBase) -> Tensor:
    """The mean over the heads, by offset in rows and in columns. The offset (0, 0) is in the middle."""
    rows, columns = (2 * side - 1 for side in encoding.shape)
    return encoding.table().detach()[: rows * columns].float().mean(1).view(rows, columns)

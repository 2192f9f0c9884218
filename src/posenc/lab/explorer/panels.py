"""An encoding, reduced to the few pictures that the page draws of it."""

import base64
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import posenc
from posenc.plot.charts import sample
from posenc.plot.grids import mean_bias, patch_shape, patch_vectors
from posenc.plot.tables import vectors_at

#: JSON for `scripts/real.js`. Its `kind` says how it is drawn, and panels of one kind share their `cursor`.
Panel = dict[str, Any]

CHANNELS = 32
COLUMNS = 1152
SIMILAR_POSITIONS = 128
PATCHES_A_SIDE = 14
#: How far a picture goes, as a multiple of the length at which something ends.
PAST_THE_END = 1.125
_UNKNOWN_LENGTH = 512
_FURTHEST = 2**15  # so that ALiBi's bias fits in float16


def packed(values: Tensor) -> str:
    """As float16 in base64, which `scripts/data.js` reads."""
    return base64.b64encode(values.half().contiguous().numpy().astype("<f2").tobytes()).decode()


@torch.no_grad()
def panels(encoding: posenc.Encoding, length: int | None, trained_length: int | None) -> list[Panel]:
    """The list is empty for an encoding that has no table, wavelengths or bias."""
    if isinstance(encoding, posenc.CappedRotary):
        encoding = encoding.rotary
    if isinstance(encoding, posenc.RotaryBase):
        return [_rotary(encoding, trained_length)]
    if isinstance(encoding, posenc.TransformerXL):
        return [_wavelengths(posenc.Sinusoidal(encoding.dim).frequencies(), trained_length)]
    if isinstance(encoding, posenc.RelativeBias):
        return [_bias(encoding, trained_length)]
    if isinstance(encoding, posenc.GridBiasBase) and len(encoding.shape) == 2:
        return [_grid_bias(encoding)]
    if isinstance(encoding, posenc.Additive) and (encoding.axes or 0) > 1:
        return [_patches(encoding)]
    if isinstance(encoding, posenc.Additive) and not encoding.axes:
        return _tables(encoding, length or _UNKNOWN_LENGTH, trained_length)
    return [_weight(name, weight) for name, weight in encoding.named_parameters() if weight.ndim == 2][:1]


def _rotary(rotary: posenc.RotaryBase, trained_length: int | None) -> Panel:
    """A scaling rule changed the wavelengths since the trained length was set, so those before it are shown too."""
    speeds = torch.atleast_2d(rotary.frequencies()).norm(dim=0)
    panel = _wavelengths(speeds, trained_length)
    if isinstance(rotary, (posenc.Rotary, posenc.MultiAxisRotary)) and rotary.scaling is not None:
        unscaled = posenc.Sinusoidal(rotary.rotary_dim, base=rotary.base).frequencies()
        if not torch.allclose(unscaled[speeds > 0], speeds[speeds > 0]):
            panel["unscaled"] = (math.tau / unscaled).tolist()
    return panel


def _wavelengths(speeds: Tensor, end: int | None) -> Panel:
    wavelengths = [math.tau / speed if speed else None for speed in speeds.tolist()]
    title = "The wavelength of each pair"
    return {"kind": "wavelengths", "title": title, "cursor": (0, 0), "wavelengths": wavelengths, "end": end}


def _bias(encoding: posenc.RelativeBias, trained_length: int | None) -> Panel:
    reach = getattr(encoding, "max_distance", trained_length or _UNKNOWN_LENGTH)
    back, step, _ = sample(min(math.ceil(PAST_THE_END * reach), _FURTHEST) + 1, COLUMNS // 2)
    distances = torch.cat((-back.flip(0), back[1:])) if getattr(encoding, "bidirectional", False) else -back.flip(0)
    values = encoding.at(distances, torch.float32)
    near = values[:, distances.abs() <= back[-1] / 2]  # T5's last bucket may lie far outside the others
    panel = _matrix("rows", "Each head's bias. Choose a head.", values, "bias") | {"limits": _limits(near)}
    x = _axis("key offset", int(distances[0]), step)
    return panel | {"x": x, "y": _axis("head"), "cursor": (0, len(back) - 2), "end": -(trained_length or 0) or None}


def _grid_bias(encoding: posenc.GridBiasBase) -> Panel:
    offsets = mean_bias(encoding)
    rows, columns = offsets.shape
    (down, row_step, _), (across, column_step, _) = (sample(count, SIMILAR_POSITIONS) for count in offsets.shape)
    return _matrix("matrix", "The bias, as the mean of the heads", offsets[down][:, across], "bias") | {
        "x": _axis("offset in columns", -(columns // 2), column_step),
        "y": _axis("offset in rows", -(rows // 2), row_step),
        "cursor": (len(down) // 2, len(across) // 2),
    }


def _patches(encoding: posenc.Encoding) -> Panel:
    shape = patch_shape(encoding)
    (rows, row_step, _), (columns, column_step, _) = (sample(side, PATCHES_A_SIDE) for side in shape)
    vectors = patch_vectors(encoding, shape, torch.cartesian_prod(rows, columns))
    return _similarity("patches", "How alike each patch is to the one that you choose", vectors) | {
        "x": _axis("column", step=column_step),
        "y": _axis("row", step=row_step),
        "grid": (len(rows), len(columns)),
        "cursor": (len(rows) // 3, 2 * len(columns) // 3),
    }


def _tables(encoding: posenc.Additive, length: int, trained_length: int | None) -> list[Panel]:
    """A learned table has the sinusoid beside it, which goes on where the table ends."""
    sources = {"The table": encoding}
    if isinstance(encoding, posenc.Learned):
        sources["The sinusoid"] = posenc.Sinusoidal(encoding.dim + encoding.dim % 2)
    positions, step, _ = sample(math.ceil(PAST_THE_END * length), COLUMNS)
    compared, compared_step, _ = sample(length, SIMILAR_POSITIONS)
    waves: list[Panel] = []
    similarities: list[Panel] = []
    for name, source in sources.items():
        if isinstance(source, posenc.Learned):
            table = vectors_at(source, positions[positions < source.max_length]).T
            channels = table.var(1, correction=0).topk(min(CHANNELS, len(table))).indices.sort().values
            title = f"{name}: its {len(channels)} most varied channels"
        else:
            table = vectors_at(source, positions).T
            channels = sample(len(table), CHANNELS)[0]
            title = f"{name}: {len(channels)} of its channels"
        waves.append(
            _matrix("rows", title, table[channels], "value")
            | {"x": _axis("position", step=step), "y": _axis("channel", names=channels.tolist())}
            | {"columns": len(positions), "cursor": (len(channels) // 2, len(positions) // 4), "end": trained_length}
        )
        similarities.append(
            _similarity("matrix", f"{name}: how alike two positions are", vectors_at(source, compared))
            | {"x": _axis("position", step=compared_step), "y": _axis("position", step=compared_step)}
            | {"cursor": (len(compared) // 2, len(compared) // 4)}
        )
    shared = min(panel["limits"] for panel in similarities)
    return waves + [panel | {"limits": shared} for panel in similarities]


def _weight(name: str, weight: Tensor) -> Panel:
    (rows, row_step, _), (columns, column_step, _) = (sample(count, SIMILAR_POSITIONS) for count in weight.shape)
    return _matrix("matrix", f"The table “{name}”", weight[rows][:, columns], "value") | {
        "x": _axis("column", step=column_step),
        "y": _axis("row", step=row_step),
        "cursor": (0, 0),
    }


def _similarity(kind: str, title: str, vectors: Tensor) -> Panel:
    directions = torch.nn.functional.normalize(vectors, dim=1)
    panel = _matrix(kind, title, directions @ directions.T, "similarity")
    return panel | {"limits": [panel["limits"][0], 1]}


def _axis(label: str, first: int = 0, step: int = 1, names: Sequence[int] | None = None) -> dict[str, Any]:
    return {"label": label, "first": first, "step": step, "names": names}


def _matrix(kind: str, title: str, values: Tensor, quantity: str) -> Panel:
    if not values.half().isfinite().all():
        raise ValueError("its weights hold NaN, or numbers beyond 65,504")
    described = {"kind": kind, "title": title, "quantity": quantity, "limits": _limits(values)}
    return described | {"shape": tuple(values.shape), "values": packed(values)}


def _limits(values: Tensor) -> list[float]:
    """The colours end a little short at either end, or a trained table's few huge entries would bleach the rest."""
    return [float(f"{limit:.2g}") for limit in np.quantile(values.float().numpy(), (0.002, 0.998))]

"""Pictures of what `inspect` and `evaluate` return. Importing this needs matplotlib."""

import math
from typing import TYPE_CHECKING

from posenc import plot
from posenc.encodings import LearnedGrid, RelativeBias, Rotary, Sinusoidal
from posenc.plot._canvas import COLORS, figure_of, panels
from posenc.pretrained.evaluation import SLIDING, UNCHANGED, Evaluation
from posenc.pretrained.inspection import Inspection
from posenc.pretrained.methods import SCALINGS

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

#: A method has the same colour in every picture; those of tables share the first ones.
_COLORS = dict(zip(SCALINGS, COLORS, strict=False)) | {"interpolate": COLORS[1], "append": COLORS[3]}
_BASELINES = {SLIDING: {"color": "black", "linestyle": "--"}, UNCHANGED: {"color": COLORS[-1], "linewidth": 3}}


def encodings(found: Inspection) -> "Figure":
    """A panel for each of a model's encodings.

    Examples:
        >>> from posenc.pretrained import inspect
        >>> plot.save(encodings(inspect("openai/whisper-tiny")), "whisper.png")  # doctest: +SKIP
    """
    axes = panels(None, len(found.parts))
    for part, ax in zip(found.parts, axes, strict=True):
        encoding = part.encoding
        if any(weight.is_meta for weight in encoding.parameters()):
            raise ValueError(f"{found.model} has no safetensors weights, so there is no table to draw")
        if isinstance(encoding, Rotary):
            plot.wavelengths(encoding, trained_length=part.trained_length, ax=ax)
        elif isinstance(encoding, RelativeBias):
            plot.biases(encoding, ax=ax)
        elif isinstance(encoding, LearnedGrid):
            plot.patch_similarity(encoding, ax=ax)
        else:
            plot.heatmap(encoding.table(part.length or 1) if isinstance(encoding, Sinusoidal) else encoding, ax=ax)
        ax.set_title(f"{part.name}: {part.scheme}" if part.name else part.scheme)
    figure = figure_of(axes[0])
    figure.suptitle(_printable(found.model), parse_math=False)
    return figure


def losses(found: Evaluation, *, ax: "Axes | None" = None) -> "Figure":
    """Loss against position, a line for each method.

    Examples:
        >>> from posenc.pretrained import evaluate
        >>> found = evaluate("distilbert/distilgpt2", "And so on. " * 99, length=256)  # doctest: +SKIP
        >>> plot.save(losses(found), "loss.png")  # doctest: +SKIP
    """
    (ax,) = panels(ax)
    middles = [(first + end) / 2 for first, end in found.steps]
    for score in found.scores:
        style = _BASELINES.get(score.method, {"color": _COLORS.get(score.method, COLORS[5])})
        curve = [math.nan if loss is None else loss for loss in score.curve]
        layer = {UNCHANGED: 1, SLIDING: 3}.get(score.method, 2)  # they coincide inside the original length
        ax.plot(middles, curve, label=score.method, zorder=layer, **style)  # type: ignore[arg-type]
    if found.original_length < found.length:
        ax.axvspan(0, found.original_length, color="0.93", zorder=0, label="original length")
    ax.set(xlabel="position", ylabel="loss (nats per token)", xlim=(0, found.length))
    ax.set_title(_printable(found.model), parse_math=False)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure_of(ax)


def _printable(name: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in name)

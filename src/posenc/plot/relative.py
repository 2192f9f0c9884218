"""Pictures of the schemes that act inside attention."""

import math
from collections.abc import Mapping

import torch

import posenc
from posenc import _checks
from posenc.plot._canvas import COLORS, Axes, Figure, figure_of, panels, shades, spread

#: One `Rotary`, or several by the names to show in the legend.
Rotaries = posenc.Rotary | Mapping[str, posenc.Rotary]


def wavelengths(
    ropes: Rotaries, *, trained_length: int | None = None, length: int | None = None, ax: Axes | None = None
) -> Figure:
    """The wavelength of each pair, against the trained length. A pair above that line never made a full turn.

    Args:
        trained_length: by default the `original_length` of a rule that has one.
        length: the sequence length for rules that depend on it; by default `factor · original_length`.

    Examples:
        >>> wavelengths(posenc.Rotary(64), trained_length=2048).axes[0].get_yscale()
        'log'
    """
    (axes,) = panels(ax)
    for n, (name, rope) in enumerate(_named(ropes).items()):
        original = getattr(rope.scaling, "original_length", None)
        trained_length = trained_length or original
        reach = length or math.ceil((original or 0) * (getattr(rope.scaling, "factor", None) or 2))
        periods = math.tau / rope.frequencies(reach).abs()  # infinite, and so not drawn, for a pair that stands still
        axes.plot(periods, marker="o", markersize=2.5, color=COLORS[n % len(COLORS)], label=name)
    if trained_length is not None:
        _checks.integer("trained_length", trained_length, 1)
        axes.axhline(trained_length, color="gray", linestyle="--", label=f"trained length, {trained_length:,}")
    axes.set(xlabel="pair", ylabel="wavelength in tokens", yscale="log", title="Tokens for one full turn of each pair")
    axes.legend()
    return figure_of(axes)


def scores(ropes: Rotaries, length: int = 2048, *, ax: Axes | None = None) -> Figure:
    """The score of a query with an identical key, against their distance, as a share of the score without rotation."""
    (axes,) = panels(ax)
    distances, note = spread(_checks.integer("length", length, 1, 2**32), 2048)
    for n, (name, rope) in enumerate(_named(ropes).items()):
        # Averaged over directions of the vector, each pair gives its cosine and each channel left alone gives 1.
        turned = 2 * rope.attention_factor * rope.cos_sin(distances, length=length)[0].sum(1)
        share = (turned + rope.head_dim - rope.rotary_dim) / rope.head_dim
        axes.plot(distances, share, color=COLORS[n % len(COLORS)], linewidth=1, label=name)
    axes.set(xlabel="distance" + note, ylabel="share of the unrotated score", title="A query against its own copy")
    axes.legend()
    return figure_of(axes)


def biases(encoding: posenc.RelativeBias, length: int = 200, *, ax: Axes | None = None) -> Figure:
    """Each head's bias against the distance from query to key, out to `length` on both sides."""
    if not isinstance(encoding, posenc.RelativeBias):
        raise TypeError(f"{type(encoding).__name__} adds no bias to attention; use ALiBi or T5Bias")
    (axes,) = panels(ax)
    ahead, note = spread(_checks.integer("length", length, 1, 2**32), 1024)
    distances = torch.cat((-ahead[1:].flip(0), ahead))
    with torch.no_grad():
        lines = encoding.at(distances.to(next(encoding.parameters(), distances).device), torch.float32).cpu()
    heads, _ = spread(len(lines), 16)
    for head, color in zip(heads.tolist(), shades(len(heads)), strict=True):
        axes.plot(distances, lines[head], color=color, label=f"head {head}")
    axes.set(xlabel="key position − query position" + note, ylabel="added to the score", title=type(encoding).__name__)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small")
    return figure_of(axes)


def _named(ropes: Rotaries) -> Mapping[str, posenc.Rotary]:
    named = ropes if isinstance(ropes, Mapping) else {"": ropes}
    if not named or not all(isinstance(rope, posenc.Rotary) for rope in named.values()):
        raise TypeError(f"this plot takes a Rotary, or a dict of them by name, but got {ropes!r}")
    return {name or (type(r.scaling).__name__ if r.scaling else "unscaled"): r for name, r in named.items()}

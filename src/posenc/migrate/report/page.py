"""An audit as HTML for a notebook, with each layer's scores by distance beside what they should be."""

import html
from typing import TYPE_CHECKING

from torch import Tensor

from posenc.migrate.report.text import CODE, sections, summary

if TYPE_CHECKING:
    from posenc.migrate.report.result import Audit, Layer

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 330, 190, 46, 24, 38
_COLOURS = "#0072b2", "#d55e00", "#009e73"
_CAPTION = "One query and one key, moved along the sequence. Where only distance counts, the three lines are one."


def as_html(audit: "Audit") -> str:
    parts = []
    for title, rows, layer in sections(audit):
        cells = [
            (label, f"<code>{html.escape(text)}</code>" if label == CODE else html.escape(text)) for label, text in rows
        ]
        table = "".join(f'<tr><th>{label}</th><td style="text-align:left">{text}</td></tr>' for label, text in cells)
        parts.append(f"<p><b>{html.escape(title)}</b></p><table>{table}</table>{_figure(layer) if layer else ''}")
    return f'<div class="tex2jax_ignore">{"".join(parts)}<p>{html.escape(summary(audit))}</p></div>'


def _figure(layer: "Layer") -> str:
    if layer.scores is None or (layer.kind == "none" and not layer.problems):
        return ""
    panels = {"As it is": layer.scores} | ({} if layer.expected is None else {"As it should be": layer.expected})
    values = [float(value) for scores in panels.values() for value in scores[scores.isfinite()].aminmax()]
    charts = "".join(_chart(title, scores, min(values), max(values)) for title, scores in panels.items())
    return f'<figure style="margin:0">{charts}<figcaption>{_CAPTION}</figcaption></figure>'


def _chart(title: str, scores: Tensor, low: float, high: float) -> str:
    length = len(scores)
    first, last = 1 - length, length // 2 if scores[0, 1:].isfinite().any() else 0

    def x_of(distance: int) -> float:
        return _LEFT + (_WIDTH - _LEFT - 10) * (distance - first) / (last - first)

    def y_of(score: float) -> float:
        return _HEIGHT - _BOTTOM - (_HEIGHT - _BOTTOM - _TOP) * (score - low) / (high - low or 1)

    marks = [_label(_LEFT, 14, title, "start"), _label(_WIDTH / 2, _HEIGHT - 16, "key's position minus query's")]
    marks += [
        _label(x_of(distance), _HEIGHT - _BOTTOM + 12, str(distance)) for distance in dict.fromkeys((first, 0, last))
    ]
    marks += [_label(_LEFT - 4, y_of(score) + 4, f"{score:.3g}", "end") for score in (low, high)]
    marks.append(f'<path d="M{_LEFT} {_TOP}V{_HEIGHT - _BOTTOM}H{_WIDTH - 10}" fill="none" stroke="currentColor"/>')
    for index, (query, colour) in enumerate(zip((length - 1, 3 * length // 4, length // 2), _COLOURS, strict=True)):
        seen = scores[query].isfinite().nonzero()[:, 0].tolist()
        points = " ".join(f"{x_of(key - query):.1f},{y_of(float(scores[query, key])):.1f}" for key in seen)
        marks.append(
            f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="{5 - 1.8 * index:.1f}"/>'
        )
        marks.append(_label(_LEFT + 90 * index, _HEIGHT - 2, f"query at {query}", "start", colour))
    size = f'width="{_WIDTH}" height="{_HEIGHT}"'
    return f'<svg {size} role="img" aria-label="{title}: scores by distance" font-size="11">{"".join(marks)}</svg>'


def _label(x: float, y: float, text: str, anchor: str = "middle", colour: str = "currentColor") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}">{text}</text>'

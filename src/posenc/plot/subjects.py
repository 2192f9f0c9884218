"""The charts that suit a thing, whatever it is: an encoding, a table, or what an audit found."""

import dataclasses
from typing import Any

import torch

import posenc
from posenc.migrate import Audit, Finding, Replacement
from posenc.plot import grids, growth, relative, tables
from posenc.plot.charts import COLORS, Chart, Heatmap, Line, LineChart, sample

_TOKENS = 32


def charts(thing: Any) -> list[Chart]:
    if isinstance(thing, Audit):
        drawable = [finding for finding in thing.findings if finding.sample is not None]
        schemes = {repr(layer.encoding): layer.encoding for layer in thing.layers if layer.encoding is not None}
        if not drawable and not schemes:
            raise ValueError("the audit found no table or encoding to draw; print it to read what it did find")
        found = [chart for finding in drawable for chart in _of_finding(finding)]
        return found or [chart for scheme in schemes.values() for chart in charts(scheme)]
    if isinstance(thing, Finding):
        return _of_finding(thing)
    if isinstance(thing, Replacement):
        return charts(thing.sinusoid)
    if isinstance(thing, posenc.Compose) and len(thing.parts):
        return [chart for part in thing.parts for chart in charts(part)]
    if not isinstance(thing, posenc.Encoding):
        return _of_vectors(thing)
    if isinstance(thing, (posenc.GridBiasBase, posenc.DecomposedBias)):
        return [_on_grid(thing)]
    if (thing.axes or 0) > 1:
        return grids.patch_similarity(thing, None)
    if isinstance(thing, posenc.IndexColumn):
        return growth.bounds(None, 100_000, 64)
    if isinstance(thing, posenc.Additive) and not thing.axes:
        return _of_vectors(thing)
    if isinstance(thing, posenc.RotaryBase) and not thing.axes:
        return relative.wavelengths(thing, None) + relative.scores(thing, 2048)
    if isinstance(thing, posenc.CappedRotary):
        return [_capped(thing), *relative.wavelengths(thing.rotary, None)]
    if isinstance(thing, posenc.RelativeBias):
        return [*relative.biases(thing), _attention(thing)]
    return [_attention(thing)]


def _capped(encoding: posenc.CappedRotary) -> LineChart:
    last = torch.tensor([8 * encoding.window], device="cpu")
    distances = sample(int(last) + 1, 1024)[0]
    lines = [
        Line(type(encoding).__name__, distances, -encoding.distances(last, last - distances)[0], COLORS[0]),
        Line("plain rotary", distances, distances, COLORS[-1], dashed=True),
    ]
    return LineChart("The distance that the rotation sees", "distance in tokens", "in positions", lines)


def _of_vectors(source: tables.Source) -> list[Chart]:
    return tables.heatmap(source) + tables.similarity(source, None)[1:]


@torch.no_grad()
def _attention(encoding: posenc.Encoding) -> Heatmap:
    """What any scheme does, seen through its three hooks."""
    heads, head_dim = getattr(encoding, "num_heads", 1), getattr(encoding, "head_dim", None)
    dim = getattr(encoding, "dim", None) or heads * (head_dim or 16)
    device = encoding.default_device
    positions = torch.arange(_TOKENS, device=device)[:, None] if encoding.axes else None
    x = encoding.embed(torch.ones(1, _TOKENS, dim, device=device), positions)
    q = x[:, None, :, :head_dim].expand(-1, heads, -1, -1)
    one_hot = torch.eye(_TOKENS, device=device).expand(1, heads, -1, -1)
    weights = encoding.attend(*encoding.rotate(q, q, positions), one_hot, positions)[0].mean(0)
    title = "Attention among identical tokens" + ", mean of heads" * (heads > 1)
    return Heatmap(title, "key position", "query position", weights.cpu(), "weight")


@torch.no_grad()
def _on_grid(encoding: posenc.GridBiasBase | posenc.DecomposedBias) -> Heatmap:
    """Where the middle patch looks, when all patches are alike."""
    cells = posenc.positions.grid(*encoding.shape, device=next(encoding.parameters()).device)
    prefix, middle = getattr(encoding, "prefix_tokens", 0), cells[-1:] // 2
    k = torch.ones(1, getattr(encoding, "num_heads", 1), prefix + len(cells), getattr(encoding, "head_dim", 1))
    k = k.to(cells.device)
    one_hot = torch.eye(k.shape[2], device=k.device).expand(*k.shape[:2], -1, -1)
    weights = encoding.attend(k[:, :, :1], k, one_hot, q_positions=middle)[0, :, 0, prefix:].mean(0)
    title = f"Attention from patch {tuple(middle[0].tolist())}" + ", mean of heads" * (k.shape[1] > 1)
    return Heatmap(title, "column", "row", weights.view(-1, encoding.shape[-1]).cpu(), "weight")


def _of_finding(finding: Finding) -> list[Chart]:
    name = finding.path or "the model"
    if finding.sample is None:
        raise ValueError(f"the audit could not read a table from {name}; print the audit to see why")
    if not isinstance(finding.sample, torch.Tensor) or finding.convention is None:
        return [dataclasses.replace(chart, title=f"{name}: {chart.title}") for chart in charts(finding.sample)]

    table, convention = finding.sample, dataclasses.asdict(finding.convention)
    if {"wrong_axis", "constant"} & set(finding.problems):
        table = table[:1].expand_as(table)  # what the tokens of the first text all get
    options = {option: convention[option] for option in ("dim", "base", "layout", "freq_shift", "start")}
    meant = posenc.Sinusoidal(**options).table(len(table), dtype=torch.float64, device="cpu")
    title = f"{name}: {', '.join(finding.problems) or 'its table'}"
    if set(finding.problems) <= {"merged_positions"}:  # only far rows show these
        return [_table(title, table), _table("Its error", table - meant)]
    return [_table(title, table[:100]), _table("What was meant", meant[:100])]


def _table(title: str, values: torch.Tensor) -> Heatmap:
    channels, step, note = sample(values.shape[1], 1024)
    return Heatmap(title, "channel" + note, "position", values[:, channels].float(), steps=(1, step))

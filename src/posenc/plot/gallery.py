"""The plots by name, each with its subject built from plain options. `posenc plot` is this."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import posenc
from posenc import checks, scaling
from posenc.plot import figures, grids, growth, relative, tables
from posenc.plot.charts import Chart

_MOST_FACTOR = 2**30  # so that the scaled length is still a position
_RULES: dict[str, Callable[[float, int], scaling.Scaling | None]] = {
    "none": lambda factor, trained: None,
    "linear": lambda factor, trained: scaling.Linear(factor),
    "ntk": lambda factor, trained: scaling.NTK(factor),
    "dynamic": scaling.DynamicNTK,
    "yarn": scaling.YaRN,
    "llama3": scaling.Llama3,
}


def draw(kind: str, **options: Any) -> "figures.Figure":
    """Draw one kind of plot. An option that the kind has no use for is an error.

    Examples:
        >>> len(draw("wavelengths", rules=["none", "yarn"]).axes[0].lines)
        3
    """
    return figures.draw(charts(kind, **options))


def charts(kind: str, **options: Any) -> list[Chart]:
    """The numbers behind `draw`."""
    make, defaults = _KINDS[checks.choice("kind of plot", kind, _KINDS)]
    if unused := [name for name in options if name not in defaults]:
        raise ValueError(f"a {kind} plot has no use for {unused[0]}; it takes {', '.join(defaults)}")
    return make(SimpleNamespace(**defaults | options))


def _build(scheme: str, dim: int, length: int | None = None, heads: int = 1, **options: Any) -> Any:
    """A registered scheme, or one of the sinusoid's presets."""
    options = {name: value for name, value in options.items() if value is not None}
    registered = posenc.registered_schemes()
    if checks.choice("scheme", scheme, (*registered, *posenc.Sinusoidal.PRESETS)) not in registered:
        return posenc.Sinusoidal.preset(scheme, dim, **options)
    if scheme == "learned":
        checks.integer("the size of an untrained table, length x dim,", (length or 1) * dim, 1, 2**26)
    return posenc.build(scheme, dim=dim, num_heads=heads, max_length=length, causal=False, **options)


def _table(o: SimpleNamespace) -> tuple[posenc.Encoding, int]:
    return _build(o.scheme, o.dim, o.length, base=o.base), o.length


def _rotaries(o: SimpleNamespace, usual_rules: Sequence[str]) -> relative.Rotaries:
    trained = checks.integer("trained_length", o.trained_length, 1, 2**31)
    if checks.number("factor", o.factor) > _MOST_FACTOR:
        raise ValueError(f"factor must be at most {_MOST_FACTOR:,}, but got {o.factor:g}")
    ropes = {}
    for name in o.rules or (usual_rules if o.scheme == "rotary" else ["none"]):
        rule = _RULES[checks.choice("rule", name, _RULES)](o.factor, trained)
        label = f"{name} x{o.factor:g}" if rule else "unscaled"
        ropes[label] = _build(o.scheme, o.dim, trained, base=o.base, scaling=rule)
    return ropes


def _biases(o: SimpleNamespace) -> list[Chart]:
    heads = checks.integer("heads", o.heads, 1, checks.MAX_WIDTH // 2)
    return relative.biases(_build(o.scheme, 2 * heads, o.length, heads), o.length)


def _patches(o: SimpleNamespace) -> list[Chart]:
    grid = (
        _build(o.scheme, o.dim, base=o.base)
        if o.scheme
        else posenc.SinusoidalGrid(o.dim, base=10000.0 if o.base is None else o.base)
    )
    return grids.patch_similarity(grid, o.shape)


_TABLE = {"scheme": "sinusoidal", "dim": 128, "length": 100, "base": None}
_ROTARY = {"scheme": "rotary", "dim": 128, "base": None, "rules": None, "factor": 8.0, "trained_length": 2048}
#: For each kind, what makes its charts from the options `o`, and the defaults of those options.
_KINDS: dict[str, tuple[Callable[[SimpleNamespace], list[Chart]], dict[str, Any]]] = {
    "heatmap": (lambda o: tables.heatmap(*_table(o)), _TABLE),
    "waves": (lambda o: tables.waves(*_table(o), o.channels), _TABLE | {"channels": None}),
    "similarity": (lambda o: tables.similarity(*_table(o)), _TABLE),
    "bounds": (
        lambda o: growth.bounds({o.scheme: _build(o.scheme, o.dim, o.length)}, o.length, o.dim),
        {"scheme": "sinusoidal", "dim": 64, "length": 100_000},
    ),
    "wavelengths": (
        lambda o: relative.wavelengths(_rotaries(o, ("none", "linear", "ntk", "yarn")), o.trained_length),
        _ROTARY,
    ),
    "scores": (lambda o: relative.scores(_rotaries(o, ("none", "linear")), o.length), _ROTARY | {"length": 2048}),
    "biases": (_biases, {"scheme": "alibi", "heads": 8, "length": 200}),
    "patches": (_patches, {"scheme": None, "dim": 128, "base": None, "shape": (14, 20)}),
}

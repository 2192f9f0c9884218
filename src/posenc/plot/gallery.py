"""The plots by name, each with its subject built from plain options. `posenc plot` is this."""

from collections.abc import Callable, Sequence
from inspect import signature
from typing import Any

import posenc
from posenc import _checks, scaling
from posenc.encodings.sinusoidal import PRESETS
from posenc.plot import grids, growth, relative, tables
from posenc.plot._canvas import Figure

_RULES: dict[str, Callable[[float, int], scaling.Scaling | None]] = {
    "none": lambda factor, trained: None,
    "linear": lambda factor, trained: scaling.Linear(factor),
    "ntk": lambda factor, trained: scaling.NTK(factor),
    "dynamic": scaling.DynamicNTK,
    "yarn": scaling.YaRN,
    "llama3": scaling.Llama3,
}


def draw(kind: str, **options: Any) -> Figure:
    """Draw one kind of plot. An option that the kind has no use for is an error.

    Examples:
        >>> len(draw("wavelengths", rules=["none", "yarn"]).axes[0].lines)
        3
    """
    maker = _KINDS[_checks.choice("kind of plot", kind, _KINDS)]
    if unused := [name for name in options if name not in signature(maker).parameters]:
        raise ValueError(f"a {kind} plot has no use for {unused[0]}; it takes {', '.join(signature(maker).parameters)}")
    return maker(**options)


def _vectors(scheme: str, dim: int, length: int, base: float | None) -> posenc.Encoding:
    """A scheme from `build`, or one of the sinusoid's presets."""
    options: dict[str, Any] = {} if base is None else {"base": base}
    if _checks.choice("scheme", scheme, (*posenc.SCHEMES, *PRESETS)) in PRESETS:
        return posenc.Sinusoidal.preset(scheme, dim, **options)
    if scheme == "learned":
        _checks.integer("the size of an untrained table, length x dim,", length * dim, 1, 2**26)
    return posenc.build(scheme, dim=dim, num_heads=1, max_length=length, causal=False, **options)


def _heatmap(scheme: str = "sinusoidal", dim: int = 128, length: int = 100, base: float | None = None) -> Figure:
    return tables.heatmap(_vectors(scheme, dim, length, base), length)


def _similarity(scheme: str = "sinusoidal", dim: int = 128, length: int = 100, base: float | None = None) -> Figure:
    return tables.similarity(_vectors(scheme, dim, length, base), length)


def _waves(
    scheme: str = "sinusoidal",
    dim: int = 128,
    length: int = 100,
    base: float | None = None,
    channels: Sequence[int] | None = None,
) -> Figure:
    return tables.waves(_vectors(scheme, dim, length, base), length, channels=channels)


def _bounds(scheme: str = "sinusoidal", dim: int = 64, length: int = 100_000) -> Figure:
    return growth.bounds({scheme: _vectors(scheme, dim, length, None)}, length, dim=dim)


def _rotaries(dim: int, base: float, rules: Sequence[str], factor: float, trained: int) -> relative.Rotaries:
    trained = _checks.integer("trained_length", trained, 1)
    made = {rule: _RULES[_checks.choice("rule", rule, _RULES)](factor, trained) for rule in rules}
    return {
        f"{name} x{factor:g}" if rule else "unscaled": posenc.Rotary(dim, base=base, scaling=rule)
        for name, rule in made.items()
    }


def _wavelengths(
    dim: int = 128,
    base: float = 10000.0,
    rules: Sequence[str] = ("none", "linear", "ntk", "yarn"),
    factor: float = 8.0,
    trained_length: int = 2048,
) -> Figure:
    return relative.wavelengths(_rotaries(dim, base, rules, factor, trained_length), trained_length=trained_length)


def _scores(
    dim: int = 128,
    length: int = 2048,
    base: float = 10000.0,
    rules: Sequence[str] = ("none", "linear"),
    factor: float = 8.0,
    trained_length: int = 2048,
) -> Figure:
    return relative.scores(_rotaries(dim, base, rules, factor, trained_length), length)


def _biases(scheme: str = "alibi", heads: int = 8, length: int = 200) -> Figure:
    heads = _checks.width("heads", heads)
    encoding = posenc.build(_checks.choice("scheme", scheme, ("alibi", "t5")), dim=heads, num_heads=heads, causal=False)
    assert isinstance(encoding, posenc.RelativeBias)
    return relative.biases(encoding, length)


def _patches(dim: int = 128, base: float = 10000.0, shape: Sequence[int] = (14, 20)) -> Figure:
    return grids.patch_similarity(posenc.SinusoidalGrid(dim, base=base), shape)


_KINDS: dict[str, Callable[..., Figure]] = {
    "heatmap": _heatmap,
    "waves": _waves,
    "similarity": _similarity,
    "bounds": _bounds,
    "wavelengths": _wavelengths,
    "scores": _scores,
    "biases": _biases,
    "patches": _patches,
}

"""Schemes by name."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from posenc import checks
from posenc.encodings.alibi import ALiBi
from posenc.encodings.base import Encoding
from posenc.encodings.disentangled import Disentangled
from posenc.encodings.index_column import IndexColumn
from posenc.encodings.learned import Learned
from posenc.encodings.query_temperature import QueryTemperature
from posenc.encodings.rotary import Rotary
from posenc.encodings.shaw_bias import ShawBias
from posenc.encodings.sinusoidal import Sinusoidal
from posenc.encodings.t5_bias import T5Bias
from posenc.encodings.transformer_xl import TransformerXL

#: The schemes that `order` and `compare` use by default.
SCHEMES: tuple[str, ...] = ("none", "index", "sinusoidal", "learned", "rotary", "alibi", "t5")
_FACTORIES: dict[str, Callable[..., Encoding]] = {}


@dataclass(frozen=True)
class ModelSpec:
    """The model that a scheme is built for. `head_dim` defaults to `dim / num_heads`; what is not known is None."""

    dim: int
    num_heads: int
    head_dim: int | None = None
    max_length: int | None = None
    causal: bool | None = None

    def __post_init__(self) -> None:
        head_dim, remainder = divmod(checks.width("dim", self.dim), checks.width("num_heads", self.num_heads))
        if self.head_dim is None and not remainder:
            vars(self)["head_dim"] = head_dim
        if self.causal is not None:
            checks.flag("causal", self.causal)


def register(name: str, factory: Callable[..., Encoding]) -> None:
    """Make a scheme known to `build`, which calls `factory(model: ModelSpec, **options)`. No name can be taken twice.

    Examples:
        >>> register("steep-alibi", lambda model: ALiBi(model.num_heads, slopes=[1] * model.num_heads))
        >>> build("steep-alibi", dim=8, num_heads=2).slopes
        tensor([1., 1.])
    """
    if not isinstance(name, str) or not re.fullmatch(r"[\w.:-]+", name):
        raise ValueError(f"name must be made of letters, digits and _ . : -, but got {checks.describe(name)}")
    if name.lower() in map(str.lower, _FACTORIES):
        raise ValueError(f"a scheme is already registered as {name!r}; choose another name")
    if not callable(factory) or isinstance(factory, Encoding):
        raise TypeError(f"{name} must be a function from a ModelSpec to an Encoding, not {checks.describe(factory)}")
    _FACTORIES[name] = factory


def registered_schemes() -> tuple[str, ...]:
    """Every name that `build` knows."""
    return tuple(_FACTORIES)


def build(
    name: str,
    *,
    dim: int,
    num_heads: int,
    head_dim: int | None = None,
    max_length: int | None = None,
    causal: bool | None = None,
    **options: Any,
) -> Encoding:
    """Make a scheme for a model. The named arguments describe the model, and the scheme uses those it needs.

    Args:
        name: none, index, sinusoidal, learned, rotary, alibi, t5, shaw, transformer-xl, disentangled, temperature, or
            a name given to `register`.
        head_dim: by default `dim / num_heads`.
        max_length: required by `"learned"`. It is also the default `length` of `"temperature"`.
        causal: required by `"t5"`.
        options: passed on to the scheme's class or factory.

    Examples:
        >>> build("rotary", dim=512, num_heads=8, base=500000)
        Rotary(head_dim=64, base=500000.0)
    """
    factory = _FACTORIES[checks.choice("scheme", name, _FACTORIES)]
    encoding = factory(ModelSpec(dim, num_heads, head_dim, max_length, causal), **options)
    if not isinstance(encoding, Encoding):
        raise TypeError(f"the factory of {name} must return a posenc.Encoding, but gave {checks.describe(encoding)}")
    return encoding


def _register_class(name: str, scheme: type[Encoding], *needs: str) -> None:
    """Register a class whose constructor takes these fields of `ModelSpec`."""

    def factory(model: ModelSpec, **options: Any) -> Encoding:
        arguments = {need: getattr(model, need) for need in needs}
        if missing := [need for need, value in arguments.items() if value is None]:
            raise ValueError(f"the {name} scheme needs {missing[0]}=, which {model} lacks")
        if "causal" in arguments:
            arguments["bidirectional"] = not arguments.pop("causal")
        known = [option for option in inspect.signature(scheme.__init__).parameters if option not in arguments][1:]
        if unknown := [option for option in options if option not in known]:
            raise TypeError(f"the {name} scheme has no option {unknown[0]}; it has {', '.join(known) or 'none'}")
        if scheme is Rotary and arguments["head_dim"] % 2 and not options.keys() & {"rotary_dim", "frequencies"}:
            raise ValueError(
                f"rotary turns channels in pairs, but each head has {model.head_dim}; "
                f"use an even width for each, as with dim={model.num_heads * (arguments['head_dim'] + 1)}"
            )
        return scheme(**arguments, **options)

    register(name, factory)


def _temperature(model: ModelSpec, **options: Any) -> Encoding:
    default: dict[str, Any] = {} if model.max_length is None else {"length": model.max_length}
    return QueryTemperature(**default | options)


_register_class("none", Encoding)
_register_class("index", IndexColumn)
_register_class("sinusoidal", Sinusoidal, "dim")
_register_class("learned", Learned, "max_length", "dim")
_register_class("rotary", Rotary, "head_dim")
_register_class("alibi", ALiBi, "num_heads")
_register_class("t5", T5Bias, "num_heads", "causal")
_register_class("shaw", ShawBias, "head_dim")
_register_class("transformer-xl", TransformerXL, "dim", "num_heads", "head_dim")
_register_class("disentangled", Disentangled, "dim", "num_heads", "head_dim")
register("temperature", _temperature)

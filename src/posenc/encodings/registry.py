"""Schemes by name."""

import inspect
from collections.abc import Callable
from typing import Any

from posenc import _checks
from posenc.encodings.alibi import ALiBi
from posenc.encodings.base import Encoding
from posenc.encodings.index_column import IndexColumn
from posenc.encodings.learned import Learned
from posenc.encodings.rotary import Rotary
from posenc.encodings.sinusoidal import Sinusoidal
from posenc.encodings.t5_bias import T5Bias

# Each scheme's class, and those of its arguments that the model's description supplies.
_SCHEMES: dict[str, tuple[Callable[..., Encoding], tuple[str, ...]]] = {
    "none": (Encoding, ()),
    "index": (IndexColumn, ()),
    "sinusoidal": (Sinusoidal, ("dim",)),
    "learned": (Learned, ("max_length", "dim")),
    "rotary": (Rotary, ("head_dim",)),
    "alibi": (ALiBi, ("num_heads",)),
    "t5": (T5Bias, ("num_heads", "bidirectional")),
}
SCHEMES: tuple[str, ...] = tuple(_SCHEMES)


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
        name: none, index, sinusoidal, learned, rotary, alibi or t5, as listed in `posenc.SCHEMES`.
        head_dim: by default `dim / num_heads`.
        max_length: required by `"learned"`.
        causal: required by `"t5"`.
        options: passed on to the scheme's class.

    Examples:
        >>> build("rotary", dim=512, num_heads=8, base=500000)
        Rotary(head_dim=64, base=500000.0)
    """
    scheme, needs = _SCHEMES[_checks.choice("scheme", name, SCHEMES)]
    dim, num_heads = _checks.width("dim", dim), _checks.width("num_heads", num_heads)
    model = {
        "dim": dim,
        "num_heads": num_heads,
        "head_dim": dim // num_heads if head_dim is None and dim % num_heads == 0 else head_dim,
        "max_length": max_length,
        "bidirectional": None if causal is None else not _checks.flag("causal", causal),
    }
    for need in needs:
        if model[need] is None:
            why = f", since dim={dim} is no multiple of num_heads={num_heads}" if need == "head_dim" else ""
            raise ValueError(f"the {name} scheme needs {'causal' if need == 'bidirectional' else need}={why}")
    known = [option for option in inspect.signature(scheme).parameters if option not in needs]
    if unknown := [option for option in options if option not in known]:
        raise TypeError(f"the {name} scheme has no option {unknown[0]}; it has {', '.join(known) or 'none'}")
    return scheme(**{need: model[need] for need in needs}, **options)

"""The module that `Finding.python` builds, so that a pasted class can be deleted."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import nn

from posenc import Learned, Sinusoidal, checks
from posenc.migrate.form import Argument, Form, Output
from posenc.migrate.replacement import Replacement, StoredTensor


def drop_in(
    encoding: Sinusoidal | Learned,
    *,
    tables: Mapping[str, tuple[int, ...]] | None = None,
    weight: tuple[str, tuple[int, ...]] | None = None,
    ignored: Collection[str] = (),
    arguments: Mapping[str, Any] | None = None,
    outputs: Sequence[Mapping[str, Any]] | None = None,
    dropout: float = 0.0,
    container: type | None = None,
    **form: Any,
) -> nn.Module:
    """An encoding that is called as a pasted module was, and loads its checkpoints. `audit` writes the call for you.

    Args:
        tables: the key and shape of each sinusoid in old checkpoints. They are checked as they load, and not saved.
        weight: the key and shape under which a learned table is loaded and saved.
        ignored: other keys of old checkpoints, such as the frequencies.
        arguments: for each of `forward`'s, its role, or its role and its default. By default there is one, `x`.
        outputs: what it returns, by default the input plus the table. `container` is their type, if there are several.
        form: how it counts, such as `period` or `padding_id`.

    Examples:
        >>> import torch
        >>> module = drop_in(Sinusoidal(8), tables={"pe": (1, 50, 8)})
        >>> module.load_state_dict({"pe": Sinusoidal(8).table(50)[None]})
        <All keys matched successfully>
    """
    if not isinstance(encoding, (Sinusoidal, Learned)):
        raise TypeError(f"encoding must be a posenc.Sinusoidal or posenc.Learned, but got {checks.describe(encoding)}")
    if (tables and isinstance(encoding, Learned)) or (weight and isinstance(encoding, Sinusoidal)):
        raise ValueError("tables= is for a Sinusoidal, and weight= for a Learned; give the other")
    roles = {name: [role] if isinstance(role, str) else role for name, role in (arguments or {"x": "input"}).items()}
    given = tuple(Argument(name, *role) for name, role in roles.items())
    results = tuple(Output(**output) for output in outputs or [{"kind": "sum", "dropout": True}])
    seq_axis = encoding.seq_dim if given[0].role == "input" else None
    module = Replacement(
        encoding, Form(given, results, container, seq_axis, **form), checks.probability("dropout", dropout)
    )
    module._stored = {key: StoredTensor(tuple(shape), in_checkpoint=True) for key, shape in (tables or {}).items()}
    module._weight, module._ignored = weight, tuple(ignored)
    return module

"""One module for each kind of encoding. It defines `Row`, a subclass of `Kind`, and is found by its name."""

import importlib
from typing import Any

from posenc.pretrained.kinds.base import EXTRAPOLATE, REPEAT, Change, Kind, Part, Request

__all__ = ["EXTRAPOLATE", "REPEAT", "Change", "Kind", "Part", "Request", "in_use", "row_from"]

_IN_USE: dict[str, type[Kind]] = {}


def row_from(data: dict[str, Any]) -> Kind:
    """A row of the table of families, as an instance of its kind."""
    kind = _IN_USE.setdefault(data["kind"], importlib.import_module(f"{__name__}.{data['kind']}").Row)
    return kind.from_data({name: value for name, value in data.items() if name != "kind"})


def in_use() -> list[type[Kind]]:
    """The kinds that a row has named so far."""
    return list(_IN_USE.values())

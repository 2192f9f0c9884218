"""One module for each kind of encoding. It defines `Row`, a subclass of `Kind`, and is found by its name."""

import importlib
from typing import Any

from posenc.pretrained.kinds.base import EXTRAPOLATE, Change, Kind, Part, Request

__all__ = ["EXTRAPOLATE", "Change", "Kind", "Part", "Request", "row_from"]


def row_from(data: dict[str, Any]) -> Kind:
    """A row of the table of families, as an instance of its kind."""
    kind: type[Kind] = importlib.import_module(f"{__name__}.{data['kind']}").Row
    return kind.from_data({name: value for name, value in data.items() if name != "kind"})

"""A rotation of whole heads in a model older than `rope_parameters`. It takes no rule, and its checkpoint stores it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from posenc import Rotary, checks
from posenc.functional import PairLayout
from posenc.pretrained.describe.readers.base import Change, Part, Request, Unit, as_table, check_table_size, raise_limit
from posenc.pretrained.describe.readers.rotary.spec import Heads
from posenc.pretrained.source.capping import REROPE
from posenc.pretrained.source.keys import Config, Key

#: Relative, between a frequency in float32 and the formula.
_ROUNDING = 1e-6
#: Between a table in bfloat16 and the formula.
_TABLE_ROUNDING = 2**-7


@dataclass(frozen=True, kw_only=True)
class PlainRotaryReader(Heads):
    base: Key
    layout: PairLayout = "half"
    length: Key | None = None
    unit: Unit = "tokens"
    frequencies: str | None = None  # how the name of their tensor ends
    table: str | None = None  # or that of the sines and then the cosines for each position, which ends at `length`
    values: Key | None = None  # whether it turns the values too

    def read(self, config: Config) -> list[Part]:
        base = checks.number(str(self.base.name), self.base.get(config), above=0)
        length = self.length.read(config) if self.length else None
        remarks = ("it also turns the values",) if self.values and self.values.get(config) else ()
        return [
            Part(
                reader=self, name=self.name, scheme="rotary", unit=self.unit, remarks=remarks,
                encoding=Rotary(self.head_width(config), base=base, layout=self.layout),
                shown=("head_dim", "base", "layout"), length=length, trained_length=length,
                hard_limit=self.table is not None, ending=self.table or self.frequencies,
            )
        ]  # fmt: skip

    def filled(self, part: Part, stored: Tensor) -> Part:
        rotary: Any = part.encoding
        if self.table is not None:
            stored = as_table(part, stored, (part.length or 0, rotary.head_dim))
            if (stored - _table(rotary, 0, len(stored))).abs().max() > _TABLE_ROUNDING:
                raise ValueError(f"{part.tensor} does not hold the sines and cosines of a rotation")
            return replace(part, stored=stored)
        stored = as_table(part, stored, (rotary.head_dim // 2,)).double()
        if torch.allclose(stored, rotary.frequencies(), _ROUNDING, 0):
            return part
        own = Rotary(rotary.head_dim, frequencies=stored, layout=self.layout)
        remark = f"it runs on the frequencies in {part.tensor}, which differ from the formula's"
        return replace(part, encoding=own, shown=("head_dim", "layout"), remarks=(*part.remarks, remark))

    @classmethod
    def lengthen(cls, parts: Sequence[Part], request: Request, change: Change) -> None:
        for part in parts:
            assert isinstance(part.reader, PlainRotaryReader)
            if part.reader.length is not None:
                raise_limit(part.reader.length, change.config, request.size)
            if part.stored is not None:
                check_table_size(request.size, part.stored.shape[1])
                rows = _table(part.encoding, len(part.stored), request.size).to(part.stored.dtype)
                change.tables[str(part.tensor)] = torch.cat((part.stored, rows))

    def default_method(self, part: Part) -> str:
        """As for any rotation. `defaults` then finds that these models cannot take it, and lists the choices."""
        return REROPE


def _table(rotary: Any, first: int, end: int) -> Tensor:
    cos, sin = rotary.cos_sin(torch.arange(first, end, device="cpu"), dtype=torch.float64)
    return torch.cat((sin, cos), -1)

"""A row for each position, added to the embeddings: learned, or a sinusoid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from posenc import Learned, Sinusoidal
from posenc.pretrained.describe.readers.base import (
    EXTRAPOLATE,
    REPEAT,
    Change,
    ConfigReader,
    Part,
    Request,
    Unit,
    as_table,
    check_table_size,
    raise_limit,
)
from posenc.pretrained.describe.tables import Identity, first_untrained, identify
from posenc.pretrained.source.keys import Config, Key

_LEARNED: dict[str, Any] = {"scheme": "learned", "shown": ("max_length", "dim", "start")}
_SINUSOIDAL: dict[str, Any] = {"scheme": "sinusoidal", "shown": ("dim", "base", "layout", "freq_shift")}
_TYPE = "position_embedding_type"


@dataclass(frozen=True, kw_only=True)
class TableReader(ConfigReader):
    width: Key
    length: Key | None = None
    tensor: str | None = None  # how the name of its weight ends, if that is saved
    start: int = 0  # reserved rows, on top of `length`
    pad: Key | None = None  # the rows up to this token's id are reserved, out of `length`
    sinusoid: str | None = None  # the preset that fills it
    sinusoid_key: str | None = None  # the flag that asks for that
    grows: bool = False  # transformers computes more rows when it needs them
    unit: Unit = "tokens"
    gives_trained_size = True

    def read(self, config: Config) -> list[Part]:
        # transformers 4 had relative schemes behind this key, and transformers 5 runs the table whatever it says.
        if str(self.tensor).endswith("position_embeddings.weight") and config.get(_TYPE) not in (None, "absolute"):
            raise ValueError(f"{_TYPE}={config[_TYPE]!r} is another scheme than transformers runs: 'absolute'")
        reserved, dim = self._reserved(config), self.width.read(config)
        length = self.length.read(config, reserved + 1) - reserved if self.length else None
        start = reserved + self.start
        found: dict[str, Any]
        if self.sinusoid and (self.sinusoid_key is None or config.get(self.sinusoid_key)):
            found = _SINUSOIDAL | {"encoding": Sinusoidal.preset(self.sinusoid, dim, start=start)}
        else:
            assert length is not None
            found = _LEARNED | {"encoding": Learned(length, dim, start=start, device="meta")}
        sizes: dict[str, Any] = {"length": length, "trained_length": length, "unit": self.unit}
        hard_limit = length is not None and not self.grows
        return [Part(reader=self, name=self.name, ending=self.tensor, hard_limit=hard_limit, **sizes, **found)]

    def filled(self, part: Part, stored: Tensor) -> Part:
        waves = part.encoding
        if not isinstance(waves, Sinusoidal):
            return super().filled(part, stored)
        stored = as_table(part, stored, (waves.start + (part.length or 0), waves.dim))
        if min(stored.shape) >= 4 and _holds(stored[waves.start :], waves):
            return replace(part, stored=stored)
        warning = f"the config describes a sinusoid, but {part.tensor} holds other numbers, which are used"
        table = Learned.from_weight(stored, start=waves.start)
        return replace(part, encoding=table, stored=stored, warnings=(*part.warnings, warning), **_LEARNED)

    def examined(self, part: Part) -> tuple[Identity | None, list[str]]:
        table, stored = part.encoding, part.stored
        if stored is None:
            return None, []
        identity = identify(stored) if min(stored.shape) >= 4 else None
        if not isinstance(table, Learned) or (first := first_untrained(stored[table.start :])) is None:
            return identity, []
        return identity, [
            f"positions {first:,} to {table.max_length - 1:,} of {part.tensor} look untrained: "
            "neighbouring rows are no more alike than random ones"
        ]

    def methods(self, part: Part) -> tuple[str, ...]:
        return ("interpolate", "append", REPEAT) if isinstance(part.encoding, Learned) else (EXTRAPOLATE,)

    def default_method(self, part: Part) -> str:
        return REPEAT if isinstance(part.encoding, Learned) else EXTRAPOLATE

    @classmethod
    def lengthen(cls, parts: Sequence[Part], request: Request, change: Change) -> None:
        config = change.config
        for part in parts:
            row = part.reader
            assert isinstance(row, TableReader)
            if row.length is not None:
                check_table_size(request.size, row.width.read(config))
                raise_limit(row.length, config, request.size + row._reserved(config))
            if part.tensor is not None:
                change.tables[part.tensor] = _longer(part, request)
            if row.sinusoid_key and config.get(row.sinusoid_key) and request.method != EXTRAPOLATE:
                config[row.sinusoid_key] = False

    def verify(self, part: Part, tower: nn.Module) -> str | None:
        return verify_loaded(part, tower)

    def _reserved(self, config: Config) -> int:
        return self.pad.read(config, 0) + 1 if self.pad else 0


def verify_loaded(part: Part, tower: nn.Module) -> str | None:
    """By value, since transformers renames some tensors as it loads them."""
    stored = part.stored
    if stored is None:
        return None
    alike = (weight for weight in (*tower.parameters(), *tower.buffers()) if weight.numel() == stored.numel())
    if not any(torch.equal(weight.cpu().reshape(stored.shape), stored.to(weight.dtype)) for weight in alike):
        raise ValueError(f"transformers does not use the values of {part.tensor}")
    return "table"


def _holds(table: Tensor, waves: Sinusoidal) -> bool:
    found = identify(table)
    distance = float((waves.table(len(table), dtype=torch.float64, device="cpu") - table).abs().max())
    return found.is_sinusoid and math.isclose(distance, found.residual)


def _longer(part: Part, request: Request) -> Tensor:
    table, stored = part.encoding, part.stored
    assert stored is not None
    if isinstance(table, Sinusoidal):
        old = len(stored) - table.start
        return torch.cat((stored, table.table(request.size - old, offset=old, dtype=stored.dtype)))
    assert isinstance(table, Learned)
    method: Any = request.method
    with torch.random.fork_rng(devices=[]):  # so that `extend` writes the very rows that `evaluate` measured
        torch.default_generator.manual_seed(0)
        return table.resized(request.size, method).weight.detach()

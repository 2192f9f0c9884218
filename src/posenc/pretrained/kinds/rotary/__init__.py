"""Queries and keys rotated by the position of their token, or by its time, height and width."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from posenc import Encoding
from posenc.pretrained.capping import REROPE, Capping
from posenc.pretrained.keys import Config, Key, mapping
from posenc.pretrained.kinds.base import EXTRAPOLATE, Change, Part, Request
from posenc.pretrained.kinds.rotary import angles, capping, lengthening, patching, settings
from posenc.pretrained.kinds.rotary.spec import Rotation, is_local
from posenc.scaling import Scaling

_SHOWN = ("head_dim", "rotary_dim", "base", "layout", "scaling", "attention_factor")


@dataclass(frozen=True, kw_only=True)
class Row(Rotation):
    def read(self, config: Config) -> list[Part]:
        name = self.layer_type or self.name
        if self.rotary_dim is None and settings.entry(config, self) is None:
            is_listed = name in mapping("rope_parameters", config.get("rope_parameters") or {name: None})
            return [Part(row=self, name=name, scheme="none", encoding=Encoding())] if is_listed else []
        found = settings.read(config, self)
        rotary = found.rotary
        unusual = {"sections": self.sections, "assignment": self.sections}
        unusual |= {"channels": rotary.channels != "first", "direction": rotary.direction != 1}  # type: ignore[dict-item]
        remarks = {
            f"attention also multiplies its scores by {found.score_factor:.5g}": found.score_factor != 1,
            "only the layers with softmax attention rotate": self.hybrid,
            "text has the same position on every axis": bool(self.sections),
            f"the layers with 0 in {self.layer_bases} do not rotate": 0 in (config.get(self.layer_bases or "") or ()),
            str(self.remark): self.remark is not None,
        }
        return [
            Part(
                row=self,
                name=name,
                scheme="multi-axis rotary" if self.sections else "rotary",
                encoding=rotary,
                shown=(*_SHOWN, *filter(unusual.get, unusual)),
                unit=self.unit,
                length=found.length,
                trained_length=found.trained_length,
                hard_limit=self.rotary_dim is not None,
                rule=None if rotary.scaling is None else type(rotary.scaling).__name__,
                warnings=tuple(found.warnings),
                remarks=tuple(filter(remarks.get, remarks)),
            )
        ]

    def keys(self) -> set[str]:
        if self.rotary_dim is not None:
            return super().keys()
        outer: tuple[str | None, ...] = (
            self.base_key,
            self.fraction_key,
            "rope_scaling" if self.takes_rope_scaling else None,
        )
        outer += (self.layer_bases, self.scaled_layers)
        return super().keys() | {"rope_parameters", *filter(None, outer)}

    def methods(self, part: Part) -> tuple[str, ...]:
        return lengthening.methods(self, part)

    def default_method(self, part: Part) -> str:
        return EXTRAPOLATE if self._stays_near(part) else REROPE

    def limit(self) -> Key:
        return self.length

    @classmethod
    def lengthen(cls, parts: Sequence[Part], request: Request, change: Change) -> None:
        lengthening.lengthen(parts, request, change)

    def is_used(self, tower: nn.Module) -> bool:
        """A config may have an entry for a type of layer that its model lacks."""
        kinds = [getattr(module, "layer_types", None) for _, _, module in angles.rotary_modules(tower)]
        return self.layer_type is None or not all(kinds) or any(self.layer_type in each for each in filter(None, kinds))

    def verify(self, part: Part, tower: nn.Module) -> str | None:
        """transformers passes over what it does not understand in a config, so see what it made of this one."""
        rotary: Any = part.encoding
        if part.length is None or not self.is_used(tower):
            return None
        modules = [module for _, _, module in angles.rotary_modules(tower)]
        if self.scaled_layers and part.rule:  # it keeps a second module for the layers that are not scaled
            modules = [module for module in modules if getattr(module, "rope_type", None) != "default"]
        errors = (
            angles.difference(module, rotary, self.layer_type, self.angles, length)
            for module in modules
            for length in (2, part.length)
        )
        if max(errors, default=1) > angles.TOLERANCE:
            raise ValueError("this release of transformers computes other frequencies from the config than were meant")
        return "frequencies"

    @classmethod
    def patch(
        cls, parts: Sequence[Part], tower: nn.Module, scaling: Scaling | None, length: int | None
    ) -> Callable[[], None]:
        return patching.plan(_used(parts, tower), tower, scaling, length)

    def can_cap(self, part: Part) -> bool:
        return self.patchable and not self._stays_near(part)

    @classmethod
    def check_cap(cls, parts: Sequence[Part], tower: nn.Module, method: Capping) -> None:
        capping.check(_used(parts, tower), tower, method)

    @classmethod
    def cap(
        cls, parts: Sequence[Part], tower: nn.Module, scaling: Scaling | None, method: Capping
    ) -> Callable[[], None]:
        return capping.plan(_used(parts, tower), tower, scaling, method)

    @classmethod
    def unpatch(cls, model: nn.Module) -> None:
        patching.undo(model)

    def _stays_near(self, part: Part) -> bool:
        """Whether a longer input shows its layers no longer distance."""
        return part.scheme == "none" or is_local(part.name) or self.chunked


def _used(parts: Sequence[Part], tower: nn.Module) -> list[Part]:
    rows: list[Any] = [part.row for part in parts]
    return [part for part, row in zip(parts, rows, strict=True) if part.scheme != "none" and row.is_used(tower)]

"""Queries and keys rotated by the position of their token, or by its time, height and width."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from posenc import Encoding, checks
from posenc.pretrained.describe.readers.base import EXTRAPOLATE, Change, Part, Request
from posenc.pretrained.describe.readers.rotary import lengthening, settings
from posenc.pretrained.describe.readers.rotary.spec import RotarySpec, is_local
from posenc.pretrained.source.capping import REROPE
from posenc.pretrained.source.keys import Config, mapping
from posenc.scaling import LongRoPE

_SHOWN = ("head_dim", "rotary_dim", "base", "layout", "scaling", "attention_factor")
_SHORT_ONLY = "transformers alone keeps the short factors at every length; load_model and patch turn to the long ones"


@dataclass(frozen=True, kw_only=True)
class RotaryReader(RotarySpec):
    def read(self, config: Config) -> list[Part]:
        name = self.layer_type or self.name
        if self.rotary_dim is None and settings.entry(config, self) is None:
            is_listed = name in mapping("rope_parameters", config.get("rope_parameters") or {name: None})
            return [Part(reader=self, name=name, scheme="none", encoding=Encoding())] if is_listed else []
        if self.is_optional and {**config, **(settings.entry(config, self) or {})}.get("rope_theta", self.base) is None:
            return [Part(reader=self, name=name, scheme="none", encoding=Encoding(), length=self.length.read(config))]
        found = settings.read(config, self)
        rotary = found.rotary
        unusual = {"sections": self.sections, "assignment": self.sections}
        unusual |= {"channels": rotary.channels != "first", "direction": rotary.direction != 1}  # type: ignore[dict-item]
        remarks = {
            f"attention also multiplies its scores by {found.score_factor:.5g}": found.score_factor != 1,
            "only the layers with softmax attention rotate": self.hybrid,
            "text has the same position on every axis": bool(self.sections),
            f"the layers with 0 in {self.layer_bases} do not rotate": 0 in (config.get(self.layer_bases or "") or ()),
            _SHORT_ONLY: self.short_only and isinstance(rotary.scaling, LongRoPE),
        }
        part = Part(
            reader=self,
            name=name,
            scheme="multi-axis rotary" if self.sections else "rotary",
            encoding=rotary,
            shown=(*_SHOWN, *filter(unusual.get, unusual)),
            unit=self.unit,
            length=found.length,
            trained_length=found.trained_length,
            can_cap=self.patchable and not self._stays_near(name),
            hard_limit=self.rotary_dim is not None,
            rule=None if rotary.scaling is None else type(rotary.scaling).__name__,
            warnings=tuple(found.warnings),
            remarks=tuple(filter(remarks.get, remarks)),
        )
        width = self._indexer_width(config)
        return [part] if width is None else [part, self._indexer(part, checks.width("the indexer's width", width))]

    def _indexer_width(self, config: Config) -> Any:
        width = self.indexer_width and self.indexer_width.get(config)
        if self.indexer_layers is None:
            return width
        older = mapping("sparse_attention_config", config.get("sparse_attention_config"))
        types = checks.sequence("layer_types", config.get("layer_types") or ())
        has_one = self.indexer_layers in types if types else any(older.get("sparse_attention_freq") or ())
        return older.get("sparse_index_dim", width) if has_one else None

    def _indexer(self, main: Part, width: int) -> Part:
        like: Any = main.encoding
        rotary = settings.build(
            replace(self, layout=self.indexer_layout, channels=self.indexer_channels), width,
            getattr(like, "sections", None), base=like.base, rotary_dim=like.rotary_dim, scaling=like.scaling,
        )  # fmt: skip
        return replace(
            main, name="indexer", encoding=rotary, shown=tuple(dict.fromkeys((*main.shown, "channels"))),
            is_auxiliary=True, can_cap=False, warnings=(), remarks=("it chooses the keys that attention sees",),
        )  # fmt: skip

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
        return EXTRAPOLATE if part.scheme == "none" or self._stays_near(part.name) else REROPE

    @classmethod
    def lengthen(cls, parts: Sequence[Part], request: Request, change: Change) -> None:
        lengthening.lengthen(parts, request, change)

    def _stays_near(self, name: str) -> bool:
        """Whether a longer input shows the layers of this name no longer distance."""
        return is_local(name) or self.chunked

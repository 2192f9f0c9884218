"""Rotation by the row and column of an image's patches."""

from dataclasses import dataclass
from typing import Literal

from posenc import MultiAxisRotary, checks
from posenc.functional import PairLayout
from posenc.pretrained.describe.readers.base import Part
from posenc.pretrained.describe.readers.rotary.spec import Heads
from posenc.pretrained.source.keys import Config, Key, mapping


@dataclass(frozen=True, kw_only=True)
class PatchRotation(Heads):
    """A kind that takes a base and no scaling rule."""

    base: float = 10000.0
    default_base: float | None = None  # for a config with no rope_parameters, where that has another
    base_keys: tuple[str, ...] = ("rope_parameters", "rope_theta")  # those that transformers reads it from
    layout: PairLayout = "half"

    def base_in(self, config: Config) -> float:
        given = mapping("rope_parameters", config.get("rope_scaling") or config.get("rope_parameters"))
        checks.choice("rope_type", given.pop("rope_type", given.get("type", "axial")), ("axial", "default"))
        if unknown := sorted(given.keys() - {"type", "rope_theta"}):
            raise ValueError(f"unknown scaling key {unknown[0]!r}; the rotation of patches takes only rope_theta")
        base = self.base
        if "rope_theta" in self.base_keys:
            base = config.get("rope_theta", base)
        if "rope_parameters" in self.base_keys:
            is_absent = not config.get("rope_scaling") and config.get("rope_parameters") is None
            base = given.get("rope_theta", self.default_base if is_absent and self.default_base else base)
        return checks.number("rope_theta", base, above=0)

    def keys(self) -> set[str]:
        return super().keys() | {"rope_scaling", *self.base_keys}

    def methods(self, part: Part) -> tuple[str, ...]:
        return ()


@dataclass(frozen=True, kw_only=True)
class AxialReader(PatchRotation):
    assignment: Literal["axial", "alternating"] = "axial"
    order: tuple[int, ...] | None = None
    coordinates: str = "grid"  # the function of posenc.positions that gives them
    block: Key | None = None  # for that function
    registers: Key | None = None  # which follow the class token among its prefix tokens

    def read(self, config: Config) -> list[Part]:
        rotary = MultiAxisRotary(
            self.head_width(config),
            assignment=self.assignment,
            base=self.base_in(config),
            layout=self.layout,
            order=self.order,
        )
        options = {"block": self.block.read(config)} if self.block else {}
        if self.registers:
            options["prefix_tokens"] = 1 + self.registers.read(config, 0)
        return [
            Part(
                reader=self, name=self.name, scheme="multi-axis rotary", encoding=rotary, unit="pixels",
                shown=("head_dim", "axes", "assignment", "base", "layout"),
                remarks=(f"its coordinates are {coordinates_call(self.coordinates, **options)}",),
            )
        ]  # fmt: skip


def coordinates_call(function: str, **options: int) -> str:
    """Python that gives the coordinates of an image's tokens, in the order in which the model takes them."""
    arguments = ", ".join(("rows", "columns", *(f"{name}={value}" for name, value in options.items())))
    return f"posenc.positions.{function}({arguments})"

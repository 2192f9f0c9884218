"""A learned row for each patch of an image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from posenc import Encoding, Learned, LearnedGrid
from posenc.pretrained.describe.readers.axial import coordinates_call
from posenc.pretrained.describe.readers.base import Change, ConfigReader, Part, Request, check_table_size
from posenc.pretrained.describe.readers.table import verify_loaded
from posenc.pretrained.source.keys import Config, Key


@dataclass(frozen=True, kw_only=True)
class GridReader(ConfigReader):
    tensor: str
    width: Key
    image_size: Key | None = None  # in pixels, with `patch_size`
    patch_size: Key | None = None
    cells: Key | None = None  # or how many a square table has, in a model that resizes it for each image
    side: Key | None = None  # or its height and width
    prefix_tokens: int = 0
    suffix_tokens: int = 0
    block: Key | None = None  # the side of the square blocks in which the patches come, unless that is row by row
    resizes: bool = False  # whether transformers resamples it for another size of image
    resampling: Config = field(default_factory=dict)  # and with which options of `LearnedGrid`

    def read(self, config: Config) -> list[Part]:
        shape, dim = self._shape(config), self.width.read(config)
        encoding: Encoding = LearnedGrid(shape, dim, prefix_tokens=self.prefix_tokens, device="meta", **self.resampling)
        scheme = "learned grid"
        shown: tuple[str, ...] = ("shape", "dim", "prefix_tokens")
        remarks: tuple[str, ...] = ()
        if self.resizes:
            shown += ("mode", "antialias", "align_corners")
            remarks = ("for another size of image, use .resized((rows, columns))",)
        if self.block:
            call = coordinates_call("in_blocks", block=self.block.read(config))
            remarks += (f"call it with the patches' coordinates, {call}",)
        if self.suffix_tokens:
            encoding = Learned(math.prod(shape) + self.suffix_tokens, dim, device="meta")
            scheme, shown = "learned", ("max_length", "dim", "start")
            remarks = (f"its rows are {shape[0]} x {shape[1]} patches, and then the class token",)
        size = self.image_size.pair(config) if self.image_size else None
        return [
            Part(
                reader=self, name=self.name, scheme=scheme, encoding=encoding, shown=shown, unit="pixels",
                image_size=size, ending=self.tensor, remarks=remarks,
            )
        ]  # fmt: skip

    def filled(self, part: Part, stored: Tensor) -> Part:
        return super().filled(part, stored.flatten(0, -2))  # some keep it as a map

    def methods(self, part: Part) -> tuple[str, ...]:
        return ("interpolate",) if self.image_size and not self.suffix_tokens else ()

    @classmethod
    def lengthen(cls, parts: Sequence[Part], request: Request, change: Change) -> None:
        for part in parts:
            row, grid, size = part.reader, part.encoding, request.size
            assert isinstance(row, GridReader)
            assert isinstance(grid, LearnedGrid)
            assert row.image_size is not None
            assert row.patch_size is not None
            for edge in row.patch_size.pair(change.config):
                if size % edge:
                    below = max(size // edge, 1) * edge
                    raise ValueError(
                        f"image_size={size} is no whole number of {edge}-pixel patches; try {below} or {below + edge}"
                    )
            is_list = isinstance(row.image_size.default, (list, tuple))  # such a type takes no single number
            row.image_size.write(change.config, [size, size] if is_list else size)
            check_table_size(math.prod(row._shape(change.config)), grid.weight.shape[-1])
            change.tables[str(part.tensor)] = grid.resized(row._shape(change.config)).weight.detach()

    def verify(self, part: Part, tower: nn.Module) -> str | None:
        return verify_loaded(part, tower)

    def _shape(self, config: Config) -> tuple[int, int]:
        if self.image_size and self.patch_size:
            size, patch = self.image_size.pair(config), self.patch_size.pair(config)
            return size[0] // patch[0], size[1] // patch[1]
        if self.side:
            return self.side.pair(config)
        assert self.cells is not None
        cells = self.cells.read(config)
        if math.isqrt(cells) ** 2 != cells:
            raise ValueError(f"{self.cells.name}={cells} must be the number of cells of a square grid")
        return math.isqrt(cells), math.isqrt(cells)

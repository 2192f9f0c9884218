"""ALiBi's slopes."""

from collections.abc import Sequence
from dataclasses import dataclass

from posenc import ALiBi
from posenc.pretrained.describe.readers.base import Change, ConfigReader, Part, Request, raise_limit
from posenc.pretrained.source.keys import Config, Key


@dataclass(frozen=True, kw_only=True)
class ALiBiReader(ConfigReader):
    heads: Key
    length: Key | None = None  # where transformers builds the bias for a fixed length
    trained: Key | None = None  # where a model without a limit may record the length that it was trained at
    width: Key | None = None  # given where the bias is scaled along with the scores, by 1 / sqrt(head_dim)

    def read(self, config: Config) -> list[Part]:
        encoding = ALiBi(self.heads.read(config))
        if self.width:
            scale = (self.width.read(config) // encoding.num_heads) ** -0.5
            encoding = ALiBi(encoding.num_heads, slopes=(encoding.slopes * scale).tolist())
        limit = self.length.read(config) if self.length else None
        return [
            Part(
                reader=self, name=self.name, scheme="alibi", encoding=encoding, shown=("num_heads",), length=limit,
                trained_length=limit or recorded_length(self.trained, config), hard_limit=limit is not None,
            )
        ]  # fmt: skip

    @classmethod
    def lengthen(cls, parts: Sequence[Part], request: Request, change: Change) -> None:
        for part in parts:
            assert isinstance(part.reader, ALiBiReader)
            if part.reader.length:
                raise_limit(part.reader.length, change.config, request.size)
            raise_recorded_length(part.reader.trained, change.config, request.size)


def recorded_length(key: Key | None, config: Config) -> int | None:
    """The length in training, for a model that has no limit."""
    if key is None or not key.get(config):
        return None
    original = _original(key)
    return original.read(config) if original.get(config) else key.read(config)


def raise_recorded_length(key: Key | None, config: dict[str, object], length: int) -> None:
    """transformers does not read the key, but other programs take it for the limit."""
    if key is not None and (trained := recorded_length(key, config)):
        _original(key).write(config, trained)
        key.write(config, max(length, key.read(config)))


def _original(key: Key) -> Key:
    return Key(f"original_{key.name}", None)

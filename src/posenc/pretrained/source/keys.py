"""Values in a model's config."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from posenc import checks

Config = Mapping[str, Any]
#: `extend` sets it where it writes the length before a linear rule, for an engine that multiplies that by the factor.
UNSCALED_LIMIT = "posenc_unscaled_limit"


class Key(NamedTuple):
    """A setting and its default in transformers, which lets `alias` overrule `name`. Without a name it is fixed."""

    name: str | None
    default: Any
    alias: str | None = None

    def spelling(self, config: Config) -> str:
        return self.alias if self.alias is not None and self.alias in config else str(self.name)

    def get(self, config: Config) -> Any:
        return config.get(self.spelling(config), self.default) if self.name else self.default

    def read(self, config: Config, least: int = 1) -> int:
        return checks.integer(self.spelling(config), self.get(config), least)

    def pair(self, config: Config) -> tuple[int, int]:
        """A size given as one number, or as height and width."""
        value = self.get(config)
        height, width = value if isinstance(value, (list, tuple)) and len(value) == 2 else (value, value)
        return checks.integer(self.spelling(config), height, 1), checks.integer(self.spelling(config), width, 1)

    def write(self, config: dict[str, Any], value: Any) -> None:
        config[str(self.name)] = value
        if self.alias in config:
            config[str(self.alias)] = value


def is_position_key(key: str) -> bool:
    return re.search(r"(^|_)(rope|rotary|alibi|dual_chunk)(_|$)", key) is not None


def lookup(config: Config, dotted: str, default: Any = None) -> Any:
    found: Any = config
    for key in dotted.split("."):
        found = found.get(key) if isinstance(found, Mapping) else None
    return default if found is None else found


def mapping(name: str, value: Any) -> dict[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a JSON object or null, but got {checks.describe(value)}")
    return dict(value or {})

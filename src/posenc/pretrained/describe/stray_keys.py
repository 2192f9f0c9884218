"""Top-level keys of a config that transformers does not read, or reads for only some layers.

Published configs keep those of the model's original code. Such a key misleads only where the model does otherwise.
"""

import re
from collections.abc import Sequence
from typing import Any

from posenc.pretrained.describe.readers import Part, RotaryReader
from posenc.pretrained.describe.readers.rotary import settings
from posenc.pretrained.describe.readers.rotary.spec import FRACTION, is_local
from posenc.pretrained.source.keys import Config

_LOCAL = re.compile("swa|sliding|local")
_BASE = re.compile("theta|base")


def is_in_force(key: str, config: Config, parts: Sequence[Part]) -> bool:
    """Whether the layers that the key is about do what it says, by a default or by another key."""
    concerned = _concerned(key, config, parts)
    return bool(concerned) and all(_agrees(key, config[key], part.encoding) for part in concerned)


def unfollowed_base(config: Config, parts: Sequence[Part]) -> list[str]:
    """A warning for each type of layer that takes its default base, though the config has one `rope_theta` for all."""
    base = config.get("rope_theta")
    return [
        f"transformers gives the {part.name} layers the base {part.encoding.base:g}, and not rope_theta={base!r}"
        for part in _concerned("rope_theta", config, parts)
        if base and isinstance(part.reader, RotaryReader) and part.reader.base_key is None
        if part.encoding.base != base and not _sets_its_own("rope_theta", config, part)
    ]


def _concerned(key: str, config: Config, parts: Sequence[Part]) -> list[Part]:
    """The rotations that a key is about."""
    rotary = [part for part in parts if isinstance(part.reader, RotaryReader) and part.scheme != "none"]
    if "index" in key:
        return [part for part in rotary if part.is_auxiliary]
    local = [part for part in rotary if not part.is_auxiliary and is_local(part.name)]
    full = [part for part in rotary if not part.is_auxiliary and not is_local(part.name)]
    if _LOCAL.search(key):
        return local
    has_local_twin = _BASE.search(key) and any(_LOCAL.search(str(each)) and _BASE.search(str(each)) for each in config)
    meant = full if has_local_twin else [*full, *local]
    # An entry of rope_parameters overrules the key. Where all have one, the key repeats that of the full layers.
    return [part for part in meant if not _sets_its_own(key, config, part)] or full


def _sets_its_own(key: str, config: Config, part: Part) -> bool:
    reader: Any = part.reader
    given = config.get("rope_parameters") and settings.entry(config, reader)
    return key in (given or ())


def _agrees(key: str, value: Any, rotary: Any) -> bool:
    if key.endswith("interleave"):
        return bool(value == (rotary.layout == "interleaved"))
    if key == FRACTION and isinstance(value, (int, float)):
        return bool(int(rotary.head_dim * value) == rotary.rotary_dim)
    return _BASE.search(key) is not None and value == rotary.base

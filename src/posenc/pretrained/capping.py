"""The methods that change attention itself. No config of transformers can ask for them, so posenc records its own."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from posenc import Encoding, ReRoPE, Rotary, RotaryBase, SelfExtend, checks
from posenc.pretrained.keys import Config, mapping

REROPE, SELF_EXTEND, WINDOW = METHODS = ("rerope", "self-extend", "window")
#: The key of config.json that holds a `Capping`. transformers keeps it and does nothing with it.
KEY = "posenc"


@dataclass(frozen=True)
class Capping:
    """A method and its settings, as `patch` takes them."""

    method: str
    length: int | None = None
    trained_length: int | None = None
    window: int | None = None
    group: int | None = None
    leak: float | None = None

    def __post_init__(self) -> None:
        checks.choice("method", self.method, METHODS)
        for name, least in ("length", 1), ("trained_length", 2), ("window", 1), ("group", 1):
            if getattr(self, name) is not None:
                vars(self)[name] = checks.integer(name, getattr(self, name), least)
        for name, method in ("group", SELF_EXTEND), ("leak", REROPE):
            if getattr(self, name) is not None and self.method != method:
                raise ValueError(f"{name} belongs to {method}, and {self.method} has none; leave it out")

    def completed(self, own_length: int) -> "Capping":
        """With the defaults for a model whose config provides for `own_length` tokens."""
        trained = self.trained_length or own_length
        window = self.window or max(trained // {REROPE: 2, SELF_EXTEND: 4, WINDOW: 1}[self.method], 1)
        if window > trained:
            raise ValueError(f"window={window} is over the {trained:,} tokens that the model was trained at; lower it")
        if self.method != SELF_EXTEND or self.group is not None:
            return replace(self, trained_length=trained, window=window)
        if self.length is None:
            raise ValueError("self-extend needs length=, the longest input, to choose the size of its groups")
        group = SelfExtend.for_length(Rotary(2), trained, self.length, window=window).group
        return replace(self, trained_length=trained, window=window, group=group)

    def encoding(self, rotary: RotaryBase) -> Encoding:
        """Of a completed one. The sliding window leaves the rotation as it is."""
        assert self.window is not None
        if self.method == REROPE:
            return ReRoPE(rotary, window=self.window, leak=self.leak, trained_length=self.trained_length)
        return rotary if self.group is None else SelfExtend(rotary, window=self.window, group=self.group)

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


def recorded(config: Config) -> Capping | None:
    if config.get(KEY) is None:
        return None
    settings = mapping(KEY, config[KEY])
    if unknown := sorted(settings.keys() - {each.name for each in fields(Capping)}):
        raise ValueError(f"{KEY} in the config has the unknown key {unknown[0]!r}; upgrade posenc")
    return Capping(settings.pop("method", None), **settings)

"""The methods that change attention itself, and their settings."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from posenc import CappedRotary, Encoding, ReRoPE, Rotary, RotaryBase, SelfExtend, checks

REROPE, SELF_EXTEND, WINDOW = METHODS = ("rerope", "self-extend", "window")
SINKS = 4
#: The window as a share of the trained length. That of ReRoPE and its temperature did best in docs/pretrained.md.
_WINDOWS = {REROPE: 5 / 8, SELF_EXTEND: 1 / 4, WINDOW: 1}
FAR_TEMPERATURE = 0.4
_LEAST = {"length": 1, "trained_length": 2, "window": 1, "group": 1, "capped_from": 0, "sinks": 0}
_OWNERS = {"group": SELF_EXTEND, "sinks": WINDOW}
_OWNERS |= dict.fromkeys(("leak", "capped_from", "far_temperature", "log_scale"), REROPE)


class OnlyWindowsError(ValueError):
    """Every layer that rotates has a window of its own, so the model takes any length as it is."""


@dataclass(frozen=True)
class Capping:
    """A method and its settings, as `patch` takes them."""

    method: str
    length: int | None = None
    trained_length: int | None = None
    window: int | None = None
    group: int | None = None
    leak: float | None = None
    capped_from: int | None = None
    sinks: int | None = None
    far_temperature: float | None = None
    log_scale: bool | None = None

    def __post_init__(self) -> None:
        checks.choice("method", self.method, METHODS)
        for name, least in _LEAST.items():
            if getattr(self, name) is not None:
                vars(self)[name] = checks.integer(name, getattr(self, name), least)
        if self.leak is not None:
            vars(self)["leak"] = checks.number("leak", self.leak, least=1)
        if self.far_temperature is not None:
            vars(self)["far_temperature"] = checks.number("far_temperature", self.far_temperature, above=0)
        if self.log_scale is not None:
            checks.flag("log_scale", self.log_scale)
        for name, method in _OWNERS.items():
            if getattr(self, name) is not None and self.method != method:
                raise ValueError(f"{name} belongs to {method}, and {self.method} has none; leave it out")

    def completed(self, own_length: int) -> "Capping":
        """With the defaults for a model whose config provides for `own_length` tokens."""
        trained = self.trained_length or own_length
        window = self.window or max(int(trained * _WINDOWS[self.method]), 1)
        if window > trained:
            raise ValueError(f"window={window} is over the {trained:,} tokens that the model was trained at; lower it")
        done = replace(self, trained_length=trained, window=window)
        if self.method == REROPE:
            defaults: dict[str, Any] = {"capped_from": trained, "far_temperature": FAR_TEMPERATURE, "log_scale": False}
            done = Capping(**defaults | done.settings())
        elif self.method == WINDOW and self.sinks is None:
            done = replace(done, sinks=SINKS)
        elif self.method == SELF_EXTEND and self.group is None:
            if self.length is None:
                raise ValueError("self-extend needs length=, the longest input, to choose the size of its groups")
            done = replace(done, group=SelfExtend.for_length(Rotary(2), trained, self.length, window=window).group)
        if done.max_length is not None and (self.length or 0) > done.max_length:
            raise ValueError(
                f"these settings reach only {done.max_length:,} of length={self.length} tokens within the trained "
                f"distances; lower the window, or raise the {'leak' if self.leak else 'group'}"
            )
        return done

    @property
    def max_length(self) -> int | None:
        """Of a completed one: the longest input with no untrained distance, where distances keep growing."""
        assert self.window is not None
        assert self.trained_length is not None
        tokens_per_position = self.group or self.leak
        if tokens_per_position is None:
            return None
        return self.window + math.floor((self.trained_length - self.window) * tokens_per_position)

    def for_length(self, length: int) -> "Capping":
        """The same method for another longest input. Self-Extend's groups are chosen again."""
        return self if length == self.length else replace(self, length=length, group=None)

    def encoding(self, rotary: RotaryBase) -> CappedRotary:
        """Of a completed one. That of the sliding window gives the distance of its sinks."""
        assert self.window is not None
        if self.method == WINDOW:
            return ReRoPE(rotary, window=self.window)
        if self.group is not None:
            return SelfExtend(rotary, window=self.window, group=self.group, max_length=self.max_length)
        return ReRoPE(
            rotary, window=self.window, leak=self.leak, trained_length=self.trained_length if self.log_scale else None,
            capped_from=self.capped_from or 0, max_length=self.max_length, far_temperature=self.far_temperature or 1.0,
        )  # fmt: skip

    def around(self, encoding: Encoding) -> CappedRotary | None:
        """The one encoding that does what this method does with `encoding`, if there is one."""
        if self.method == WINDOW or not isinstance(encoding, Rotary):
            return None
        return None if encoding.scaling and encoding.scaling.depends_on_length else self.encoding(encoding)

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

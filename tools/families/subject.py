"""A small model under study, and what our rows make of it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from posenc.pretrained.describe.readers import Part, reader_from
from posenc.pretrained.source.weight_names import names_ending
from tools.families import tiny, tracing
from tools.families.tiny import Raw, Refusal

Row = dict[str, Any]


@dataclass
class Subject:
    start: Raw  # the type with its defaults
    raw: Raw  # the same, made small
    model: Any
    cells: tuple[int, int] | None = None  # the rows and columns of its image, where that is not of the usual size

    @classmethod
    def of(cls, start: Raw) -> "Subject":
        failure: Exception | None = None
        for small in tiny.small_configs(start):
            try:
                subject = cls(start, small, tiny.build_if_small(small))
                subject.traces  # noqa: B018 (it must run)
                return subject
            except Refusal as refusal:
                failure = failure or refusal
            except Exception as error:
                failure = failure or error
        if isinstance(failure, Refusal):
            raise failure
        raise Refusal("it could not be run small, on plain tokens, images or sound") from failure

    def changed(self, **changes: Any) -> "Subject":
        return Subject(self.start, self.raw | changes, tiny.build(self.raw | changes))

    @cached_property
    def defaults(self) -> Any:
        with suppress(Exception):
            return tiny.config_of(self.start)
        return tiny.config_of(tiny.runnable(self.start))

    def key(self, *attributes: str) -> Any:
        """That of the first attribute which the config has."""
        return next(filter(None, (tiny.key_of(self.defaults, attribute) for attribute in attributes)), None)

    @cached_property
    def inputs(self) -> dict[str, Any]:
        return tiny.inputs(self.model, 0, cells=self.cells)

    @property
    def takes_images(self) -> bool:
        return any(name.startswith(("pixel_values", "grid_thw")) for name in self.inputs)

    @cached_property
    def traces(self) -> list[tracing.Trace]:
        """On two different inputs."""
        return [tracing.trace(self.model, tiny.inputs(self.model, seed, cells=self.cells)) for seed in (0, 1)]

    @cached_property
    def on_identical_tokens(self) -> tracing.Trace:
        return tracing.trace(self.model, self.inputs, identical_tokens=True)

    @cached_property
    def saved(self) -> dict[str, str]:
        return tiny.saved_names(self.model)

    def ending(self, tensor: str) -> str:
        """How its name ends in a checkpoint, whatever holds this model."""
        words = self.saved.get(tensor, tensor).split(".")
        while words[0] in ("model", "text_model", "vision_model", "vision_tower", "transformer") and len(words) > 2:
            if len(names_ending(self.saved.values(), ".".join(words[1:]))) > 1:
                break
            words.pop(0)
        return ".".join(words)

    def parts(self, row: Row) -> list[Part]:
        """As `load` would give them, had this model been saved."""
        kind, state, parts = reader_from(row), self.model.state_dict(), []
        tensors = {saved: name for name, saved in self.saved.items()}
        for part in kind.read(self.raw):
            found = {ending: names_ending(tensors, ending) for ending in part.endings}
            if any(len(names) > 1 or (part.needs_weights and not names) for names in found.values()):
                raise ValueError(f"not exactly one tensor has each of these endings: {found}")
            name_of = {ending: tensors[names[0]] for ending, names in found.items() if names}
            if part.weights:
                part = kind.with_tensors(part, {name: state[name_of[end]] for name, end in part.weights.items()})
            elif name_of:
                part = kind.filled(replace(part, tensor=name_of[part.ending]), state[name_of[part.ending]])
            parts.append(part)
        return parts


def compact(row: Row) -> Row:
    """Without the fields that have their defaults."""
    given = {
        name: value
        for name, value in row.items()
        if value is not None or name in ("base_key", "fraction_key", "default_rule")
    }
    whole = reader_from(given)
    for name in list(given.keys() - {"kind"}):
        with suppress(TypeError):  # the field is required
            if reader_from(shorter := {key: value for key, value in given.items() if key != name}) == whole:
                given = shorter
    return given

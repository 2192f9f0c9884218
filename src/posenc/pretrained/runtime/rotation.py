"""posenc's rotation inside a loaded transformers model.

A model computes its angles in one module, and each attention layer applies them by calling a global function.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from posenc import RotaryBase, functional
from posenc.functional import Channels, PairLayout
from posenc.pretrained.describe.readers.base import Part
from posenc.pretrained.describe.readers.rotary import settings
from posenc.pretrained.describe.readers.rotary.spec import RotarySpec, is_local
from posenc.pretrained.runtime import interface, redirection
from posenc.pretrained.runtime.angles import TOLERANCE, ExactAngles, difference, is_dynamic, rotary_modules
from posenc.pretrained.runtime.redirection import APPLY
from posenc.scaling import LongRoPE, Scaling

#: Frequencies that were cast to bfloat16 with the rest of a model are this far off, relatively.
_ROUNDING = 2**-7
_TOKENS = 8


def plan(parts: Sequence[Part], tower: Any, scaling: Scaling | None, length: int | None) -> Callable[[], None]:
    """Check all that can fail, and return the function that puts a tower's rotary parts into the loaded tower."""
    parts = in_use(parts, tower)
    reader: Any = parts[0].reader
    modules = _replaceable(reader, tower)
    layers = _layers(tower, reader) if reader.operands else []
    scaled = _checked(parts, tower, scaling, [layer for layer, _ in layers])

    def apply() -> None:
        for parent, name, original in modules:
            setattr(parent, name, ExactAngles(original, scaled, None if reader.operands else reader.angles, length))
        for layer, patched in layers:
            redirection.become(layer, patched)

    return apply


def angles_for(parts: Sequence[Part], tower: Any, scaling: Scaling | None, capped_from: int) -> list[Any]:
    """In place of each rotary module, one for the model's own rotation. It changes the angles only where it must."""
    reader: Any = parts[0].reader
    modules, length = _replaceable(reader, tower), parts[0].length or 0
    scaled = _checked(parts, tower, scaling, [])
    rules = [rule for each in scaled.values() if (rule := getattr(each, "scaling", None)) and rule.depends_on_length]
    # Far keys are moved by the frequencies for `length`, so those must be in force wherever distances are capped.
    is_settled = all(capped_from >= (rule.original_length if isinstance(rule, LongRoPE) else length) for rule in rules)

    def defers_below(own: nn.Module) -> float:
        if scaling is not None or not is_settled:
            return 0
        if loses_long_factors(parts):
            return parts[0].trained_length or 0
        return length if parts[0].hard_limit or is_dynamic(own) else math.inf

    return [
        (at, name, ExactAngles(own, scaled, reader.angles, length, True, defers_below(own)))
        for at, name, own in modules
    ]


def loses_long_factors(parts: Sequence[Part]) -> bool:
    """Whether transformers alone would keep LongRoPE's short factors past the original length."""
    return any(getattr(part.reader, "short_only", False) and part.rule == "LongRoPE" for part in parts)


def in_use(parts: Sequence[Part], tower: nn.Module) -> list[Part]:
    """A config may have an entry for a type of layer that its model lacks."""
    kinds: list[Any] = [getattr(module, "layer_types", None) for _, _, module in rotary_modules(tower)]
    readers: list[Any] = [part.reader for part in parts]
    return [
        part
        for part, reader in zip(parts, readers, strict=True)
        if reader.layer_type is None or not all(kinds) or any(reader.layer_type in each for each in kinds)
    ]


def verify(parts: Sequence[Part], tower: nn.Module) -> str | None:
    """transformers passes over what it does not understand in a config, so see what it made of this one."""
    compared = [part for part in in_use(parts, tower) if part.length is not None]
    if all(part.hard_limit for part in compared) and not rotary_modules(tower):
        return None  # a fixed table takes no rule, and older releases keep it in each layer
    for part in compared:
        reader: Any = part.reader
        rotary: Any = part.encoding
        modules = [module for _, _, module in rotary_modules(tower)]
        if reader.scaled_layers and part.rule:  # it keeps a second module for the layers that are not scaled
            modules = [module for module in modules if getattr(module, "rope_type", None) != "default"]
        errors = (
            difference(module, rotary, reader.layer_type, reader.angles, length)
            for module in modules
            for length in ((2,) if loses_long_factors([part]) else (2, part.length or 0))
        )
        if max(errors, default=1) > TOLERANCE:
            raise ValueError("this release of transformers computes other frequencies from the config than were meant")
    return "frequencies" if compared else None


def undo(model: nn.Module) -> None:
    """Take out what `plan` and `capped_layers.plan` put in."""
    for module in list(model.modules()):
        for name, child in list(module.named_children()):
            if isinstance(child, ExactAngles):
                setattr(module, name, child.original)
        interface.remove(module)
        if type(module) is not redirection.unpatched(module):
            redirection.become(module, redirection.unpatched(module))


def _replaceable(reader: RotarySpec, tower: Any) -> list[tuple[nn.Module, str, nn.Module]]:
    modules = rotary_modules(tower)
    if not reader.patchable or not modules:
        model_type = tower.config.model_type
        raise ValueError(f"patch cannot replace the angles of {model_type}; use from_config in code of your own")
    return modules


def _checked(
    parts: Sequence[Part], tower: Any, scaling: Scaling | None, layers: list[nn.Module]
) -> dict[Any, RotaryBase]:
    """The new encodings by type of layer."""
    reader: Any = parts[0].reader
    own: dict[Any, Any] = {part.reader.layer_type: part.encoding for part in parts}  # type: ignore[attr-defined]
    originals = {type(module): module for _, _, module in rotary_modules(tower)}.values()
    changes = [_is_changed(original, _check(original, tower.config, own, reader, layers)) for original in originals]
    if any(changes) and scaling is None:
        raise ValueError(
            "this model's frequencies are not those of its config, and patch would put them back; "
            "set the rule in model.config and build the model again, or pass it as scaling="
        )
    return {name: _with_rule(part, scaling) for name, part in zip(own, parts, strict=True)}


def _with_rule(part: Part, scaling: Scaling | None) -> RotaryBase:
    old: Any = part.encoding
    reader: Any = part.reader
    if scaling is None or (reader.layer_type and is_local(reader.layer_type)):
        return old  # type: ignore[no-any-return]
    sections = getattr(old, "sections", None)
    return settings.build(reader, old.head_dim, sections, base=old.base, rotary_dim=old.rotary_dim, scaling=scaling)


def _check(original: Any, config: Any, rotaries: dict[Any, Any], reader: RotarySpec, layers: list[Any]) -> nn.Module:
    """Raise unless the model's own code computes what is about to replace it. Return a new module like `original`."""
    with torch.device("cpu"), torch.no_grad():
        fresh = type(original)(config)
        for layer_type, rotary in rotaries.items():
            if (error := difference(fresh, rotary, layer_type, reader.angles, _TOKENS)) > TOLERANCE:
                raise _mismatch(config, f"its frequencies differ by {error:.2g}, relatively")
            for function in {redirection.globals_read_by(layer)[APPLY] for layer in layers}:
                if (error := _rotation_error(function, fresh, rotary, layer_type, reader)) > TOLERANCE:
                    raise _mismatch(config, f"its {APPLY} differs by {error:.2g} from layout={reader.layout!r}")
    return fresh  # type: ignore[no-any-return]


def _is_changed(original: nn.Module, fresh: nn.Module) -> bool:
    """A dynamic rule changes its own frequencies, and keeps the first ones."""
    if is_dynamic(original) or "longrope" in str(getattr(original, "rope_type", "")):
        return False
    now = dict(original.named_buffers())
    return any(
        name not in now
        or now[name].shape != values.shape
        or not (now[name].is_meta or torch.allclose(now[name].cpu().float(), values, _ROUNDING, 1e-7))
        for name, values in fresh.named_buffers()
        if name.endswith("inv_freq")
    )


def _rotation_error(function: Any, module: nn.Module, rotary: Any, layer_type: str | None, reader: RotarySpec) -> float:
    x = torch.randn(1, _TOKENS, _TOKENS, rotary.rotary_dim, generator=torch.Generator().manual_seed(0))
    arguments = (x, torch.arange(_TOKENS)[None], *filter(None, [layer_type]))
    ours = _rotation_for(reader)
    exact = ExactAngles(module, {layer_type: rotary}, None, None)
    results = [
        turn(*[x] * reader.operands, *angles(*arguments)) for turn, angles in ((function, module), (ours, exact))
    ]
    theirs, mine = (result[0] if reader.operands == 2 else result for result in results)
    return float((theirs - mine).abs().max())


def _mismatch(config: Any, cause: str) -> ValueError:
    return ValueError(
        f"this {config.model_type} does not rotate as its family says, so it was not patched: {cause}; "
        "for a type of your own, give register_family the differences"
    )


@dataclass(frozen=True)
class _ApplyRotary:
    """In place of transformers' function, where that turns one tensor."""

    layout: PairLayout
    channels: Channels
    heads_axis: int

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int | None = None) -> Tensor:
        """GPT-J calls these two sin and cos, but passes them on in the order that `ExactAngles` gave."""
        seq_dim = 3 - (unsqueeze_dim or self.heads_axis)  # that argument is the axis of the heads
        return functional.rotate(x, cos, sin, layout=self.layout, channels=self.channels, seq_dim=seq_dim)


@dataclass(frozen=True)
class _ApplyRotaryToBoth:
    one: _ApplyRotary

    def __call__(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
        return self.one(q, cos, sin, unsqueeze_dim), self.one(k, cos, sin, unsqueeze_dim)


def _rotation_for(reader: RotarySpec) -> Callable[..., Any]:
    one = _ApplyRotary(reader.layout, reader.channels, 2 if reader.angles == "sines first" else 1)
    return one if reader.operands == 1 else _ApplyRotaryToBoth(one)


def _layers(tower: nn.Module, reader: RotarySpec) -> list[tuple[nn.Module, type]]:
    """Each attention layer, and the class that it is to have."""
    layers = redirection.layers_using(APPLY, tower)
    if not layers:
        raise ValueError(f"no layer of {type(tower).__name__} calls {APPLY}; patch before other libraries change it")
    rotation = _rotation_for(reader)
    return [(layer, redirection.subclass(redirection.unpatched(layer), rotation)) for layer in layers]

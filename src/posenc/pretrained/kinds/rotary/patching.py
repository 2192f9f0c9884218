"""posenc's rotation inside a loaded transformers model.

A model computes its angles in one module, and each attention layer applies them by calling a global function.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from posenc import RotaryBase, functional
from posenc.pretrained.kinds.base import Part
from posenc.pretrained.kinds.rotary import redirection, settings
from posenc.pretrained.kinds.rotary.angles import TOLERANCE, Angles, difference, is_dynamic, rotary_modules
from posenc.pretrained.kinds.rotary.spec import Rotation, is_local
from posenc.scaling import LongRoPE, Scaling

_APPLY = "apply_rotary_pos_emb"
#: Frequencies that were cast to bfloat16 with the rest of a model are this far off, relatively.
_ROUNDING = 2**-7
_TOKENS = 8


def plan(parts: Sequence[Part], tower: Any, scaling: Scaling | None, length: int | None) -> Callable[[], None]:
    row: Any = parts[0].row
    modules = _replaceable(row, tower)
    layers = _layers(tower, row) if row.operands else []
    scaled = _checked(parts, tower, scaling, [type(layer) for layer, _ in layers])

    def apply() -> None:
        for parent, name, original in modules:
            setattr(parent, name, Angles(original, scaled, None if row.operands else row.angles, length))
        for layer, patched in layers:
            redirection.become(layer, patched)

    return apply


def angles_for(parts: Sequence[Part], tower: Any, scaling: Scaling | None, capped_from: int) -> list[Any]:
    """In place of each rotary module, one for the model's own rotation. It changes the angles only where it must."""
    row: Any = parts[0].row
    modules, length = _replaceable(row, tower), parts[0].length or 0
    scaled = _checked(parts, tower, scaling, [])
    rules = [rule for each in scaled.values() if (rule := getattr(each, "scaling", None)) and rule.depends_on_length]
    # Far keys are moved by the frequencies for `length`, so those must be in force wherever distances are capped.
    is_settled = all(capped_from >= (rule.original_length if isinstance(rule, LongRoPE) else length) for rule in rules)

    def defers_below(own: nn.Module) -> float:
        if scaling is not None or not is_settled:
            return 0
        return length if parts[0].hard_limit or is_dynamic(own) else math.inf

    return [(at, name, Angles(own, scaled, row.angles, length, True, defers_below(own))) for at, name, own in modules]


def undo(model: nn.Module) -> None:
    for module in list(model.modules()):
        for name, child in list(module.named_children()):
            if isinstance(child, Angles):
                setattr(module, name, child.original)
        if type(module) is not redirection.unpatched(module):
            redirection.become(module, redirection.unpatched(module))


def _replaceable(row: Rotation, tower: Any) -> list[tuple[nn.Module, str, nn.Module]]:
    modules = rotary_modules(tower)
    if not row.patchable or not modules:
        model_type = tower.config.model_type
        raise ValueError(f"patch cannot replace the angles of {model_type}; use from_config in code of your own")
    return modules


def _checked(parts: Sequence[Part], tower: Any, scaling: Scaling | None, layers: list[type]) -> dict[Any, RotaryBase]:
    """The new encodings by type of layer."""
    row: Any = parts[0].row
    own: dict[Any, Any] = {part.row.layer_type: part.encoding for part in parts}  # type: ignore[attr-defined]
    originals = {type(module): module for _, _, module in rotary_modules(tower)}.values()
    changes = [_is_changed(original, _check(original, tower.config, own, row, layers)) for original in originals]
    if any(changes) and scaling is None:
        raise ValueError(
            "this model's frequencies are not those of its config, and patch would put them back; "
            "set the rule in model.config and build the model again, or pass it as scaling="
        )
    return {name: _with_rule(part, scaling) for name, part in zip(own, parts, strict=True)}


def _with_rule(part: Part, scaling: Scaling | None) -> RotaryBase:
    old: Any = part.encoding
    row: Any = part.row
    if scaling is None or (row.layer_type and is_local(row.layer_type)):
        return old  # type: ignore[no-any-return]
    sections = getattr(old, "sections", None)
    return settings.build(row, old.head_dim, sections, base=old.base, rotary_dim=old.rotary_dim, scaling=scaling)


def _check(original: Any, config: Any, rotaries: dict[Any, Any], row: Rotation, layers: list[Any]) -> nn.Module:
    """Raise unless the model's own code computes what is about to replace it. Return a new module like `original`."""
    with torch.device("cpu"), torch.no_grad():
        fresh = type(original)(config)
        for layer_type, rotary in rotaries.items():
            if (error := difference(fresh, rotary, layer_type, row.angles, _TOKENS)) > TOLERANCE:
                raise _mismatch(config, f"its frequencies differ by {error:.2g}, relatively")
            for kind in set(layers):
                function = inspect.unwrap(getattr(kind, "_unpatched", kind).forward).__globals__[_APPLY]
                if (error := _rotation_error(function, fresh, rotary, layer_type, row)) > TOLERANCE:
                    raise _mismatch(config, f"its {_APPLY} differs by {error:.2g} from layout={row.layout!r}")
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


def _rotation_error(function: Any, module: nn.Module, rotary: Any, layer_type: str | None, row: Rotation) -> float:
    x = torch.randn(1, _TOKENS, _TOKENS, rotary.rotary_dim, generator=torch.Generator().manual_seed(0))
    arguments = (x, torch.arange(_TOKENS)[None], *filter(None, [layer_type]))
    ours = _rotation(row.operands, row.layout, row.channels, row.angles == "sines first")
    exact = Angles(module, {layer_type: rotary}, None, None)
    results = [turn(*[x] * row.operands, *angles(*arguments)) for turn, angles in ((function, module), (ours, exact))]
    theirs, mine = (result[0] if row.operands == 2 else result for result in results)
    return float((theirs - mine).abs().max())


def _mismatch(config: Any, cause: str) -> ValueError:
    return ValueError(
        f"this {config.model_type} does not rotate as its family says, so it was not patched: {cause}; "
        "for a type of your own, give register_family the differences"
    )


@cache
def _rotation(operands: int, layout: Any, channels: Any, heads_last: bool) -> Callable[..., Any]:
    def one(x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 2 if heads_last else 1) -> Tensor:
        """GPT-J calls these two sin and cos, but passes them on in the order that `Angles` gave."""
        seq_dim = 3 - unsqueeze_dim  # that argument is the axis of the heads
        return functional.rotate(x, cos, sin, layout=layout, channels=channels, seq_dim=seq_dim)

    def both(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
        return one(q, cos, sin, unsqueeze_dim), one(k, cos, sin, unsqueeze_dim)

    return one if operands == 1 else both


def _layers(tower: nn.Module, row: Rotation) -> list[tuple[nn.Module, type]]:
    """Each attention layer, and the class that it is to have."""
    layers = redirection.layers_using(_APPLY, tower)
    if not layers:
        raise ValueError(f"no layer of {type(tower).__name__} calls {_APPLY}; patch before other libraries change it")
    rotation = _rotation(row.operands, row.layout, row.channels, row.angles == "sines first")
    return [(layer, _subclass(redirection.unpatched(layer), rotation)) for layer in layers]


@cache
def _subclass(original: Any, rotation: Callable[..., Any]) -> type:
    return redirection.subclass(original, _APPLY, rotation)

"""posenc's encodings inside a loaded transformers model."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import nn

from posenc import RotaryBase, _extras, checks
from posenc.pretrained.describe import families
from posenc.pretrained.describe.description import Tower, own_tower
from posenc.pretrained.runtime import capped_layers, rotation, saving
from posenc.pretrained.source import record
from posenc.pretrained.source.capping import Capping
from posenc.scaling import Scaling

Network = TypeVar("Network", bound=nn.Module)


def patch(
    model: Network,
    *,
    scaling: Scaling | None = None,
    length: int | None = None,
    method: str | None = None,
    trained_length: int | None = None,
    window: int | None = None,
    group: int | None = None,
    leak: float | None = None,
    capped_from: int | None = None,
    sinks: int | None = None,
    far_temperature: float | None = None,
    log_scale: bool | None = None,
) -> Network:
    """Give a loaded rotary model exact angles, or a `method` for longer input, and return it. `unpatch` undoes this.

    No other instance changes, and nor do the weights. The settings are read from `model.config` now, and the model's
    own code is run on them: if it differs from ours, nothing is patched. Patching again replaces the earlier patch,
    except that a method stays unless another is named.

    The config records a `method` or a `scaling`, so that `save_pretrained` writes a folder like those of `extend`.

    Args:
        scaling: a rule to use in place of the config's. Sliding-window layers with a base of their own keep theirs.
        length: the length that `DynamicNTK` and `LongRoPE` scale for. Without it each row uses its own highest
            position; with it, cached decoding equals one full pass. With a method, it is the longest input.
        method: `"rerope"`, `"self-extend"` or `"window"`, for a causal model. Input no longer than the trained length,
            or for Self-Extend than its window, takes the model's own path.
        trained_length: by default the length that the config provides for.
        window: by default five eighths, a quarter or the whole of that, in the order of the methods.
        group: for `SelfExtend`; by default one that keeps `length` well within the trained distances.
        leak: for `ReRoPE`, and so is `capped_from`, which by default is the trained length.
        sinks: how many first tokens stay in view of the sliding window, at the distance of its edge; by default 4.
        far_temperature: for `ReRoPE`; by default 0.4.
        log_scale: whether ReRoPE scales later queries by the log of their position; by default it does not.

    Examples:
        >>> import torch
        >>> from transformers import LlamaConfig, LlamaModel
        >>> model = LlamaModel(LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=1))
        >>> ids = torch.tensor([[5, 6, 7]])
        >>> torch.allclose(patch(model)(ids)[0], unpatch(model)(ids)[0], atol=1e-5)
        True
    """
    _extras.require("transformers")
    length = None if length is None else checks.integer("length", length, 1)
    settings: dict[str, Any] = {"trained_length": trained_length, "window": window, "group": group, "leak": leak}
    settings |= {"capped_from": capped_from, "sinks": sinks, "far_temperature": far_temperature, "log_scale": log_scale}
    if method is None and (given := [name for name, value in settings.items() if value is not None]):
        raise ValueError(f"{given[0]} is a setting of a method; pass method='rerope', 'self-extend' or 'window'")
    capping = None if method is None else Capping(method, length, **settings)
    whole = _whole(_checked(model), is_recorded=capping is not None or scaling is not None)
    roots = _roots(whole)
    if capping is None and roots and (kept := record.method_in(earlier := saving.recorded(roots[0]))):
        capping, scaling = kept.for_length(length) if length else kept, scaling or record.rule_in(earlier)

    with ExitStack() as stack:  # all that can fail comes before the first change
        for root in roots:
            stack.enter_context(saving.as_source(root))
        plans = [_plan(root, scaling, length, capping) for root in roots]
    if not any(plan.steps for plan in plans):
        raise _refusal(model, capping)
    _undo(whole)
    for root, plan in zip(roots, plans, strict=True):
        for step in plan.steps:
            step()
        if plan.steps:
            saving.write(root, record.of(plan.capping, scaling, length), plan.limits)
        saving.rename(root)
    return model


def unpatch(model: Network) -> Network:
    """Give a model its own rotation and config back, and return it. One that is not patched stays as it is."""
    whole = _whole(_checked(model))
    _undo(whole)
    for root in _roots(whole):
        saving.rename(root)
    return model


def _whole(model: Any, is_recorded: bool = False) -> nn.Module:
    """The model whose config must say what `model` runs."""
    holder = saving.holder(model)
    if holder is None:
        return model  # type: ignore[no-any-return]
    if holder.config is model.config:
        return holder  # type: ignore[no-any-return]
    if is_recorded or saving.recorded(holder)[record.KEY]:
        name = type(holder).__name__
        raise ValueError(f"this is a part of a {name}, which would be saved without the change; pass the whole model")
    return model  # type: ignore[no-any-return]


@dataclass
class _Changes:
    steps: list[Callable[[], None]] = field(default_factory=list)
    capping: Capping | None = None  # with its defaults
    limits: list[tuple[Any, str]] = field(default_factory=list)  # as `saving.write` takes them


def _plan(root: nn.Module, scaling: Scaling | None, length: int | None, capping: Capping | None) -> _Changes:
    plan = _Changes()
    for module, tower in _described(root):
        parts = tower.rotary_parts
        if parts and capping is None:
            plan.steps.append(rotation.plan(parts, module, scaling, length))
        elif parts and capping is not None and tower.causal:
            plan.steps.append(capped_layers.plan(parts, module, scaling, capping))
            plan.capping = capping.completed(parts[0].length or 0)
            reader: Any = parts[0].reader
            plan.limits.append((module, reader.length.spelling(tower.config)))
    return plan


def _refusal(model: nn.Module, capping: Capping | None) -> ValueError:
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    if model_type:
        families.family(model_type)  # it says why, if the type is not known
    found = [tower for _, tower in _described(model)]
    if capping is not None and found and not any(tower.causal for tower in found):
        return ValueError(f"{capping.method} needs a causal language model, but this {model_type} looks both ways")
    if any(part.unit == "pixels" and isinstance(part.encoding, RotaryBase) for tower in found for part in tower.parts):
        return ValueError(f"{model_type} rotates only the patches of images, which patch leaves as they are")
    if any(part.scheme == "rotary" for tower in found for part in tower.parts):
        return ValueError(f"patch cannot replace the angles of {model_type}; use from_config in code of your own")
    needs = "patch" if capping is None else capping.method
    return ValueError(f"{needs} needs a rotary model of transformers, but got {model_type or type(model).__name__}")


def _undo(model: nn.Module) -> None:
    rotation.undo(model)
    for root in _roots(model):
        saving.erase(root)


def _described(model: nn.Module) -> Iterator[tuple[Any, Tower]]:
    for module in towers(model):
        model_type = module.config.model_type
        if families.is_known(model_type) and (family := families.family(model_type)).rows:
            yield module, own_tower(model_type, family, module.config.to_dict())


def _roots(module: nn.Module) -> list[Any]:
    """The outermost modules that have a config."""
    if hasattr(getattr(module, "config", None), "model_type"):
        return [module]
    return [root for child in module.children() for root in _roots(child)]


def towers(module: nn.Module, outer: str | None = None) -> list[Any]:
    """Each module whose config is of another type than that of the module round it."""
    model_type = getattr(getattr(module, "config", None), "model_type", outer)
    return [module] * (model_type != outer) + [
        each for child in module.children() for each in towers(child, model_type)
    ]


def _checked(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a loaded model, but got {checks.describe(model)}; call from_pretrained first")
    return model

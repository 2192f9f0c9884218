"""posenc's encodings inside a loaded transformers model."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from posenc import RotaryBase, checks
from posenc.pretrained import families, kinds
from posenc.pretrained.capping import Capping
from posenc.pretrained.description import own_tower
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
) -> Network:
    """Give a loaded rotary model exact angles, or a `method` for longer input, and return it. `unpatch` undoes this.

    No other instance changes, and nor do the weights, the config or what `save_pretrained` writes. The settings are
    read from `model.config` now, and the model's own code is run on them: if it differs from ours, nothing is patched.
    Patching again replaces the earlier patch.

    Args:
        scaling: a rule to use in place of the config's. Sliding-window layers with a base of their own keep theirs.
        length: the length that `DynamicNTK` and `LongRoPE` scale for. Without it each row uses its own highest
            position; with it, cached decoding equals one full pass. With a method, it is the longest input.
        method: `"rerope"`, `"self-extend"` or `"window"`, for a causal model. Input no longer than the window takes the
            model's own path, except that `LongRoPE` is fixed at the factors for the model's full length.
        trained_length: by default the length that the config provides for.
        window: by default a half, a quarter or the whole of that, in the order of the methods.
        group: for `SelfExtend`; by default one that keeps `length` well within the trained distances.
        leak: for `ReRoPE`.

    Examples:
        >>> import torch
        >>> from transformers import LlamaConfig, LlamaModel
        >>> model = LlamaModel(LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=1))
        >>> ids = torch.tensor([[5, 6, 7]])
        >>> torch.allclose(patch(model)(ids)[0], unpatch(model)(ids)[0], atol=1e-5)
        True
    """
    length = None if length is None else checks.integer("length", length, 1)
    settings: dict[str, Any] = {"trained_length": trained_length, "window": window, "group": group, "leak": leak}
    if method is None and (given := [name for name, value in settings.items() if value is not None]):
        raise ValueError(f"{given[0]} is a setting of a method; pass method='rerope', 'self-extend' or 'window'")
    capping = None if method is None else Capping(method, length, **settings)
    plans: list[Callable[[], None]] = []  # all that can fail comes before the first change
    turns_patches = False
    for module in towers(_checked(model)):
        model_type = module.config.model_type
        if families.is_known(model_type) and (family := families.family(model_type)).rows:
            for kind, parts in own_tower(model_type, family, module.config.to_dict()).by_kind().items():
                turns_patches |= any(part.unit == "pixels" and isinstance(part.encoding, RotaryBase) for part in parts)
                if capping is None:
                    plans += filter(None, [kind.patch(parts, module, scaling, length)])
                elif family.causal:
                    plans += filter(None, [kind.cap(parts, module, scaling, capping)])
    if not plans:
        model_type = getattr(getattr(model, "config", None), "model_type", None)
        family_of_whole = families.family(model_type) if model_type else None  # it says why, if the type is not known
        if capping is not None and family_of_whole is not None and family_of_whole.rows and not family_of_whole.causal:
            raise ValueError(f"{method} needs a causal language model, but got {model_type}")
        if turns_patches:
            raise ValueError(f"{model_type} rotates only the patches of images, which patch leaves as they are")
        needs = method or "patch"
        raise ValueError(f"{needs} needs a rotary model of transformers, but got {model_type or type(model).__name__}")
    unpatch(model)
    for apply in plans:
        apply()
    return model


def unpatch(model: Network) -> Network:
    """Give a model its own rotation back, and return it. One that is not patched stays as it is. See `patch`."""
    _checked(model)
    for kind in kinds.in_use():
        kind.unpatch(model)
    return model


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

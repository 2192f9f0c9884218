"""Putting ReRoPE, Self-Extend or a sliding window into a loaded transformers model."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, get_args

import torch
from torch import Tensor, nn

from posenc import Rotary
from posenc.functional import PairLayout
from posenc.pretrained.describe.readers.base import Part
from posenc.pretrained.runtime import interface, redirection, rotation
from posenc.pretrained.runtime.angles import ExactAngles, is_dynamic, own_modules, rotary_modules
from posenc.pretrained.runtime.attention import Capped, check_implementation
from posenc.pretrained.source.capping import WINDOW, Capping, OnlyWindowsError
from posenc.scaling import Scaling

#: How far a layer's keys may be from those expected, as a share of their size. Rounding to bfloat16 makes 0.02.
_TOLERANCE = 0.1
_FAR = 1000  # the position at which they are compared, if the model has so many


def plan(parts: Sequence[Part], tower: Any, scaling: Scaling | None, given: Capping) -> Callable[[], None]:
    """As `rotation.plan`, with a method that changes the attention of a causal model."""
    parts = rotation.in_use(parts, tower)
    config, own_length = tower.config, parts[0].length
    assert own_length is not None
    capping = given.completed(own_length)
    layers, unbounded = _layers(tower, capping)
    angles = rotation.angles_for(parts, tower, scaling, capping.capped_from or 0)
    with _trial(tower, angles, layers) as keys, torch.no_grad():
        position = min(_FAR, own_length - 1)
        ids = torch.full((2, 1), config.vocab_size // 2, device=tower.device)
        tower.base_model(input_ids=ids, position_ids=ids.new_tensor([[0], [position]]), use_cache=False)
    rotaries = list(angles[0][2].rotaries.values())
    functions = {}
    for layer, key in keys.items():
        rotary = _rotary_of(key, rotaries, position, own_length, config, capping)
        if layer in unbounded and (rotary is not None or capping.method == WINDOW):
            if getattr(layer, "is_causal", True) is False:
                raise _refusal(config, capping, "it looks both ways")
            functions[layer] = Capped(capping, rotary)
    if not functions:
        raise _all_local(config, capping)

    def apply() -> None:
        for parent, name, module in angles:
            setattr(parent, name, module)
            if is_dynamic(module.original):  # it reads the limit at each call, and that is about to rise
                module.original.config = copy.deepcopy(module.original.config)
        for layer, function in functions.items():
            interface.install(layer, function)

    return apply


def check(parts: Sequence[Part], tower: Any, given: Capping) -> None:
    """Raise what `plan` would, as far as that needs no weights."""
    _layers(tower, given.completed(rotation.in_use(parts, tower)[0].length or 0))


def _layers(tower: Any, capping: Capping) -> tuple[list[nn.Module], list[nn.Module]]:
    """The attention layers, and those among them that have no window of their own."""
    config, layers = tower.config, redirection.layers_using(interface.FUNCTIONS, tower)
    check_implementation(config._attn_implementation)
    has_indexer = any(type(module).__name__.endswith("Indexer") for module in own_modules(tower))
    if not layers or has_indexer:
        raise _refusal(config, capping, "its layers choose which keys to see" if has_indexer else "it has its own")
    unbounded = [layer for layer in layers if not _is_local(layer, config, capping)]
    if not unbounded:
        raise _all_local(config, capping)
    return layers, unbounded


@contextmanager
def _trial(
    tower: Any, angles: list[tuple[nn.Module, str, ExactAngles]], layers: list[nn.Module]
) -> Iterator[dict[Any, Any]]:
    """The model in eval mode with the new angles, recording its keys. Afterwards it is as it was."""
    children = [(parent, name, getattr(parent, name)) for parent, name, _ in rotary_modules(tower)]
    classes = [type(layer) for layer in layers]
    modes = {module: module.training for module in tower.modules()}
    configs = [layer.config for layer in layers]
    keys: dict[nn.Module, Tensor] = {}

    def record(
        _: str, own: Callable[..., Any], layer: nn.Module, q: Tensor, k: Tensor, *rest: Any, **options: Any
    ) -> Any:
        keys[layer] = k
        return own(layer, q, k, *rest, **options)

    try:
        tower.eval()
        for parent, name, module in angles:
            setattr(parent, name, module)
        for layer in layers:
            redirection.become(layer, redirection.unpatched(layer))
            interface.install(layer, record)
        yield keys
    finally:
        for parent, name, child in children:
            setattr(parent, name, child)
        for layer, kind, config in zip(layers, classes, configs, strict=True):
            redirection.become(layer, kind)
            layer.config = config
        for each, mode in modes.items():
            each.training = mode


def _rotary_of(
    key: Tensor, rotaries: list[Any], position: int, length: int, config: Any, capping: Capping
) -> Rotary | None:
    """What takes a layer's key for one token from position 0 to `position`; None if nothing needs to.

    A lone token attends only to itself, so every layer has the same input at both. Some models reorder the channels
    as they rotate, so both layouts are tried.
    """
    first, moved = key.float().split(1)

    def error(rotary: Rotary | None) -> float:
        expected = first if rotary is None else rotary.shift(first, position)
        return float((moved - expected).norm())

    candidates: list[Rotary | None] = [
        Rotary(
            each.head_dim,
            frequencies=torch.atleast_2d(each.frequencies(length)).sum(0),  # text moves along every axis at once
            layout=layout,
            channels=each.channels,
            direction=each.direction,
        )
        for each in rotaries
        for layout in get_args(PairLayout)
        if each.head_dim == key.shape[3]
    ]
    best = min([None, *candidates], key=error)
    size = float(moved.norm()) / 2 if best is None else error(None)
    if key.shape[2] != 1 or not error(best) <= _TOLERANCE * size:
        raise _refusal(config, capping, "its keys do not turn as its family says")
    return best


def _is_local(layer: Any, config: Any, capping: Capping) -> bool:
    """Whether it has a window of its own, and so never meets a distance that it was not trained on."""
    types = getattr(config, "layer_types", None)
    kind = types[(getattr(layer, "layer_idx", None) or 0) % len(types)] if types else "sliding"
    key = "sliding_window" if "sliding" in kind else "attention_chunk_size" if "chunked" in kind else ""
    size, trained = getattr(config, key, None) or 0, capping.trained_length or 0
    if trained < size < (capping.length or size):
        raise ValueError(f"this model's own window of {size:,} tokens is past its trained length; lower length= to it")
    return 0 < size <= trained


def _all_local(config: Any, capping: Capping) -> ValueError:
    return OnlyWindowsError(
        f"every layer of this {config.model_type} that rotates sees only a window, so {capping.method} has no "
        "distance to shorten; use method='extrapolate'"
    )


def _refusal(config: Any, capping: Capping, cause: str) -> ValueError:
    return ValueError(f"{capping.method} cannot replace the attention of {config.model_type}: {cause}")

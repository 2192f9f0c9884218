"""Giving one attention layer a function of its own, through transformers' `AttentionInterface`.

A layer finds its attention function by `config._attn_implementation`. Here it gets a view of the config that names
posenc's. The model still sees its own choice, so it makes its masks as before, and `set_attn_implementation` cannot
switch the method off.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from posenc.pretrained.runtime.redirection import globals_read_by

NAME = "posenc"
#: The global through which a layer finds its attention function.
FUNCTIONS = "ALL_ATTENTION_FUNCTIONS"
#: Takes the name and the function of the model's own attention, and then that function's arguments.
Attention = Callable[..., Any]


class LayerConfig:
    """The model's config in all but the name of the attention function."""

    _attn_implementation = NAME

    def __init__(self, layer: nn.Module, attention: Attention) -> None:
        found = globals_read_by(layer)
        self.model_config, self.attention, self.functions = layer.config, attention, found[FUNCTIONS]
        self.eager = next((found[name] for name in found if name.endswith("eager_attention_forward")), None)
        self.functions.register(NAME, _attend)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "model_config":  # as copy and pickle ask, before there is one
            raise AttributeError(name)
        return getattr(self.model_config, name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.functions.register(NAME, _attend)  # in a process that has only unpickled the model


def install(layer: Any, attention: Attention) -> None:
    remove(layer)
    layer.config = LayerConfig(layer, attention)


def remove(module: Any) -> None:
    if isinstance(vars(module).get("config"), LayerConfig):
        module.config = module.config.model_config


def _attend(layer: Any, *arguments: Any, **options: Any) -> Any:
    config = layer.config
    name = config.model_config._attn_implementation
    return config.attention(name, config.functions.get_interface(name, config.eager), layer, *arguments, **options)

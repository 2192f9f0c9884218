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
    """The model's config in all but the name of the attention function. What is set on it is set on that config."""

    _attn_implementation = NAME

    def __init__(self, layer: nn.Module, attention: Attention) -> None:
        found = globals_read_by(layer)
        eager = next((found[name] for name in found if name.endswith("eager_attention_forward")), None)
        self.__setstate__({"model_config": layer.config, "attention": attention, "eager": eager})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "model_config":  # as copy and pickle ask, before there is one
            raise AttributeError(name)
        return getattr(self.model_config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.model_config, name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """It also registers the function, for a process that has only unpickled the model."""
        from transformers import AttentionInterface

        vars(self).update(state)
        AttentionInterface.register(NAME, _attend)


def install(layer: Any, attention: Attention) -> None:
    remove(layer)
    layer.config = LayerConfig(layer, attention)


def remove(module: Any) -> None:
    if isinstance(vars(module).get("config"), LayerConfig):
        module.config = module.config.model_config


def _attend(layer: Any, *arguments: Any, **options: Any) -> Any:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    config = layer.config
    name = config.model_config._attn_implementation
    own = ALL_ATTENTION_FUNCTIONS.get_interface(name, config.eager)
    return config.attention(name, own, layer, *arguments, **options)

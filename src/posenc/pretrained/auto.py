"""The classes through which transformers' Auto classes load an extended folder.

Every such folder imports them from this module by name, so none may be renamed.
"""

from pathlib import Path
from typing import Any, ClassVar

import transformers

from posenc.pretrained.runtime import saving
from posenc.pretrained.runtime.patching import patch
from posenc.pretrained.source import record


class PosencConfig(transformers.PreTrainedConfig):
    """The settings as they are on disk, so that no class of transformers builds the source's model from them."""

    model_type = record.MODEL_TYPE

    def __init__(self, **settings: Any) -> None:
        common = {name: settings.pop(name) for name in _COMMON if name in settings}
        super().__init__(**common)
        vars(self).update(settings)  # only the model's own class knows what they mean

    def validate(self) -> None:
        """That is left to the model's own class."""

    def to_json_file(self, json_file_path: Any, use_diff: bool = True) -> None:
        Path(json_file_path).with_name(record.CODE_FILE).write_text(record.CODE, encoding="utf-8")
        super().to_json_file(json_file_path, use_diff)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """transformers would copy this file into each folder that it saves."""


_COMMON = ("dtype", "torch_dtype", "name_or_path", "attn_implementation", "experts_implementation", "num_labels")


class _Loader:
    """It gives a model of transformers' own class, patched as the config records."""

    config_class = PosencConfig
    classes: ClassVar[str]  # the name of transformers' mapping from configs to models

    @classmethod
    def from_pretrained(cls, name: Any, *args: Any, config: PosencConfig, **options: Any) -> Any:
        kind, own_config, arguments = cls._opened(config)
        loaded = kind.from_pretrained(name, *args, config=own_config, **options)
        model = loaded[0] if isinstance(loaded, tuple) else loaded  # with output_loading_info
        origin = model.name_or_path
        saving.set_origin(patch(model, **arguments), origin)
        return loaded

    @classmethod
    def _from_config(cls, config: PosencConfig, **options: Any) -> Any:
        kind, own_config, arguments = cls._opened(config)
        return patch(kind._from_config(own_config, **options), **arguments)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """As for the config."""

    @classmethod
    def _opened(cls, config: PosencConfig) -> tuple[Any, Any, dict[str, Any]]:
        """The model's own class, its own config, and the arguments for `patch`."""
        settings = config.to_diff_dict()
        own = record.without(settings)
        own_config = transformers.CONFIG_MAPPING[own["model_type"]].from_dict(
            own, attn_implementation=config._attn_implementation, experts_implementation=config._experts_implementation
        )
        classes = getattr(transformers, cls.classes)
        if type(own_config) not in classes:
            raise ValueError(f"this Auto class has no model for {own['model_type']}; use posenc.pretrained.load_model")
        kind = classes[type(own_config)]
        if kind.config_class is own_config.sub_configs.get("text_config"):  # the language model of a larger one
            quantization, own_config = own.get("quantization_config"), own_config.get_text_config()
            if quantization is not None:
                own_config.quantization_config = quantization
        return kind, own_config, record.arguments(settings)


class PosencForCausalLM(_Loader):
    classes = "MODEL_FOR_CAUSAL_LM_MAPPING"


class PosencForImageTextToText(_Loader):
    classes = "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING"


class PosencForSequenceClassification(_Loader):
    classes = "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING"


def register() -> None:
    transformers.AutoConfig.register(record.MODEL_TYPE, PosencConfig, exist_ok=True)
    for loader in _Loader.__subclasses__():
        auto_class = getattr(transformers, loader.__name__.replace("Posenc", "AutoModel"))
        auto_class.register(PosencConfig, loader, exist_ok=True)

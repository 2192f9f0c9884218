"""A checkpoint as a transformers model, with the method that `extend` recorded in it."""

import os
from typing import Any

from posenc import _extras
from posenc.pretrained import capping, running
from posenc.pretrained.checkpoint import Checkpoint
from posenc.pretrained.parts import describe_checkpoint
from posenc.pretrained.patching import patch

_GENERATION = "generation_config.json"


def load_model(
    model: str | os.PathLike[str],
    *,
    dtype: Any = "auto",
    revision: str | None = None,
    subfolder: str | None = None,
    **options: Any,
) -> Any:
    """Load a model with transformers, and `patch` it with the method that `extend` recorded, if there is one.

    Args:
        dtype: by default that of the checkpoint.
        revision: as in `load`, and so is `subfolder`.
        options: for `from_pretrained`, such as `device_map`.

    Examples:
        >>> load_model("pythia-8k").generate(long_prompt, max_new_tokens=20)  # doctest: +SKIP
    """
    _extras.require("transformers")
    checkpoint = Checkpoint(model, revision=revision, subfolder=subfolder)
    found, method = describe_checkpoint(checkpoint), capping.recorded(checkpoint.config)
    kind = running.class_name(checkpoint.config, found)
    network, missing = running.load_network(checkpoint.fetch(), checkpoint.config, kind, dtype, **options)
    if network.can_generate():
        if missing:
            raise ValueError(f"the checkpoint lacks {missing[0]}, so {type(network).__name__} would write noise")
        with running.transformers_doing("read the settings for generation") as transformers:
            network.generation_config = (
                transformers.GenerationConfig.from_dict(checkpoint.read_json(_GENERATION))
                if _GENERATION in checkpoint.files
                else transformers.GenerationConfig.from_model_config(network.config)
            )
    return network if method is None else patch(network, **method.settings())

"""A checkpoint as a transformers model, with the method that `extend` recorded in it."""

import os
from typing import Any

from posenc import _extras
from posenc.pretrained import capping, running
from posenc.pretrained.checkpoint import Checkpoint
from posenc.pretrained.description import describe
from posenc.pretrained.keys import Config
from posenc.pretrained.parts import describe_checkpoint
from posenc.pretrained.patching import patch, towers

_GENERATION = "generation_config.json"
_FIXED = {"config", "generation_config", "use_safetensors", "local_files_only", "ignore_mismatched_sizes"}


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
    dtype = options.pop("torch_dtype", dtype)
    if options.pop("trust_remote_code", False):
        raise ValueError("load_model runs no code that comes with a checkpoint; call from_pretrained, and then patch")
    if fixed := sorted(options.keys() & _FIXED):
        raise ValueError(f"load_model sets {fixed[0]} itself; leave it out, or call from_pretrained and then patch")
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


def check_recorded(config: Config) -> None:
    """Raise if `load_model` could not apply the method that this config records, without reading any weights."""
    method = capping.recorded(config)
    if method is None:
        return
    model = describe(config)
    for tower in towers(running.skeleton(config, model)):
        if tower.config.model_type == model.main.model_type:
            for kind, parts in model.main.by_kind().items():
                kind.check_cap(parts, tower, method)

"""A checkpoint as a transformers model, with the method that `extend` recorded in it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from posenc import _extras
from posenc.pretrained.describe.description import Model, describe
from posenc.pretrained.describe.parts import describe_checkpoint
from posenc.pretrained.runtime import capped_layers, rotation, running, saving
from posenc.pretrained.runtime.angles import is_dynamic, start_afresh
from posenc.pretrained.runtime.patching import patch, towers
from posenc.pretrained.source import record
from posenc.pretrained.source.checkpoint import Checkpoint
from posenc.pretrained.source.hub import Access
from posenc.pretrained.source.keys import Config
from posenc.scaling import Scaling

_GENERATION = "generation_config.json"
#: Options of `from_pretrained` about what is loaded, and about how its files are fetched.
_FIXED = {"config", "generation_config", "use_safetensors", "ignore_mismatched_sizes"}
_FIXED |= {"local_files_only", "force_download", "proxies"}


def load_model(
    model: str | os.PathLike[str],
    *,
    dtype: Any = "auto",
    revision: str | None = None,
    subfolder: str | None = None,
    scaling: Scaling | None = None,
    token: str | bool | None = None,
    cache_dir: str | Path | None = None,
    **options: Any,
) -> Any:
    """Load a model with transformers, and `patch` it with what its config records, if anything.

    Args:
        dtype: by default that of the checkpoint.
        revision: as in `load`, and so is `subfolder`.
        scaling: as in `patch`. A model that was saved under a rule of your own class needs it again.
        token: for the hub, and so is `cache_dir`; as in `from_pretrained`.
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
    checkpoint = Checkpoint(model, revision=revision, subfolder=subfolder, access=Access(token, cache_dir))
    found, arguments = describe_checkpoint(checkpoint), record.arguments(checkpoint.config, scaling)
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
    name = network.name_or_path
    make_ready(network, found, arguments)
    if checkpoint.is_sealed and scaling is None:
        saving.set_origin(network, name)
    return network


def make_ready(network: Any, model: Model, arguments: dict[str, Any], hook: Callable[..., None] = start_afresh) -> None:
    """Patch it with these arguments, or wherever transformers alone would not run it as it was trained."""
    if arguments or rotation.loses_long_factors(model.main.rotary_parts):
        patch(network, **arguments)
        return
    for module in filter(is_dynamic, network.modules()):
        module.register_forward_pre_hook(hook, with_kwargs=True)


def register_models() -> None:
    """Let `AutoModelForCausalLM` and `pipeline` load extended folders in this process, without `trust_remote_code`.

    Examples:
        >>> register_models()  # doctest: +SKIP
    """
    _extras.require("transformers")
    from posenc.pretrained import auto

    auto.register()


def check_recorded(config: Config) -> None:
    """Raise if `load_model` could not apply the method that this config records, without reading any weights."""
    method = record.method_in(config)
    if method is None:
        return
    model = describe(config)
    for tower in towers(running.skeleton(config, model)):
        if tower.config.model_type == model.main.model_type and model.main.rotary_parts:
            capped_layers.check(model.main.rotary_parts, tower, method)

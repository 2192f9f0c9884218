"""Loading a checkpoint into transformers and running it, quietly and with none of its own code."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from inspect import signature
from logging import CRITICAL
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from posenc import _extras
from posenc.pretrained.describe.description import Model
from posenc.pretrained.source.checkpoint import CONFIG, Checkpoint
from posenc.pretrained.source.keys import Config
from posenc.pretrained.source.weight_names import refuse_wrapped

#: Tokens for each forward pass. It bounds the logits, and the attention scores of models that hold them whole.
CHUNK = 512
#: Weights that no hidden state depends on: those of a head or of pretraining; and buffers that a formula fills.
_OPTIONAL = re.compile(r"(^|\.)(pooler|lm_head|final_logits_bias|mask_token|masked_spec_embed|\w*inv_freq)(\.|$)")


@contextmanager
def transformers_doing(what: str) -> Iterator[Any]:
    """Yield transformers, silenced. Its failures come in many classes, and leave as one that says what was tried."""
    _extras.require("transformers")
    import transformers
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(CRITICAL)
    logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:
        raise ValueError(f"transformers cannot {what}: {' '.join(str(error).split())[:400]}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def language_model_class(model_type: str) -> str:
    """The Auto class that gives the whole model with its head."""
    with transformers_doing("find the model's class") as transformers:
        config = _config_class(transformers, model_type)
        if config in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return "AutoModelForImageTextToText"
        return "AutoModelForCausalLM" if config in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else "AutoModelForSeq2SeqLM"


def _config_class(transformers: Any, model_type: str) -> Any:
    if model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(f"it has no class for {model_type}; register yours with AutoConfig and AutoModel")
    return transformers.CONFIG_MAPPING[model_type]


def class_name(config: Config, model: Model) -> str:
    """That which the checkpoint was saved from, or failing that an Auto class."""
    with transformers_doing("find the model's class") as transformers:
        for name in config.get("architectures") or ():
            found = getattr(transformers, name, None)
            if isinstance(found, type) and issubclass(found, torch.nn.Module):
                return str(name)
    is_wrapped = model.family.towers and model.main.family.causal
    return language_model_class(config["model_type"]) if is_wrapped else "AutoModel"


def load_network(
    folder: Path,
    config: Config,
    kind: str,
    dtype: torch.dtype | str,
    tables: Mapping[str, Tensor] | None = None,
    **options: Any,
) -> tuple[Any, list[str]]:
    """The model that `config` describes, with `tables` in place of the folder's; and the weights that it lacks.

    Those can only be a head's, or harmless: a base model that would run on random weights is an error.
    """
    with transformers_doing("load the model") as transformers:
        network, info = getattr(transformers, kind).from_pretrained(
            folder,
            config=_config_class(transformers, config["model_type"]).from_dict(_settings(config)),
            generation_config=transformers.GenerationConfig(),  # or it may read the folder's config.json for one
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            local_files_only=True,
            ignore_mismatched_sizes=True,  # they are filled or refused below
            output_loading_info=True,
            **options,
        )
    for name, saved, wanted in sorted(info["mismatched_keys"]):
        # transformers adds or drops the prefix of the base model as the class needs.
        found = [table for key, table in (tables or {}).items() if name.endswith(key) or key.endswith(name)]
        if not found:
            raise ValueError(f"{name} has shape {tuple(saved)}, but the config asks for {tuple(wanted)}")
        network.get_parameter(name).detach().copy_(found[0])
    missing = sorted(info["missing_keys"])
    _check_loaded(network, missing, sorted(info["unexpected_keys"]))
    return network.eval(), missing


def skeleton(config: Config, model: Model) -> Any:
    """The model that `config` describes, without weights."""
    name = class_name(config, model)
    with transformers_doing("build the model") as transformers, torch.device("meta"):
        kind = getattr(transformers, name)
        settings = _config_class(transformers, config["model_type"]).from_dict(_settings(config))
        return kind.from_config(settings) if name.startswith("Auto") else kind(settings)


def _settings(config: Config) -> Any:
    """A deep copy for transformers to read."""

    def decoded(found: dict[str, Any]) -> Any:
        if "__float__" in found:  # as transformers writes an infinity
            return float(found["__float__"])
        # An attention or experts implementation may name a kernel to download and run.
        return {key: value for key, value in found.items() if not key.endswith("_implementation")}

    return json.loads(json.dumps(config), object_hook=decoded)


def _check_loaded(network: Any, missing: list[str], unused: list[str]) -> None:
    if not missing:
        return
    refuse_wrapped(unused, "the checkpoint")
    prefix = "" if network.base_model is network else f"{network.base_model_prefix}."
    saved = network.state_dict()
    named = (*network.named_parameters(), *network.named_buffers())  # these list a tied weight once
    weights = {name: weight for name, weight in named if name in saved}
    needed = {name for name, weight in weights.items() if name.startswith(prefix) and _is_learned(name, weight)}
    lacking = needed.intersection(missing)
    if not lacking:
        return
    if network.config.is_encoder_decoder:  # one half may be saved alone, as sentence-transformers saves T5
        for half in ("encoder.", "decoder."):
            is_absent = lacking == {name for name in needed if name.startswith(prefix + half)}
            if is_absent and not any(half in name for name in unused):
                return
    cause = f"it has names that the model does not use, such as {unused[0]}" if unused else "it is incomplete"
    raise ValueError(
        f"the checkpoint lacks {min(lacking)}, so {len(lacking):,} of the {len(needed):,} weights of "
        f"{type(network.base_model).__name__} would be random: {cause}; save the whole model with save_pretrained"
    )


def _is_learned(name: str, weight: Tensor) -> bool:
    if not weight.is_floating_point() or _OPTIONAL.search(name):
        return False
    # A sinusoid is computed when it was not saved. Its first row holds only sin 0 and cos 0.
    is_sinusoid = "pos" in name and weight.ndim == 2 and set(weight[0].tolist()) == {0, 1}
    return not is_sinusoid


def load_tokenizer(folder: Path) -> Any:
    checkpoint = Checkpoint(folder)
    # Tokenizers open config.json whatever config they are given, and fail at a byte order mark; so they get a copy.
    with tempfile.TemporaryDirectory() as copied:
        for file in checkpoint.tokenizer_files():
            shutil.copyfile(checkpoint.path(file), Path(copied, file))
        Path(copied, CONFIG).write_text(json.dumps(checkpoint.config), encoding="utf-8")
        with transformers_doing("load the tokenizer") as transformers:
            return transformers.AutoTokenizer.from_pretrained(copied, trust_remote_code=False, local_files_only=True)


class Chunk(NamedTuple):
    tokens: int
    end: int  # how many are done
    logits: Tensor
    cache: Any


def read_in_chunks(network: Any, ids: Tensor, first: int = 0) -> Iterator[Chunk]:
    """Feed a causal model through its cache, keeping the logits from position `first` on."""
    cache = None
    for start in range(0, len(ids), CHUNK):
        end = min(start + CHUNK, len(ids))
        wanted = max(end - max(start, first), 0)
        with torch.inference_mode():
            logits, cache = continued(network, cache, input_ids=ids[None, start:end], logits_to_keep=max(wanted, 1))
        yield Chunk(end - start, end, logits[0, :wanted], cache)


def continued(network: Any, cache: Any, **inputs: Any) -> tuple[Tensor, Any]:
    """The logits of tokens that follow those in `cache`, and the cache with them."""
    name = cache_name(network)
    out = network(**inputs, **{name: cache}, use_cache=True)
    return out.logits, getattr(out, name)


def cache_name(network: Any) -> str:
    """transformers has renamed the argument, and a model passes over a name that it does not know."""
    takes = signature(network.forward).parameters
    return next((name for name in ("past_key_values", "cache_params") if name in takes), "cache")

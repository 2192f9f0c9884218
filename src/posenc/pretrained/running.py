"""Loading a checkpoint into transformers and running it, quietly and with none of its own code."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from logging import CRITICAL
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from posenc import _extras
from posenc.pretrained.families import Config

#: Tokens for each forward pass. It bounds the logits, and the attention scores of models that hold them whole.
CHUNK = 512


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


def load_network(
    folder: Path, config: Config, class_name: str, dtype: torch.dtype | str, tables: Mapping[str, Tensor] | None = None
) -> tuple[Any, list[str]]:
    """The model that `config` describes, with `tables` in place of the folder's; and the weights that it lacks."""
    with transformers_doing("load the model") as transformers:
        # An attention or experts implementation may name a kernel to download and run.
        settings = {key: value for key, value in copy.deepcopy(config).items() if not key.endswith("_implementation")}
        network, info = getattr(transformers, class_name).from_pretrained(
            folder,
            config=transformers.CONFIG_MAPPING[config["model_type"]].from_dict(settings),
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            local_files_only=True,
            ignore_mismatched_sizes=True,  # they are filled or refused below
            output_loading_info=True,
        )
    for name, saved, wanted in sorted(info["mismatched_keys"]):
        # transformers adds or drops the prefix of the base model as the class needs.
        found = [table for key, table in (tables or {}).items() if name.endswith(key) or key.endswith(name)]
        if not found:
            raise ValueError(f"{name} has shape {tuple(saved)}, but the config asks for {tuple(wanted)}")
        network.get_parameter(name).detach().copy_(found[0])
    return network.eval(), sorted(info["missing_keys"])


def load_tokenizer(folder: Path) -> Any:
    with transformers_doing("load the tokenizer") as transformers:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)


def logits_in_chunks(network: Any, ids: Tensor, first: int = 0) -> Iterator[tuple[int, Tensor]]:
    """Feed a causal model through its cache. Yield how many tokens are done, and the new logits from `first` on."""
    cache = None
    for start in range(0, len(ids), CHUNK):
        end = min(start + CHUNK, len(ids))
        wanted = max(end - max(start, first), 0)
        with torch.inference_mode():
            out = network(input_ids=ids[None, start:end], use_cache=True, logits_to_keep=max(wanted, 1), cache=cache)
        cache = out.cache
        yield end, out.logits[0, :wanted]

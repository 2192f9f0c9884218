"""A small model of any type of transformers, with random weights, and inputs for it."""

import copy
import importlib
import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

Raw = dict[str, Any]

#: Primes that no other axis of a model is likely to have.
TOKENS, DECODER_TOKENS = 13, 11
_VOCABULARY = 300
_MOST_WEIGHTS = 120_000_000
_LAYERS = re.compile(r"((num|n)_)?((hidden|encoder|decoder|enc|dec)_)?(layers|blocks)|n_layer|depth")
_HEADS = re.compile(r"((num|n|encoder|decoder|num_encoder|num_decoder)_)?(attention_)?heads?")
_KEY_VALUE_HEADS = re.compile(r"(.*_)?(key_value|kv)_heads(_.*)?")
_INNER = re.compile(r".*(intermediate|ffn|feed_?forward|mlp)_(hidden_)?(size|dim)(_mlp)?|d_ff|n_inner|dff")


_HEAD = {"head_dim": 128}
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_ATTENTION_SECOND = {"num_hidden_layers": 2, "attn_layer_indices": [1]}
#: Settings without which the default config of a type cannot be built, or has no attention.
NEEDED: dict[str, Raw] = {
    **dict.fromkeys(("deepseek_v2", "dots1"), _EXPERTS),
    **dict.fromkeys(("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral"), _HEAD),
    **{name: {"partial_rotary_factor": 0.5} for name in ("glm4v_text", "glm_image_text")},
    **dict.fromkeys(("glm4_moe", "glm4v_moe_text", "hunyuan_vl_text", "qwen3_omni_moe_text"), _HEAD),
    **{name: {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 2}} for name in ("chameleon", "emu3")},
    **{name: {"text_config": {}} for name in ("glm5_next", "hunyuan_vl")},
    # One window holds the whole image, so that the patches stay in order.
    **{name: {"window_size": 448} for name in ("exaone4_5_vision", "qwen2_5_omni_vision_encoder", "qwen2_5_vl_vision")},
    "aya_vision": {"vision_config": {"model_type": "siglip_vision_model"}},
    "gemma3n_text": {"num_hidden_layers": 5, "num_kv_shared_layers": 0, "intermediate_size": 32},
    "llama4_vision_model": {"intermediate_size": 384, "projector_input_dim": 32, "projector_output_dim": 32},
    "xmod": {"default_language": "en_XX"},
    "deepseek_v4": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "heavily_compressed_attention", "compressed_sparse_attention"],
    },
    "deepseek_ocr2_text": _EXPERTS | {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]},
    "diffusion_gemma_text": {"num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": 8},
    "zaya": {"sliding_window": 512},
    "t5gemma2_text": {"dropout_rate": 0.0},
    "minimax_m3_vl_text": {
        "num_hidden_layers": 2,
        "layer_types": ["full_attention", "indexed_attention"],
        "index_n_heads": 1,
    },
    "bamba": _ATTENTION_SECOND,
    "esm": {"vocab_size": 33, "pad_token_id": 1},
    "nemotron": {"num_key_value_heads": 2},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
}


class Refusal(Exception):
    """Why a model type is not listed, in words for its users."""


def runnable(raw: Raw) -> Raw:
    return _needed(raw) | raw


def _needed(raw: Raw) -> Raw:
    """A published config, which names its architectures, needs nothing."""
    return {} if raw.get("architectures") else NEEDED.get(raw["model_type"], {})


def config_of(raw: Raw) -> Any:
    return transformers.CONFIG_MAPPING[raw["model_type"]].from_dict(copy.deepcopy(raw))


def source_of(thing: Any) -> str:
    """The text of the file that defines its class."""
    return Path(inspect.getfile(type(thing))).read_text(encoding="utf-8")


def saved_names(model: Any) -> dict[str, str]:
    """For each tensor, the name under which a checkpoint holds it."""
    state = model.state_dict()
    names = {id(tensor): name for name, tensor in state.items()}
    saved = revert_weight_conversion(model, dict(state)) if hasattr(model, "_from_config") else state
    return {names[id(tensor)]: name for name, tensor in saved.items() if id(tensor) in names}


def key_of(config: Any, attribute: str) -> list[Any] | None:
    """The `Key` that sets an attribute of this default config."""
    name = config.attribute_map.get(attribute, attribute)
    if not hasattr(config, name):
        return None
    aliases = [alias for alias, target in config.attribute_map.items() if target == name]
    default = getattr(config, name)
    alias = [attribute] if attribute in aliases else aliases[:1]
    return [name, list(default) if isinstance(default, tuple) else default, *alias]


def is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def sub_configs(config: Any) -> dict[str, Any]:
    found = {key: getattr(config, key, None) for key in config.sub_configs}
    return {key: inner for key, inner in found.items() if isinstance(inner, transformers.PreTrainedConfig)}


def model_class(config: Any) -> Any:
    """The class that AutoModel builds, or else the plainest one that takes this config."""
    names = MODEL_MAPPING_NAMES.get(config.model_type, ())
    for name in [names] if isinstance(names, str) else names:
        if hasattr(transformers, name):
            return getattr(transformers, name)
    try:
        module = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    except ModuleNotFoundError:
        raise Refusal("transformers has no model class for it alone") from None
    found = [
        kind
        for kind in vars(module).values()
        if isinstance(kind, type)
        and getattr(kind, "config_class", None) is type(config)
        and "PreTrained" not in kind.__name__
        and (config.sub_configs or kind.forward is not nn.Module.forward)
    ]
    if not found:
        raise Refusal("transformers has no model class for it alone")
    return min(found, key=lambda kind: ("For" in kind.__name__, not kind.__name__.endswith("Model"), kind.__name__))


def build(raw: Raw, device: str = "cpu") -> Any:
    config = config_of(raw)
    torch.manual_seed(0)
    with torch.device(device):
        kind = model_class(config)
        if hasattr(kind, "_from_config"):
            # Under eager attention, this one masks the wrong keys.
            attention = "sdpa" if config.model_type == "nemotron_asr_streaming_encoder" else "eager"
            model = kind._from_config(config, attn_implementation=attention, experts_implementation="eager")
        else:
            config._attn_implementation = "eager"
            model = kind(config)
            model.config = config
    if device != "meta":
        for name, weight in model.named_parameters():
            # Some tables start as zeros, and Gemma 4's as ones.
            if weight.is_floating_point() and (not weight.any() or name.endswith("position_embedding_table")):
                nn.init.normal_(weight, std=0.02)
    return model.float().eval().requires_grad_(False)


def small_configs(raw: Raw) -> Iterator[Raw]:
    """`raw` made small, and then less so, since some types tie their sizes together."""
    for shallow, narrow in (True, True), (False, True), (True, False), (False, False):
        yield _shrunk(runnable(raw), shallow, narrow)


def build_if_small(raw: Raw) -> Any:
    if sum(weight.numel() for weight in build(raw, "meta").parameters()) > _MOST_WEIGHTS:
        raise Refusal("it could not be made small enough to run")
    return build(raw)


def _shrunk(raw: Raw, shallow: bool, narrow: bool) -> Raw:
    config = config_of(raw)
    values = config.to_dict()
    counts = {key: value for key, value in values.items() if is_count(value)}
    changes: Raw = {}
    for key, value in counts.items():
        if shallow and _LAYERS.fullmatch(key):
            changes[key] = min(value, _fewest_layers(values, value))
            given = {name: each for name, each in raw.items() if isinstance(each, list) and len(each) == value}
            changes |= {name: each[: changes[key]] for name, each in given.items()}  # one entry for each layer
        elif _INNER.fullmatch(key):
            changes[key] = min(value, 32)
        elif "vocab_size" in key and shallow:
            changes[key] = min(value, _VOCABULARY)
        elif key.endswith(("token_id", "token_index")) and shallow:
            changes[key] = value if value < _VOCABULARY else _VOCABULARY - 1 - value % 50
    if narrow:
        changes |= _narrowed(config, counts)
    for key, inner in sub_configs(config).items():
        if inner.model_type in transformers.CONFIG_MAPPING:
            start = getattr(config.sub_configs_defaults.get(key), "init_kwargs", None) or {}
            changes[key] = _shrunk(runnable(raw.get(key, start) | {"model_type": inner.model_type}), shallow, narrow)
    needed = _needed(raw)
    small = raw | {key: value for key, value in changes.items() if value != values.get(key) and key not in needed}
    with suppress(Exception):  # a type may choose the kinds of its layers by their number
        kept = config_of(small).layer_types
        if set(kept) != set(config.layer_types):
            small["layer_types"] = config.layer_types[: len(kept)]
    return small


def _fewest_layers(values: Raw, layers: int) -> int:
    """Enough for each kind of layer to appear."""
    lists = [value for value in values.values() if isinstance(value, list) and len(value) == layers]
    kinds = [value for value in lists if len(set(map(str, value))) <= 4]
    periods = [value for key, value in values.items() if is_count(value) and re.search("layer_period|nope_every", key)]
    return max(
        [
            2,
            *periods,
            len(values.get("block_types") or ()),
            *(value.index(kind) + 1 for value in kinds for kind in value),
        ]
    )


def _narrowed(config: Any, counts: dict[str, int]) -> Raw:
    """Two heads, each as wide as before."""
    heads = {key: value for key, value in counts.items() if _HEADS.fullmatch(key)}
    width = counts.get("embed_dim") or getattr(config, "hidden_size", None) or counts.get("d_model")
    if not heads or not is_count(width):
        return {}
    most = max(heads.values())
    changes = dict.fromkeys(heads, 2)
    changes |= {key: 2 if value == most else 1 for key, value in counts.items() if _KEY_VALUE_HEADS.fullmatch(key)}
    widths = [key for key, value in counts.items() if value == width and re.search("hidden|emb|d_model|dim$", key)]
    return changes | {key: 2 * (width // most) for key in widths if not re.search("position|head|ffn", key)}


def inputs(model: Any, seed: int, tokens: int = TOKENS, cells: tuple[int, int] | None = None) -> dict[str, Any]:
    """Random values for the arguments that this model's `forward` needs. `cells` asks for an image of another size."""
    torch.manual_seed(seed)
    config, takes = model.config, inspect.signature(model.forward).parameters
    found: dict[str, Any] = {}
    if "input_features" in takes and ("input_ids" not in takes or "decoder_input_ids" in takes):
        found = {"input_features": _features(config)}
        if "input_features_mask" in takes and hasattr(config, "max_source_positions"):
            found["input_features_mask"] = torch.ones(1, 2 * config.max_source_positions, dtype=torch.long)
    elif "input_ids" in takes:
        found = {"input_ids": _ids(config, tokens)}
    elif "grid_thw" in takes:
        found = _flat_patches(model, next(iter(takes)), cells)
    elif "pixel_values" in takes or "pixel_values_videos" in takes:
        found = _images(config, takes, cells)
        found |= {"interpolate_pos_encoding": True} if cells and "interpolate_pos_encoding" in takes else {}
    elif "input_values" in takes:
        found = {"input_values": torch.randn(1, 8000)}
    elif "hidden_states" in takes and hasattr(config, "input_dim"):
        found = {"hidden_states": _features(config)}
    elif "inputs_embeds" in takes:
        found = {"inputs_embeds": torch.randn(1, tokens, config.hidden_size)}
    else:
        raise Refusal("it takes neither tokens nor images nor sound")
    if "decoder_input_ids" in takes:
        found["decoder_input_ids"] = _ids(config, tokens - TOKENS + DECODER_TOKENS)
    return found | ({"use_cache": False} if "use_cache" in takes else {})


def _ids(config: Any, tokens: int) -> Tensor:
    """None is a special token, since padding takes no position in some models."""
    values = config.get_text_config().to_dict() | config.to_dict()
    special = {value for key, value in values.items() if key.endswith(("_id", "_index")) and type(value) is int}
    ordinary = torch.tensor([i for i in range(4, min(values.get("vocab_size") or 30, 200)) if i not in special])
    return ordinary[torch.randint(len(ordinary), (1, tokens))]


def _features(config: Any) -> Tensor:
    if hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        return torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)
    if config.model_type == "glmasr_encoder":
        return torch.randn(1, config.num_mel_bins, 200)
    if config.model_type == "granite_speech5_encoder":  # it stacks frames and their differences
        return torch.randn(1, 200, 4 * config.num_mel_bins)
    names = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "input_feat_size", "input_dim")
    return torch.randn(1, 200, next((getattr(config, name) for name in names if hasattr(config, name)), 80))


def _edges(value: Any) -> tuple[int, int]:
    return tuple(value[-2:]) if isinstance(value, (list, tuple)) else (value, value)


def _images(config: Any, takes: Any, cells: tuple[int, int] | None) -> dict[str, Any]:
    height, width = _edges(getattr(config, "image_size", None) or 224)
    if cells:
        height, width = (count * edge for count, edge in zip(cells, _edges(config.patch_size), strict=True))
    pixels = torch.randn(1, getattr(config, "num_channels", 3), height, width)
    if "pixel_position_ids" in takes:
        places = torch.cartesian_prod(torch.arange(6), torch.arange(9)).flip(-1)
        return {"pixel_values": torch.rand(1, 54, 3 * config.patch_size**2), "pixel_position_ids": places[None]}
    if "spatial_shapes" in takes:
        rows, columns = cells or (round(config.num_patches**0.5),) * 2
        mask = next(name for name in takes if "mask" in name)
        return {
            "pixel_values": torch.randn(1, rows * columns, 3 * config.patch_size**2),
            mask: torch.ones(1, rows * columns, dtype=torch.long),
            "spatial_shapes": torch.tensor([[rows, columns]]),
        }
    if "image_sizes" in takes:
        size = 6 * config.patch_size, 8 * config.patch_size
        return {"pixel_values": torch.randn(1, 3, *size), "image_sizes": torch.tensor([size])}
    if frames := getattr(config, "num_frames", None):
        pixels = torch.randn(1, frames, *pixels.shape[1:])
    return {"pixel_values" if "pixel_values" in takes else "pixel_values_videos": pixels}


def _flat_patches(model: Any, name: str, cells: tuple[int, int] | None) -> dict[str, Any]:
    """An image as a list of patches, at the size of the model's table if it has one."""
    config = model.config
    tables = [module for key, module in model.named_modules() if isinstance(module, nn.Embedding) and "pos" in key]
    rows, columns = cells or ((round(len(tables[0].weight) ** 0.5),) * 2 if tables else (8, 12))
    first = next(module for module in model.modules() if isinstance(module, (nn.Conv2d, nn.Conv3d, nn.Linear)))
    values = first.weight[0].numel() if hasattr(config, "patch_size") else config.hidden_size
    return {name: torch.randn(rows * columns, values), "grid_thw": torch.tensor([[1, rows, columns]])}

"""Random models that are small, yet regular enough for every engine to load."""

import copy
import json

import numpy as np
import torch
import transformers

from tests.pretrained import tiny

TRAINED, LENGTH, VOCABULARY = 64, 256, 64

_DECODER = {"vocab_size": VOCABULARY, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_DECODER |= {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
# Large weights, so that a wrong position changes the loss by far more than rounding does.
_DECODER |= {"num_hidden_layers": 4, "max_position_embeddings": TRAINED, "initializer_range": 0.15}
# Every expert is used, or rounding could choose another.
_OPTIONAL = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"), 2)
_OPTIONAL |= dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "head_dim"), 32)
_OPTIONAL |= {"query_pre_attn_scalar": 32, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_OPTIONAL |= {"num_nextn_predict_layers": 0, "original_max_position_embeddings": TRAINED}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32}
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": TRAINED // 2}
_SPECIAL = {
    "gemma3_text": {"num_hidden_layers": 6, "sliding_window": 32},
    "gpt_oss": {"rope_parameters": _YARN | {"truncate": False, "beta_fast": 32.0, "beta_slow": 1.0}},
    "gpt2": {"n_ctx": TRAINED},
    "gptj": {"rotary_dim": 16},
    "mpt": {"max_seq_len": TRAINED},
    "bloom": {"seq_length": TRAINED},
    "apertus": {"rope_parameters": {"rope_type": "default"}},
    "dots1": {"n_shared_experts": 1},
    "exaone4": {"sliding_window": None, "layer_types": ["full_attention"] * 4},
    "qwen3_next": {f"linear_{name}": 2 for name in ("num_key_heads", "num_value_heads")},
    "deepseek_v2": _LATENT | {"rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    "deepseek_v3": _LATENT | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    **{name: {"logit_scale": 1.0} for name in ("cohere", "cohere2")},
}
#: Keys of published configs that transformers 5 leaves out or renames, and that other engines need.
_PUBLISHED = {
    "qwen3_moe": {"num_experts": 2, "head_dim": 32},
    "exaone4": {"head_dim": 32, "rope_scaling": None},
    "glm4_moe": {"head_dim": 32, "rope_scaling": None},
    "cohere2": {"rotary_pct": 1.0},
    "deepseek_v3": {"scoring_func": "sigmoid"},
    "minimax_m2": {"rotary_dim": 32, "shared_intermediate_size": 0, "scoring_func": "sigmoid"},
    "apertus": {"mlp_bias": False, "post_norm": False, "qk_norm": True},
}


def save(folder, model_type):
    """As transformers 5 saves it. A base other than 10000 shows up an engine that falls back on that."""
    torch.manual_seed(0)
    if model_type in tiny.SETTINGS and model_type not in tiny.CAUSAL:
        return tiny.build(model_type).save_pretrained(folder)
    kind = transformers.CONFIG_MAPPING[model_type]
    defaults = kind().to_dict()
    settings = _DECODER | {key: value for key, value in _OPTIONAL.items() if key in defaults}
    config = kind(**copy.deepcopy(settings | _SPECIAL.get(model_type, {})))
    if rope := getattr(config, "rope_parameters", None):
        rope.get("full_attention", rope)["rope_theta"] = 500.0
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tiny.edit(folder, **_PUBLISHED.get(model_type, {}))
    words = {str(token): token for token in range(VOCABULARY)}
    tiny.edit(
        folder, "tokenizer.json", model={"vocab": words}, added_tokens=[]
    )  # llama.cpp counts Gemma 3's tokens here


def inputs(folder):
    config, random = json.loads((folder / "config.json").read_text()), np.random.default_rng(0)
    if "image_size" in config:
        return {"pixel_values": random.standard_normal((1, 3, *[config["image_size"]] * 2), dtype=np.float32)}
    ids = random.integers(4, config["vocab_size"], (1, LENGTH))
    if "num_mel_bins" in config:
        shape = 1, config["num_mel_bins"], 2 * config["max_source_positions"]
        return {"input_features": random.standard_normal(shape, dtype=np.float32), "decoder_input_ids": ids}
    return {"input_ids": ids} | ({"decoder_input_ids": ids} if config.get("is_encoder_decoder") else {})

"""What running a type of transformers cannot show."""

from collections.abc import Mapping
from typing import Any

#: Types that transformers lacks, and whose own code is that of another.
LIKE = {"kimi_k2": "deepseek_v3"}

_LAYER_BASES = ("granite_swa", "granitemoe_swa", "muse_glimmer_text")
_WITH_SOUND = ("audioflamingo3", "musicflamingo", "glmasr", "granite_speech", "granite_speech_plus")
_WINDOWED = ("exaone4_5_vision", "qwen2_5_omni_vision_encoder", "qwen2_5_vl_vision")
_REGISTERS = ("dinov2_with_registers", "eomt", "tipsv2_vision_model")
_FAMILIES: dict[str, dict[str, Any]] = {
    # Keys that their original code read, and that transformers does not.
    "gptj": {"ignores": {"rotary": True}},
    "mpt": {"switches": {"attn_config.alibi": True}, "ignores": {"attn_config.alibi_bias_max": 8}},
    # Programs call from_config on these without a part.
    **{model_type: {"text_first": True} for model_type in ("gemma3", "llava", "llava_next", "mistral3")},
    **{model_type: {"main_is_default": True} for model_type in _WITH_SOUND},
    # Lists with an entry for each layer, which their rows read.
    **{model_type: {"switches": {}} for model_type in (*_LAYER_BASES, "molmo2_text")},
    # Their published configs are flat.
    **{model_type: {"flat_is_old": True} for model_type in ("glm4v", "glm4v_moe")},
}
_ROWS: dict[str, dict[str, Any]] = {
    # Published configs record the length in training, which transformers does not read.
    "bloom": {"trained": ["seq_length", None]},
    **{model_type: {"trained": ["n_positions", None]} for model_type in ("t5", "mt5", "umt5", "longt5")},
    **{model_type: {"layer_bases": "layer_rope_theta"} for model_type in _LAYER_BASES},
    "cohere2_moe": {"remark": "where prefix_dense_sliding_window_pattern is 1, every dense layer rotates so too"},
    "llama4_text": {"chunked": True},
    "olmo_hybrid": {"is_optional": True},
    "minimax_m3_vl_text": {"indexer_layers": "indexed_attention"},
    "molmo2_text": {"scaled_layers": "rope_scaling_layers"},
    "deepseek_v4": {"remark": "the keys are also the values, so each output is turned back by its own position"},
    **{
        model_type: {"remark": "inside, it sorts the patches and their angles into windows"} for model_type in _WINDOWED
    },
    **{model_type: {"remark": "its register tokens get no row"} for model_type in _REGISTERS},
}


def applied(model_type: str, derived: Mapping[str, Any]) -> dict[str, Any]:
    """`_ROWS` changes the rows of the same kind as the first."""
    rows = derived.get("rows", ())
    rows = [row | _ROWS.get(model_type, {}) if row["kind"] == rows[0]["kind"] else row for row in rows]
    return {**derived, "rows": rows, **_FAMILIES.get(model_type, {})}

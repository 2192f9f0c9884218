"""Tiny, randomly initialised transformers models of the commonest types, and folders that hold them."""

import copy
import json
import random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from posenc.pretrained.describe.families import family
from posenc.pretrained.describe.readers import READERS

LENGTH, IMAGE = 16, 16
WORDS = ["<s>", "<pad>", "</s>", "<unk>", *(f"w{i}" for i in range(26)), "café", "naïve"]
TEXT = " ".join(random.Random(0).choices(WORDS[4:], k=400))

_TOKENS = {"vocab_size": len(WORDS), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_LAYERS = {"hidden_size": 48, "num_attention_heads": 3, "num_hidden_layers": 2, "intermediate_size": 16}
# Large weights, so that a wrong position changes the output by far more than rounding does.
_ENCODER = _TOKENS | _LAYERS | {"max_position_embeddings": LENGTH, "initializer_range": 0.2}
_DECODER = _ENCODER | {"num_key_value_heads": 1}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8, "num_experts": 2}
_WINDOWS = {"head_dim": 8, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_GPT = _TOKENS | {"n_embd": 48, "n_head": 3, "n_layer": 2, "n_positions": LENGTH, "initializer_range": 0.2}
_T5 = _TOKENS | {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 3}
_T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
_SIZES = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
_STACKS = _TOKENS | {"d_model": 16, "decoder_start_token_id": 0}
_STACKS |= {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in _SIZES.items()}
_VISION = _LAYERS | {"image_size": IMAGE, "patch_size": 4}

SETTINGS = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "olmo2", "phi", "cohere"), _DECODER),
    **dict.fromkeys(("qwen3", "gemma"), _DECODER | {"head_dim": 8}),
    "mixtral": _DECODER | {"num_local_experts": 2},
    "qwen2_moe": _DECODER | _EXPERTS | {"shared_expert_intermediate_size": 8},
    "qwen3_moe": _DECODER | _EXPERTS,
    **dict.fromkeys(("gemma2", "gemma3_text"), _DECODER | _WINDOWS),
    "gpt_oss": _DECODER | _WINDOWS | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "phi3": _DECODER | {"original_max_position_embeddings": LENGTH, "partial_rotary_factor": 0.5},
    "gpt_neox": _ENCODER | {"rotary_pct": 0.5, "rotary_emb_base": 500},
    "gptj": _GPT | {"rotary_dim": 8},
    "modernbert": _ENCODER | {"cls_token_id": 0, "sep_token_id": 2, "local_attention": 8},
    "bloom": _TOKENS | {"hidden_size": 48, "n_head": 6, "n_layer": 1, "initializer_range": 0.2, "seq_length": LENGTH},
    "mpt": _TOKENS | {"d_model": 48, "n_heads": 6, "n_layers": 1, "max_seq_len": LENGTH, "initializer_range": 0.2},
    **dict.fromkeys(("t5", "mt5"), _T5),
    "gpt2": _GPT,
    "opt": _ENCODER | {"ffn_dim": 16, "init_std": 0.2},
    "bert": _ENCODER,
    "distilbert": _TOKENS
    | {"dim": 16, "n_heads": 2, "n_layers": 1, "hidden_dim": 8, "max_position_embeddings": LENGTH},
    **dict.fromkeys(("roberta", "xlm-roberta"), _ENCODER | {"max_position_embeddings": LENGTH + 2}),
    **dict.fromkeys(("bart", "marian"), _STACKS | {"max_position_embeddings": LENGTH}),
    "whisper": _STACKS | {"max_source_positions": 12, "max_target_positions": LENGTH, "num_mel_bins": 4},
    **dict.fromkeys(("vit", "deit", "dinov2", "dinov2_with_registers"), _VISION),
}


def of_kind(kind):
    return [name for name in SETTINGS if isinstance(family(name).rows[0], READERS[kind])]


ROTARY, VISION = of_kind("rotary"), of_kind("grid")
CAUSAL = [name for name in SETTINGS if family(name).causal]


def raw(model_type, **changes):
    """A config as it would stand in config.json."""
    return copy.deepcopy({"model_type": model_type} | SETTINGS[model_type] | changes)


def auto_class(model_type):
    if model_type in CAUSAL:
        return transformers.AutoModelForCausalLM
    if model_type in ("t5", "mt5", "bart", "marian"):
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModel


def build(model_type, **changes):
    config = transformers.CONFIG_MAPPING[model_type].from_dict(raw(model_type, **changes))
    model = auto_class(model_type).from_config(config).eval()
    if model_type in VISION:
        torch.nn.init.normal_(model.embeddings.position_embeddings)
    return model


def tokenizer(*, begins=False):
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if begins:
        words.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_max_length=LENGTH, **special)


def save(folder, model_type, *, begins=False, dtype=torch.float32, shard="1GB", **changes):
    """Write a model with its tokenizer or image processor, and return the model."""
    model = build(model_type, **changes).to(dtype)
    model.save_pretrained(folder, max_shard_size=shard)
    if model_type in VISION:
        transformers.ViTImageProcessorPil(size={"height": IMAGE, "width": IMAGE}).save_pretrained(folder)
    else:
        tokenizer(begins=begins).save_pretrained(folder)
    return model


def reload(folder):
    return auto_class(read(folder)["model_type"]).from_pretrained(folder).eval()


def read(folder, file="config.json"):
    return json.loads((folder / file).read_text(encoding="utf-8"))


def edit(folder, file="config.json", **changes):
    old = read(folder, file) if (folder / file).exists() else {}
    (folder / file).write_text(json.dumps(old | changes), encoding="utf-8")


def ids(length):
    return torch.randint(4, len(WORDS), (1, length), generator=torch.Generator().manual_seed(0))


def save_gemma3(folder):
    """A language model nested beside a vision tower."""
    vision = _LAYERS | {"image_size": 8, "patch_size": 4, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(text_config=raw("gemma3_text"), vision_config=vision, mm_tokens_per_image=4)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model

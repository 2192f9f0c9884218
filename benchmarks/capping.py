"""ReRoPE and Self-Extend against plain rotary attention, alone and in transformers models with random weights."""

import copy
from functools import partial

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

import posenc
from benchmarks.timing import Races, Work, duration, print_table, race
from posenc.pretrained import patch

LENGTH, TRAINED = 8192, 2048
ROPE = posenc.Rotary(64)
ENCODINGS = {
    "ReRoPE": posenc.ReRoPE(ROPE, window=TRAINED // 2),
    "Self-Extend": posenc.SelfExtend.for_length(ROPE, TRAINED, LENGTH),
}
METHODS = {"ReRoPE": "rerope", "Self-Extend": "self-extend"}
_SHARED = {"max_position_embeddings": TRAINED}
#: The shapes of pythia-70m and of SmolLM-135M.
MODELS = {
    "pythia-70m": partial(
        transformers.GPTNeoXConfig, hidden_size=512, num_attention_heads=8, num_hidden_layers=6, intermediate_size=2048,
        vocab_size=50304, **_SHARED,
    ),
    "SmolLM-135M": partial(
        transformers.LlamaConfig, hidden_size=576, num_attention_heads=9, num_key_value_heads=3, num_hidden_layers=30,
        intermediate_size=1536, vocab_size=49152, **_SHARED,
    ),
}  # fmt: skip


def attention(name: str, length: int, backward: bool) -> Work:
    q, k, v = (torch.randn(1, 8, length, 64, requires_grad=backward) for _ in range(3))
    plain = partial(scaled_dot_product_attention, is_causal=True)
    attend = partial(ENCODINGS[name].attend, causal=True) if name in ENCODINGS else plain
    return lambda: torch.autograd.grad(attend(q, k, v).sum(), (q, k, v)) if backward else attend(q, k, v)


def one_query(name: str, length: int) -> Work:
    q, (k, v) = torch.randn(1, 8, 1, 64), torch.randn(2, 1, 8, length, 64)
    attend = partial(ENCODINGS[name].attend, causal=True) if name in ENCODINGS else scaled_dot_product_attention
    return partial(attend, q, k, v)


def decode_step(model: transformers.PreTrainedModel, length: int) -> Work:
    config, cache = model.config, transformers.DynamicCache(config=model.config)
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    for layer in range(config.num_hidden_layers):
        cache.update(*torch.randn(2, 1, heads, length - 1, 64), layer)

    @torch.inference_mode()
    def step() -> None:
        model(input_ids=torch.tensor([[5]]), cache=cache, use_cache=True)
        cache.crop(-1)

    return step


def races() -> Races:
    names = "plain", *ENCODINGS
    yield f"attention, {LENGTH:,} tokens", {name: attention(name, LENGTH, False) for name in names}
    yield "the same, forward and backward", {name: attention(name, LENGTH, True) for name in names}
    yield f"attention, one query on {LENGTH:,} keys", {name: one_query(name, LENGTH) for name in names}
    for label, config in MODELS.items():
        model = transformers.AutoModelForCausalLM.from_config(config()).eval()
        patched = {name: patch(copy.deepcopy(model), method=method, length=LENGTH) for name, method in METHODS.items()}
        for length in (256, LENGTH):
            steps = {name: decode_step(each, length) for name, each in {"plain": model, **patched}.items()}
            yield f"{label}, a decode step at {length:,}", steps


def main() -> None:
    rows = []
    for label, contenders in races():
        times = race(contenders, seconds=3)
        rows.append([label, duration(times["plain"]), *(f"{times[name] / times['plain']:.2f}" for name in ENCODINGS)])
    print_table(["Time ÷ plain", "plain", *ENCODINGS], rows)

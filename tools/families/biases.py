"""Rows for what a model adds to its attention scores."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from posenc import GridBiasBase
from tools.families import tiny, tracing
from tools.families.subject import Row, Subject
from tools.families.tiny import Refusal
from tools.families.tracing import MASKED, Attention

_DISTANCE = "relative_attention_max_distance"
#: Past the last bucket of T5's bias.
_LONG = 150
_POOLED = "its keys each stand for global_block_size tokens of the encoder, and distances count those blocks"


def derive(subject: Subject) -> list[Row]:
    biased = [attention for attention in subject.on_identical_tokens.attentions if attention.is_biased]
    if not biased:
        return []
    if any("relative_attention_bias" in name for name in subject.saved):
        subject = subject.changed(**{_DISTANCE: 100} if subject.key(_DISTANCE) else {})
        attentions = tracing.trace(
            subject.model, tiny.inputs(subject.model, 0, _LONG), identical_tokens=True
        ).attentions
        biased = [piece for attention in attentions if attention.is_biased for piece in _pieces(subject, attention)]
    rows = []
    for row in _candidates(subject):
        with suppress(ValueError, TypeError):
            matches = [[_gives(part.encoding, attention) for attention in biased] for part in subject.parts(row)]
            if matches and all(map(any, matches)):
                rows.append(row)
                biased = [attention for i, attention in enumerate(biased) if not any(each[i] for each in matches)]
    if biased:
        raise Refusal("it adds a bias to its scores that is not ALiBi's, T5's or Swin's")
    return rows


def _pieces(subject: Subject, attention: Attention) -> list[Attention]:
    """In LongT5, three blocks of near keys may be followed by one key for each `global_block_size` tokens."""
    near = 3 * attention.bias.shape[-2]
    if attention.bias.shape[-1] <= near:
        return [attention]
    pooled = attention.bias[..., :: subject.model.config.global_block_size, near:]
    return [replace(attention, bias=bias) for bias in (attention.bias[..., :near], pooled[..., : pooled.shape[-2]])]


def _gives(encoding: Any, attention: Attention) -> bool:
    queries, keys = attention.bias.shape[-2:]
    theirs = attention.bias.reshape(-1, queries, keys)[: encoding.num_heads]  # the first window has no mask
    if isinstance(encoding, GridBiasBase):
        ours = encoding.bias().detach()
    elif keys == 3 * queries:  # a block of queries sees the blocks on either side too
        ours = encoding.bias(keys, keys)[:, queries:-queries].detach()
    else:
        ours = encoding.bias(queries, keys).detach()
    if ours.shape != theirs.shape:
        return False
    ours = ours.masked_fill(theirs < MASKED, -torch.inf)
    return bool((ours.softmax(-1) / theirs.softmax(-1) - 1).nan_to_num(0).abs().max() < 1e-4)


def _candidates(subject: Subject) -> Iterator[Row]:
    heads = subject.key("num_attention_heads", "num_heads")
    yield {"kind": "alibi", "heads": heads, "length": subject.key("max_seq_len")}
    yield {"kind": "alibi", "heads": heads, "width": subject.key("hidden_size")}
    for tensor, count in _patterns(subject, "relative_attention_bias.weight").items():
        stack = next(iter(re.findall("^(encoder|decoder)", tensor)), "")
        layers = subject.key("num_decoder_layers" if stack == "decoder" else "num_layers") if count > 1 else None
        name = {"name": stack if subject.model.config.is_encoder_decoder else "bias"}
        if "global_relative" in tensor:
            name = {"name": "global", "remark": _POOLED}
        for bidirectional in True, False:
            yield {
                "kind": "t5", **name, "tensor": tensor,
                "heads": heads, "buckets": subject.key("relative_attention_num_buckets"),
                "distance": subject.key(_DISTANCE) or [None, 128], "bidirectional": bidirectional, "layers": layers,
            }  # fmt: skip
    for tensor, count in _patterns(subject, "relative_position_bias_table").items():
        yield {
            "kind": "grid_bias", "name": "" if count > 1 else "bias", "tensor": tensor, "heads": heads,
            "image_size": subject.key("image_size"), "patch_size": subject.key("patch_size"),
            "window": subject.key("window_size"),
            "layers": subject.key("depths", "num_hidden_layers") if count > 1 else None,
            "prefix_tokens": int(not subject.key("window_size")),
        }  # fmt: skip
    for tensor in _patterns(subject, "continuous_position_bias_mlp.2.weight"):
        for downsamples in True, False:
            yield {
                "kind": "continuous_grid_bias", "tensor": tensor.removesuffix(".2.weight"), "heads": heads,
                "image_size": subject.key("image_size"), "patch_size": subject.key("patch_size"),
                "window": subject.key("window_size"), "layers": subject.key("depths"),
                "trained_windows": subject.key("pretrained_window_sizes"), "downsamples": downsamples,
            }  # fmt: skip


def _patterns(subject: Subject, ending: str) -> dict[str, int]:
    """The names of such tensors, with {} for the numbers that differ among them; and how many have each."""
    groups: dict[str, list[list[str]]] = {}
    for name in subject.saved:
        if (saved := subject.ending(name) if name.endswith(ending) else None) is not None:
            groups.setdefault(re.sub(r"\d+", "", saved), []).append(saved.split("."))
    return {
        ".".join(words[0] if len(set(words)) == 1 else "{}" for words in zip(*names, strict=True)): len(names)
        for names in groups.values()
    }

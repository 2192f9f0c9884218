"""Rows for terms that depend on content. `tracing` erases those, so each is checked on a plain forward pass."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from posenc import Encoding, ProfileBias, TransformerXL
from posenc.pretrained.describe.readers import Part
from tools.families.subject import Row, Subject
from tools.families.tiny import Raw, Refusal
from tools.families.tracing import MASKED

_RELATIVE = {"relative_attention": True, "pos_att_type": "p2c|c2p", "max_relative_positions": 9}
_DEBERTA = [_RELATIVE, _RELATIVE | {"pos_att_type": ["c2p"]}, _RELATIVE | {"max_relative_positions": -1}]
_DEBERTA_V2 = [*_DEBERTA, _RELATIVE | {"position_buckets": 4, "share_att_key": True, "norm_rel_ebd": "layer_norm"}]
_SHORT_PROFILES = {"sliding_window_size": 5, "rel_extent": 7}


def derive(subject: Subject) -> list[Row]:
    candidates = list(_candidates(subject))
    paths = list(dict.fromkeys(attention.path for attention in subject.on_identical_tokens.attentions))
    for row, settings in candidates:
        with suppress(ValueError, TypeError):
            if all(_matches(subject.changed(**changes), row, paths) for changes in settings):
                return [row]
    if candidates:
        raise Refusal("it adds a term to its scores that is not Shaw's, Transformer-XL's, DeBERTa's or Inkling's")
    return []


def _candidates(subject: Subject) -> Iterator[tuple[Row, list[Raw]]]:
    """Each with the settings that it must hold for."""
    key = subject.key
    row = {
        "layers": key("num_hidden_layers", "num_layers"),
        "unit": "tokens" if "input_ids" in subject.inputs else "frames",
    }
    sizes = {"width": key("hidden_size"), "heads": key("num_attention_heads")}
    if table := _pattern(subject, "distance_embedding.weight"):
        reach = {"left": key("left_max_position_embeddings"), "right": key("right_max_position_embeddings")}
        yield row | sizes | reach | {"kind": "shaw", "weights": {"weight": table}}, [{}]
    if table := _pattern(subject, "rel_pos_emb.weight"):
        reach = dict.fromkeys(("left", "right"), key("max_pos_emb", "max_position_embeddings"))
        head = {"head_dim": key("dim_head")} if key("dim_head") else sizes | {"head_dim": ["head_dim", None]}
        yield row | head | reach | {"kind": "shaw", "direction": -1, "weights": {"weight": table}}, [{}]
    if projection := _pattern(subject, "linear_pos.weight") or _pattern(subject, "relative_k_proj.weight"):
        biases = {name: _pattern(subject, f"bias_{name}") for name in "uv"}
        yield row | sizes | {"kind": "transformer_xl", "weights": {"projection.weight": projection} | biases}, [{}]
    for profiles, mixes in ("rel_logits_proj.proj", "r_proj"), ("position_bias.proj", "relative_position_bias.norm"):
        if table := _pattern(subject, profiles):
            table = re.sub(r"\.(self_)?attn\.", ".*.", table)  # it is saved under either
            fields = {
                "kind": "profiles", "mixes": mixes, "profiles": key("d_rel"), "extent": key("rel_extent"),
                "window": key("sliding_window_size"), "local_layers": key("local_layer_ids"),
                "strength": key("log_scaling_alpha"), "floor": key("log_scaling_n_floor"),
            }  # fmt: skip
            yield row | fields | {"weights": {"weight": table}}, [_SHORT_PROFILES]
    if key("relative_attention"):
        yield _deberta(subject, row | sizes | {"kind": "disentangled", "length": key("max_position_embeddings")})


def _deberta(subject: Subject, row: Row) -> tuple[Row, list[Raw]]:
    layer, weights = "encoder.layer.{}.attention.self", {"embeddings.weight": "encoder.rel_embeddings.weight"}
    if _pattern(subject, "in_proj.weight"):
        weights["key_proj.weight"] = f"{layer}.pos_proj.weight"
        weights |= {f"query_proj.{end}": f"{layer}.pos_q_proj.{end}" for end in ("weight", "bias")}
        return row | {"weights": weights}, _DEBERTA
    for end in "weight", "bias":
        weights[f"norm.{end}"] = f"encoder.LayerNorm.{end}"
        weights |= {f"{name}.{end}": f"{layer}.pos_{name}.{end}" for name in ("key_proj", "query_proj")}
    # Its code reads these with getattr, so its default config lacks them.
    options = {
        "head_dim": ["attention_head_size", None],
        "buckets": ["position_buckets", -1],
        "norm": ["norm_rel_ebd", "none"],
        "shared": ["share_att_key", False],
        "kernel": ["conv_kernel_size", 0],
    }
    return row | options | {"norm_eps": subject.key("layer_norm_eps"), "weights": weights}, _DEBERTA_V2


def _pattern(subject: Subject, ending: str) -> str | None:
    """How such a tensor is saved, with {} for its layer."""
    name = next((name for name in subject.saved if name.endswith(ending)), None)
    return name and re.sub(r"(?<=\.)\d+(?=\.)", "{}", subject.ending(name), count=1)


@dataclass
class _Seen:
    """What one attention computed."""

    q: Tensor | None = None
    k: Tensor | None = None
    scores: Tensor | None = None
    outputs: dict[str, Any] = field(default_factory=dict)  # of the modules inside it


def _matches(subject: Subject, row: Row, paths: list[str]) -> bool:
    parts = subject.parts(row)
    return len(parts) == len(paths) and all(_gives(subject, *each, row) for each in zip(parts, paths, strict=True))


def _gives(subject: Subject, part: Part, path: str, row: Row) -> bool:
    """Whether its weights are the model's, to within a hundredth of what the term changes."""
    module, encoding = subject.model.get_submodule(path), part.encoding
    seen = _watch(subject, module)
    scores = seen.scores[:1, ..., : seen.k.shape[-2]].double()  # without any sink
    q, k = (x.reshape(-1, scores.shape[1], *x.shape[-2:])[:1].double() for x in (seen.q, seen.k))
    scale = encoding.default_scale or getattr(module, "scaling", q.shape[3] ** -0.5)
    options = {"mask": scores > MASKED, "scale": scale}
    v, theirs = torch.eye(k.shape[2]).double().expand(*k.shape[:2], -1, -1), scores.softmax(3)
    given = {}
    if isinstance(encoding, TransformerXL):
        q = q - encoding.u[:, None]
    if isinstance(encoding, ProfileBias):
        given["mixes"] = seen.outputs[row["mixes"]].reshape(1, -1, q.shape[1], encoding.profiles).transpose(1, 2)
    is_seen = options["mask"].any(3, keepdim=True)
    for pair in (q, k), (q / scale, k), (q, k / scale):  # the model may have put the scale on either
        error = ((encoding.attend(*pair, v, **options, **given) - theirs) * is_seen).abs().max()
        if error < 0.01 * ((Encoding().attend(*pair, v, **options) - theirs) * is_seen).abs().max():
            return True
    return False


def _watch(subject: Subject, attention: Any) -> _Seen:
    seen = _Seen()

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
            name, options = getattr(function, "__name__", ""), options or {}
            if name in ("matmul", "bmm") and seen.q is None and arguments[0].shape == arguments[1].mT.shape:
                seen.q, seen.k = arguments[0].clone(), arguments[1].mT.clone()
            elif name == "softmax" and seen.scores is None:
                seen.scores = arguments[0].clone()
            elif name == "scaled_dot_product_attention" and seen.scores is None:
                seen.q, seen.k = arguments[:2]
                seen.scores = seen.q @ seen.k.mT * options["scale"] + options["attn_mask"]
            return function(*arguments, **options)

    def forward(*arguments: Any, **options: Any) -> Any:
        with Watcher():
            return type(attention).forward(attention, *arguments, **options)

    with ExitStack() as stack:
        for path, module in attention.named_modules():
            hook = module.register_forward_hook(lambda _, __, out, path=path: seen.outputs.update({path: out}))
            stack.enter_context(hook)
        stack.enter_context(mock.patch.object(attention, "forward", forward))
        subject.model(**subject.inputs)
    return seen

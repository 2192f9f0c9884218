"""Putting a scheme into torch's own attention layers."""

import functools
import itertools
import math
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from posenc import (
    Additive,
    Compose,
    DecomposedBias,
    Encoding,
    GridBiasBase,
    LearnedGrid,
    RelativeBias,
    RotaryBase,
    checks,
)

Model = TypeVar("Model", bound=nn.Module)

NAME = "position_encoding"  # of the submodule that holds the scheme, and so of its weights in a state dict
_STACKS = (nn.TransformerEncoder, nn.TransformerDecoder)
_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def attach(model: Model, encoding: Encoding) -> Model:
    """Make the self-attention of every `nn.MultiheadAttention` in a model use a scheme, in place.

    `embed` runs on entry to each `nn.TransformerEncoder` and `nn.TransformerDecoder`. Cross-attention is untouched: in
    a decoder layer that is `multihead_attn`, and elsewhere any call whose query and key differ. The state dict keeps
    its keys, and gains the scheme's weights under `position_encoding`, so attach before making an optimiser.

    Examples:
        >>> import posenc
        >>> layer = attach(nn.TransformerEncoderLayer(32, 4, batch_first=True), posenc.T5Bias(4))
        >>> list(layer.state_dict())[4]
        'self_attn.position_encoding.weight'
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but got {checks.describe(model)}")
    if not isinstance(encoding, Encoding):
        raise TypeError(f"encoding must be a posenc.Encoding, but got {checks.describe(encoding)}; see posenc.build")
    if any(isinstance(module, _Attached) for module in model.modules()):
        raise ValueError(
            "the model already has a scheme attached; call posenc.detach first, or attach a posenc.Compose"
        )
    cross = {module.multihead_attn for module in model.modules() if isinstance(module, nn.TransformerDecoderLayer)}
    attentions = {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, nn.MultiheadAttention) and module not in cross and module.kdim == module.embed_dim
    }
    if not attentions:
        raise ValueError("the model has no nn.MultiheadAttention for self-attention; call the scheme's hooks yourself")
    stacks = {path: module for path, module in model.named_modules() if isinstance(module, _STACKS)}
    stacked = {module for stack in stacks.values() for module in stack.modules()}
    is_embedded = bool(stacks) and all(module in stacked for module in model.modules() if isinstance(module, _LAYERS))
    first = next(iter(attentions.values()))
    encoding.to(first.out_proj.weight.device)
    for path, attention in attentions.items():
        _check_fit(path or "the model", attention, encoding, is_embedded=is_embedded)

    owner = _owner(model, [*stacks, *attentions])
    owner.add_module(NAME, encoding.train(first.training))
    for attention in attentions.values():
        # A hook is what keeps nn.TransformerEncoderLayer off its fused path, which never calls the attention module.
        _convert(attention, _Attention, owner, hook=attention.register_forward_pre_hook(_do_nothing))
    for stack in stacks.values():
        _convert(stack, _Stack, owner, nested=vars(stack).get("use_nested_tensor"))
        vars(stack)["use_nested_tensor"] = False
    return model


def detach(model: Model) -> Model:
    """Undo `attach`. Pass the same model."""
    attached = [module for module in model.modules() if isinstance(module, _Attached)]
    owners = {module._attachment["owner"] for module in attached}
    if not attached:
        raise ValueError("the model has no scheme attached")
    if not owners <= set(model.modules()):
        raise ValueError("the scheme was attached to a larger model; pass that one")
    for owner in owners:
        delattr(owner, NAME)
    for module in attached:
        attachment = vars(module).pop("_attachment")
        module.__class__ = type(module).__bases__[1]
        if "hook" in attachment:
            attachment["hook"].remove()
        elif attachment["nested"] is None:
            del vars(module)["use_nested_tensor"]
        else:
            vars(module)["use_nested_tensor"] = attachment["nested"]
    return model


def _check_fit(path: str, attention: nn.MultiheadAttention, encoding: Encoding, is_embedded: bool) -> None:
    def refuse(why: str) -> ValueError:
        return ValueError(f"cannot attach {type(encoding).__name__} to {path}: {why}")

    if type(attention).forward is not nn.MultiheadAttention.forward:
        raise refuse(f"{type(attention).__name__} has a forward of its own; call the scheme's hooks in it")
    if attention.bias_k is not None or attention.add_zero_attn:
        raise refuse("add_bias_kv and add_zero_attn add a key that has no position; build it without them")
    parts = encoding.parts if isinstance(encoding, Compose) else [encoding]
    if any(isinstance(part, (Additive, RotaryBase)) and part.seq_dim != -2 for part in parts):
        raise refuse("attach follows the layer's batch_first by itself; build the scheme without seq_dim")
    grids = [part for part in parts if isinstance(part, (LearnedGrid, GridBiasBase, DecomposedBias))]
    if encoding.axes is not None and len(grids) < len(parts):
        raise refuse("it needs the coordinates of a grid, and torch's layers are given none")
    if encoding.extra_channels:
        raise refuse("it makes the embeddings wider than the layer; apply it before a projection instead")
    length = getattr(grids[0], "prefix_tokens", 0) + math.prod(grids[0].shape) if grids else 1
    x = attention.out_proj.weight.new_zeros(1, length, attention.embed_dim).detach()
    q = x.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)
    was_training = encoding.training
    try:
        with torch.no_grad():
            embeds = encoding.eval().embed(x) is not x
            encoding.attend(*encoding.rotate(q, q), q)
    except ValueError as error:
        raise refuse(f"it has {attention.num_heads} heads of width {attention.head_dim}, and {error}") from None
    finally:
        encoding.train(was_training)
    if embeds and not is_embedded:
        raise refuse(
            "it acts on the embeddings, on entry to an nn.TransformerEncoder or nn.TransformerDecoder, "
            "and the model has layers in neither; call encoding.embed(x) yourself"
        )


def _owner(model: nn.Module, paths: list[str]) -> nn.Module:
    """The innermost module that holds all of these. A container would run the scheme as one of its layers."""
    levels = zip(*(path.split(".") for path in paths), strict=False)
    names = [level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels)]
    ancestors = [model.get_submodule(".".join(names[:count])) for count in range(len(names), -1, -1)]
    return next((module for module in ancestors if not isinstance(module, _CONTAINERS)), model.get_submodule(paths[0]))


def _convert(module: nn.Module, mixin: type, owner: nn.Module, **undo: Any) -> None:
    """A new class, unlike a new `forward` attribute, survives copies of the module and direct calls of `forward`."""
    original: type = type(module)
    module.__class__ = _attached_class(mixin, original)
    vars(module)["_attachment"] = {"owner": owner, **undo}


@functools.cache
def _attached_class(mixin: type, original: type) -> type:
    return type(original.__name__, (mixin, original), {"__module__": original.__module__})


def _blank(mixin: type, original: type) -> Any:
    return object.__new__(_attached_class(mixin, original))


def _do_nothing(module: nn.Module, args: Any) -> None:
    pass


class _Attached(nn.Module):
    _attachment: dict[str, Any]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, type(self).__bases__, self.__getstate__()  # type: ignore[no-untyped-call]


class _Stack(_Attached):
    layers: Any

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if args:
            return super().forward(self._embedded(args[0]), *args[1:], **kwargs)
        name = next(name for name in ("src", "tgt", *kwargs) if name in kwargs)
        return super().forward(**{**kwargs, name: self._embedded(kwargs[name])})

    def _embedded(self, x: Tensor) -> Tensor:
        encoding: Encoding = getattr(self._attachment["owner"], NAME)
        if x.ndim == 2:
            return encoding.embed(x[None])[0]
        if self.layers[0].self_attn.batch_first:
            return encoding.embed(x)
        return encoding.embed(x.transpose(0, 1)).transpose(0, 1)


class _Attention(_Attached):
    def forward(
        self: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        arguments = query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
        if query is key:
            return _self_attention(self, *arguments)
        if query.shape != key.shape:
            return super().forward(*arguments)  # type: ignore[no-any-return]
        # Code such as attention(norm(x), norm(x), x) passes equal tensors that are not one object.
        is_self = (query == key).all()
        if not torch.compiler.is_compiling():
            return _self_attention(self, *arguments) if is_self else super().forward(*arguments)
        ours, theirs = _self_attention(self, *arguments), super().forward(*arguments)
        weights = None if ours[1] is None else torch.where(is_self, ours[1], theirs[1])
        return torch.where(is_self, ours[0], theirs[0]), weights


def _self_attention(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None,
    need_weights: bool,
    attn_mask: Tensor | None,
    average_attn_weights: bool,
    is_causal: bool,
) -> tuple[Tensor, Tensor | None]:
    """What `nn.MultiheadAttention` computes, with the scheme's `rotate` and `attend` in the middle."""
    encoding: Encoding = getattr(layer._attachment["owner"], NAME)
    is_batched = checks.floats("query", query).ndim == 3
    q, k, v = (x.unflatten(-1, (layer.num_heads, -1)) for x in _projections(layer, query, key, value))
    if not is_batched:
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    else:
        q, k, v = (x.transpose(1, 2) if layer.batch_first else x.permute(1, 2, 0, 3) for x in (q, k, v))
    q, k = encoding.rotate(q, k)

    if is_causal and key_padding_mask is None and not need_weights:
        attn_mask = None  # torch takes the hint on trust here too
    bias = _additive_mask(attn_mask, key_padding_mask, q)
    causal = bool(is_causal) and attn_mask is None
    dropout = layer.dropout if layer.training else 0.0
    weights = None
    if need_weights:
        weights = _weights(encoding, q, k, bias, causal, dropout)
        out = weights @ v
        weights = weights.mean(1) if average_attn_weights else weights
    else:
        out = encoding.attend(q, k, v, causal=causal, dropout=dropout, bias=bias)

    out = layer.out_proj(
        (out.transpose(1, 2) if layer.batch_first or not is_batched else out.permute(2, 0, 1, 3)).flatten(2)
    )
    return (out, weights) if is_batched else (out[0], None if weights is None else weights[0])


def _projections(layer: Any, query: Tensor, key: Tensor, value: Tensor) -> Any:
    if layer.in_proj_weight is None:
        weights = layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight
    elif query is key and key is value:
        return nn.functional.linear(query, layer.in_proj_weight, layer.in_proj_bias).chunk(3, -1)
    else:
        weights = layer.in_proj_weight.chunk(3)
    biases = [None] * 3 if layer.in_proj_bias is None else layer.in_proj_bias.chunk(3)
    return [nn.functional.linear(*operands) for operands in zip((query, key, value), weights, biases, strict=True)]


def _additive_mask(attn_mask: Tensor | None, key_padding_mask: Tensor | None, q: Tensor) -> Tensor | None:
    """torch's two masks as one term for the scores. In its boolean masks, True means not allowed."""
    batch, heads, length, _ = q.shape
    terms = []
    if attn_mask is not None:
        if attn_mask.shape != ((length, length) if attn_mask.ndim == 2 else (batch * heads, length, length)):
            raise ValueError(
                f"attn_mask has shape {tuple(attn_mask.shape)}, but must be {(length, length)} "
                f"or {(batch * heads, length, length)}"
            )
        terms.append(attn_mask if attn_mask.ndim == 2 else attn_mask.unflatten(0, (batch, heads)))
    if key_padding_mask is not None:
        if torch.atleast_2d(key_padding_mask).shape != (batch, length):
            raise ValueError(
                f"key_padding_mask has shape {tuple(key_padding_mask.shape)}, but must be {(batch, length)}"
            )
        terms.append(key_padding_mask.reshape(batch, 1, 1, length))
    if any(term.dtype != torch.bool and not term.is_floating_point() for term in terms):
        raise TypeError("attn_mask and key_padding_mask must be boolean or floats, as for torch; use mask.bool()")
    terms = [q.new_zeros(t.shape).masked_fill(t, -math.inf) if t.dtype == torch.bool else t for t in terms]
    return sum(terms[1:], terms[0]) if terms else None


def _weights(encoding: Encoding, q: Tensor, k: Tensor, bias: Tensor | None, causal: bool, dropout: float) -> Tensor:
    parts = encoding.parts if isinstance(encoding, Compose) else [encoding]
    length = q.shape[2]
    if any(type(part).attend is not Encoding.attend for part in parts):
        one_hot = torch.eye(length, dtype=q.dtype, device=q.device).expand(*q.shape[:2], -1, -1)
        return encoding.attend(q, k, one_hot, causal=causal, dropout=dropout, bias=bias)
    scores = (q * q.shape[-1] ** -0.5 @ k.mT).to(torch.promote_types(q.dtype, torch.float32))
    for part in parts:
        if isinstance(part, RelativeBias):
            scores = scores + part.bias(length, length, dtype=scores.dtype, device=q.device)
    if bias is not None:
        scores = scores + bias
    if causal:
        scores = scores + torch.full((length, length), -math.inf, device=q.device).triu(1)
    is_blind = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
    return torch.dropout(weights.to(q.dtype), dropout, True)

"""Putting a scheme into torch's own attention layers."""

import functools
import itertools
import math
import threading
from collections.abc import Collection
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from posenc import Additive, Compose, DecomposedBias, Encoding, GridBiasBase, LearnedGrid, RotaryBase, checks
from posenc._ops.torch_compat import all_true, in_backward
from posenc.migrate.multihead import self_attention

Model = TypeVar("Model", bound=nn.Module)

NAME = "position_encoding"  # of the submodule that holds the scheme, and so of its weights in a state dict
_STACKS = (nn.TransformerEncoder, nn.TransformerDecoder)
_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class _Thread(threading.local):
    in_stack = False  # whether the `forward` of a stack, which has called `embed`, is running


_thread = _Thread()


def attach(
    model: Model, encoding: Encoding, *, cross_attention: Collection[str] | None = None, manual_embed: bool = False
) -> Model:
    """Make the self-attention of every `nn.MultiheadAttention` in a model use a scheme, in place.

    `embed` runs on entry to each `nn.TransformerEncoder` and `nn.TransformerDecoder`. The state dict keeps its keys,
    and gains the scheme's weights under `position_encoding`, so attach before making an optimiser.

    Args:
        cross_attention: the paths of the modules to leave alone, or `()` for none. All others are self-attention, where
            fewer queries than keys are the last of them. torch's own layers need no listing. Without this argument, any
            other module raises an error if it gets different queries and keys.
        manual_embed: your code calls `encoding.embed` itself wherever it runs layers without their stack. Otherwise
            that raises an error, since the layers would get no positions.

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
    checks.flag("manual_embed", manual_embed)
    attentions = _self_attentions(model, cross_attention)
    if not attentions:
        raise ValueError("the model has no nn.MultiheadAttention for self-attention; call the scheme's hooks yourself")
    stacks = {path: module for path, module in model.named_modules() if isinstance(module, _STACKS)}
    stacked = {module for stack in stacks.values() for module in stack.modules()}
    is_embedded = bool(stacks) and all(module in stacked for module in model.modules() if isinstance(module, _LAYERS))
    first = next(iter(attentions.values()))
    encoding.to(first.out_proj.weight.device)
    embeds = [
        _check_fit(path or "the model", attention, encoding, is_embedded=is_embedded or manual_embed)
        for path, attention in attentions.items()
    ]

    owner = _owner(model, [*stacks, *attentions])
    owner.add_module(NAME, encoding.train(first.training))
    in_layers = {module.self_attn for module in model.modules() if type(module) in _LAYERS}
    for path, attention in attentions.items():
        facts = {
            "path": path,
            "is_declared": cross_attention is not None or attention in in_layers,
            "needs_stack": any(embeds) and attention in stacked and not manual_embed,
        }
        # A hook is what keeps nn.TransformerEncoderLayer off its fused path, which never calls the attention module.
        _convert(attention, _SelfAttention, owner, hook=attention.register_forward_pre_hook(_do_nothing), **facts)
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
        ours = next(kind for kind in type(module).__mro__ if kind.__bases__[0] in _MIXINS)
        module.__class__ = _with_ancestor(type(module), ours, ours.__bases__[1])
        if "hook" in attachment:
            attachment["hook"].remove()
        elif attachment["nested"] is None:
            del vars(module)["use_nested_tensor"]
        else:
            vars(module)["use_nested_tensor"] = attachment["nested"]
    return model


def _self_attentions(model: nn.Module, cross_attention: Collection[str] | None) -> dict[str, nn.MultiheadAttention]:
    modules = dict(model.named_modules(remove_duplicate=False))
    found = {path: module for path, module in modules.items() if isinstance(module, nn.MultiheadAttention)}
    cross = {module.multihead_attn for module in modules.values() if isinstance(module, nn.TransformerDecoderLayer)}
    if cross_attention is None:
        cross |= {module for module in found.values() if module.kdim != module.embed_dim}
    elif isinstance(cross_attention, str):
        raise TypeError(f"cross_attention must be a list of paths; pass [{cross_attention!r}]")
    for path in cross_attention or ():
        if path not in found:
            raise ValueError(f"cross_attention names {path!r}, but the attention modules are {list(found)}")
        cross.add(found[path])
    return {path: found[path] for path, module in model.named_modules() if path in found and module not in cross}


def _check_fit(path: str, attention: nn.MultiheadAttention, encoding: Encoding, is_embedded: bool) -> bool:
    """Raise unless the scheme fits. Return whether it acts on the embeddings."""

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
            "and the model has layers in neither; call encoding.embed(x) yourself, and pass manual_embed=True"
        )
    return embeds


def _owner(model: nn.Module, paths: list[str]) -> nn.Module:
    """The innermost module that holds all of these. A container would run the scheme as one of its layers."""
    levels = zip(*(path.split(".") for path in paths), strict=False)
    names = [level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels)]
    ancestors = [model.get_submodule(".".join(names[:count])) for count in range(len(names), -1, -1)]
    return next((module for module in ancestors if not isinstance(module, _CONTAINERS)), model.get_submodule(paths[0]))


def _convert(module: nn.Module, mixin: type, owner: nn.Module, **undo: Any) -> None:
    """A new class, unlike a new `forward` attribute, survives copies of the module and direct calls of `forward`."""
    original = parametrize.type_before_parametrizations(module)
    module.__class__ = _with_ancestor(type(module), original, _attached_class(mixin, original))
    vars(module)["_attachment"] = {"owner": owner, **undo}


def _with_ancestor(kind: type, old: type, new: type) -> type:
    """`kind` with `new` in place of `old`. weight_norm and FSDP give a module classes of their own, which stay."""
    if kind is old:
        return new
    if not issubclass(kind, old):
        return kind
    return type(kind.__name__, tuple(_with_ancestor(base, old, new) for base in kind.__bases__), dict(vars(kind)))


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

    @property
    def _encoding(self) -> Encoding:
        return getattr(self._attachment["owner"], NAME)  # type: ignore[no-any-return]


class _Stack(_Attached):
    layers: Any

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if args:
            args = self._embedded(args[0]), *args[1:]
        else:
            name = next(name for name in ("src", "tgt", *kwargs) if name in kwargs)
            kwargs[name] = self._embedded(kwargs[name])
        was_in_stack, _thread.in_stack = _thread.in_stack, True
        try:
            return super().forward(*args, **kwargs)
        finally:
            _thread.in_stack = was_in_stack

    def _embedded(self, x: Tensor) -> Tensor:
        encoding = self._encoding
        if x.ndim == 2:
            return encoding.embed(x[None])[0]
        if self.layers[0].self_attn.batch_first:
            return encoding.embed(x)
        return encoding.embed(x.transpose(0, 1)).transpose(0, 1)


class _SelfAttention(_Attached):
    def forward(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        facts = self._attachment
        # Activation checkpointing runs a layer again in the backward pass, without its stack.
        if facts["needs_stack"] and not _thread.in_stack and not in_backward():
            raise RuntimeError(
                f"{facts['path']} ran outside its nn.TransformerEncoder or nn.TransformerDecoder, which adds the "
                "positions; call the stack, or call encoding.embed(x) yourself and give attach manual_embed=True"
            )
        if not facts["is_declared"] and query is not key:
            _refuse_different(query, key, facts["path"])
        return self_attention(self, self._encoding, query, key, value, *args, **kwargs)


class _Attention(_Attached):
    """What pickles of release 0.2.0 hold. They record no roles: a call is self-attention if query and key are equal."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        if query is key or torch.equal(query, key):
            return self_attention(self, self._encoding, query, key, value, *args, **kwargs)
        return super().forward(query, key, value, *args, **kwargs)


_MIXINS = (_Stack, _SelfAttention, _Attention)


def _refuse_different(query: Tensor, key: Tensor, path: str) -> None:
    """Equal tensors, as in attention(norm(x), norm(x), x), leave no doubt."""
    message = (
        f"{path or 'the model'} got different queries and keys, so posenc cannot tell what it is for. Give attach "
        f"cross_attention=[{path!r}] to leave it alone, or cross_attention=() if it is self-attention whose queries "
        "are the last of its keys"
    )
    if query.shape != key.shape:
        raise ValueError(message)
    are_equal = ((query == key) | (query.isnan() & key.isnan())).all()
    if not (all_true(are_equal, message) if torch.compiler.is_compiling() else are_equal):
        raise ValueError(message)

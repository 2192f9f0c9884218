"""Attention with masks and a relative bias, a block of queries at a time so that memory is linear in length.

A bias depends on key index − query index alone. With a block's queries in reverse order, its bias matrix is therefore
a sliding window over one line of numbers, and SDPA on the CPU reads that view without copying it.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from posenc._ops.angles import working_dtype
from posenc._ops.tracing import exporting, transformed

#: From distances (key position − query position) and a dtype to the bias, (heads, *distances.shape).
Bias = Callable[[Tensor, torch.dtype], Tensor]

VIEW_QUERIES = 256  # in a block whose bias is only a view
CPU_SCORES = 2**22  # in a block whose bias or mask is written out
ACCELERATOR_SCORES = 2**27
FEWEST_QUERIES = 16  # in any block; fewer would spend their time reading keys


class Rules(NamedTuple):
    causal: bool
    mask: Tensor | None  # (batch or 1, heads or 1, queries or 1, keys)
    documents: Tensor | None  # (batch or 1, keys)
    positions: Tensor | None  # (batch or 1, keys)
    bias: Bias | None
    scale: float | None
    dropout: float


def attend(q: Tensor, k: Tensor, v: Tensor, rules: Rules) -> Tensor:
    device = q.device.type
    if q.dtype != torch.float64 and not q.is_meta and torch.is_autocast_enabled(device):
        # Left on, autocast would round the bias and copy its view.
        dtype = torch.get_autocast_dtype(device)
        with torch.autocast(device, enabled=False):
            return attend(q.to(dtype), k.to(dtype), v.to(dtype), rules)
    if q.dtype != k.dtype or q.dtype != v.dtype:
        raise TypeError(f"q, k and v must have one dtype, but got {q.dtype}, {k.dtype} and {v.dtype}")

    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    if batch == 0 or queries == 0 or keys == 0:
        return q[..., :1].expand(-1, -1, -1, v.shape[-1]) * 0
    if rules.bias is None and rules.mask is None and rules.documents is None:
        if not rules.causal or queries == 1:
            return _sdpa(q, k, v, None, rules)
        if queries == keys:
            return _sdpa(q, k, v, None, rules, is_causal=True)
    if transformed():  # a Python loop over blocks would tie the graph to one length
        return _block(q, k, v, None, 0, queries, rules)

    line = _line(q, keys, rules)
    if queries <= FEWEST_QUERIES:
        return _block(q, k, v, line, 0, queries, rules)
    if fused := _reads_view(q, k, v, line, rules):
        step = VIEW_QUERIES if rules.causal else queries
    elif rules.bias is None and not rules.causal and rules.documents is None:
        step = queries  # the caller's mask goes to SDPA as it is
    else:
        scores = batch * (heads if rules.bias else 1) * keys
        step = max(FEWEST_QUERIES, (CPU_SCORES if q.is_cpu else ACCELERATOR_SCORES) // scores)
    if step >= queries:
        return _block(q, k, v, line, 0, queries, rules)

    # The longest block goes first, so that the others fit in the memory it frees.
    blocks = reversed(list(zip(range(0, queries, step), q.split(step, 2), strict=True)))
    if torch.is_grad_enabled():
        # A block that wrote its bias out computes it again in the backward pass, instead of keeping it.
        run, rules = (_block, rules) if fused else (_recomputed_block, _snapshot(rules))
        return torch.cat([run(part, k, v, line, first, queries, rules) for first, part in blocks][::-1], 2)
    out = q.new_empty(batch, heads, queries, v.shape[-1])
    for first, part in blocks:
        out[:, :, first : first + step] = _block(part, k, v, line, first, queries, rules)
    return out


def _line(q: Tensor, keys: int, rules: Rules) -> Tensor | None:
    """The bias at each distance from 1 − keys to queries − 1, where distances are those of the indices."""
    if rules.bias is None or rules.positions is not None:
        return None
    queries = q.shape[2]
    line = rules.bias(torch.arange(1 - keys, queries, device=q.device), working_dtype(q.dtype)).contiguous()
    if rules.causal and queries > 1:
        line = torch.nn.functional.pad(line[:, :keys], (0, queries - 1), value=-math.inf)
    return line


def _reads_view(q: Tensor, k: Tensor, v: Tensor, line: Tensor | None, rules: Rules) -> bool:
    """Whether SDPA's fused CPU kernel will take the bias as a view. Its fallback writes out every score."""
    if line is None or rules.mask is not None or rules.documents is not None or not q.is_cpu:
        return False
    choice = torch._fused_sdp_choice(q, k, v, line[None, :, :1, None], rules.dropout, enable_gqa=True)
    return choice == SDPBackend.FLASH_ATTENTION.value


def _snapshot(rules: Rules) -> Rules:
    """Copy what has one entry for each key, since callers reuse those buffers before the backward pass."""
    mask, documents, positions = (
        x.clone() if x is not None and (x.ndim == 2 or x.shape[2] == 1 or x.is_inference()) else x
        for x in (rules.mask, rules.documents, rules.positions)
    )
    return rules._replace(mask=mask, documents=documents, positions=positions)


def _recomputed_block(*arguments: Any) -> Tensor:
    # A mask for each query is too big to copy. As an argument of its own, autograd checks that it is unchanged.
    out: Tensor = checkpoint(lambda _, *rest: _block(*rest), arguments[-1].mask, *arguments, use_reentrant=False)
    return out


def _block(q: Tensor, k: Tensor, v: Tensor, line: Tensor | None, first: int, queries: int, rules: Rules) -> Tensor:
    """Attend for those of `queries` queries that `q` holds, from number `first` on."""
    count, keys = q.shape[2], k.shape[2]
    own = slice(keys - queries + first, keys - queries + first + count)  # the keys of the same tokens
    if rules.causal and first + count != queries:
        k, v, keys = k[:, :, : own.stop], v[:, :, : own.stop], own.stop

    allowed = None
    if rules.mask is not None:
        allowed = rules.mask[..., :keys] if rules.mask.shape[2] == 1 else rules.mask[:, :, first : first + count, :keys]
    if rules.documents is not None:
        allowed = _both(allowed, rules.documents[:, None, own, None] == rules.documents[:, None, None, :keys])
    if rules.causal and (line is None or allowed is not None):
        index = torch.arange(keys, device=q.device)
        allowed = _both(allowed, (index[own, None] >= index)[None, None])
    blind = None
    if rules.mask is not None and allowed is not None:
        # Kernels disagree on a query with no allowed key, so let it see them all and then zero its output.
        blind = ~allowed.any(-1, keepdim=True)
        allowed = allowed | blind

    backwards = line is not None and count > 1
    if line is not None and queries == 1:
        bias = line[None, :, None]
    elif line is not None:
        start = queries - first - count
        bias = line[None, :, start : start + count + keys - 1].unfold(-1, keys, 1)
    elif rules.bias is not None:
        at = torch.arange(keys, device=q.device)[None] if rules.positions is None else rules.positions
        bias = rules.bias(at[:, None, :keys] - at[:, own, None], working_dtype(q.dtype)).transpose(0, 1)
    else:
        bias = None
    if bias is not None and allowed is not None:
        bias = torch.where(allowed.flip(2) if backwards else allowed, bias, -math.inf)
    if bias is not None and not q.is_cpu:
        # Accelerators want it dense and in the dtype of q. Shifted, the scores that matter are those least rounded.
        bias = (bias - bias.detach().amax(-1, keepdim=True)).to(q.dtype).contiguous()

    out = _sdpa(q.flip(2) if backwards else q, k, v, allowed if bias is None else bias, rules)
    out = out.flip(2) if backwards else out
    return out if blind is None else out.masked_fill(blind, 0)


def _both(allowed: Tensor | None, also: Tensor) -> Tensor:
    return also if allowed is None else allowed & also


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, rules: Rules, is_causal: bool = False) -> Tensor:
    group = q.shape[1] // k.shape[1]
    if not q.is_cpu and (mask is not None or q.dtype == torch.float32):
        # These calls go to CUDA's memory-efficient kernel. It has no grouped heads, and its backward pass can fault
        # when only the bias needs a gradient.
        if group != 1:
            k, v, group = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), 1
        if mask is not None and mask.requires_grad and not q.requires_grad and not transformed():
            q = q.detach().requires_grad_()
    grouped = True if group != 1 else False  # noqa: SIM210 - a symbolic comparison is not a bool
    out = scaled_dot_product_attention(q, k, v, mask, rules.dropout, is_causal, scale=rules.scale, enable_gqa=grouped)
    # Export records views that rely on SDPA's strides, which the ONNX converter then changes.
    return out.clone(memory_format=torch.contiguous_format) if exporting() else out

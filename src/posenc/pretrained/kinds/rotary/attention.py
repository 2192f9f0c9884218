"""ReRoPE, Self-Extend or a sliding window as an attention function of transformers.

It gets queries and keys that the model has rotated as usual, so the KV cache is the model's own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from posenc import CappedRotary, Encoding, ReRoPE

Function = Callable[..., tuple[Tensor, Any]]
#: An additive mask hides a key with a value below this.
_HIDDEN = -1e3
_QUERIES = 256  # at once, where the scores are written out


class Capped:
    """Stands in for transformers' `ALL_ATTENTION_FUNCTIONS`, which is `interface`, in one layer."""

    def __init__(self, interface: Any, encoding: Encoding, window: int) -> None:
        self.interface, self.encoding, self.window = interface, encoding, window

    def get_interface(self, implementation: str, eager: Function) -> Function:
        check_implementation(implementation)
        return partial(self._attend, self.interface.get_interface(implementation, eager), implementation == "eager")

    def _attend(
        self,
        own: Function,
        is_eager: bool,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        **options: Any,
    ) -> tuple[Tensor, Any]:
        queries = query.shape[2]
        if attention_mask is None and queries > 1:  # any further keys are the empty part of a static cache
            key, value = key[:, :, :queries], value[:, :, :queries]
        if key.shape[2] <= self.window:
            return own(module, query, key, value, attention_mask, **options)

        mask, bias, q_positions, k_positions = attention_mask, None, None, None
        if mask is not None:
            mask = mask[..., : key.shape[2]]
            mask, bias = (mask > _HIDDEN, mask) if mask.is_floating_point() else (mask, None)
            q_positions, k_positions = positions_under(mask)
        if isinstance(self.encoding, ReRoPE):
            query = self.encoding.sharpened(query, q_positions, offset=key.shape[2] - queries if mask is None else 0)
        if is_eager:
            run = partial(own, module, **options)
            return self._by_own_function(run, query, key, value, attention_mask), None
        out = self.encoding.attend(
            query, key, value, k_positions, q_positions=q_positions, causal=True, mask=mask, bias=bias,
            scale=options.get("scaling"), dropout=options.get("dropout", 0.0),
            window=None if isinstance(self.encoding, CappedRotary) else self.window,
        )  # fmt: skip
        return out.transpose(1, 2).contiguous(), None

    def _by_own_function(self, run: Function, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        """That keeps what else the model does to its scores, such as Gemma 2's soft cap and gpt-oss's sinks.

        Each key appears twice, near and far, in channels of its own, and the mask shows a query one of the two.
        """
        hidden = torch.finfo(q.dtype).min
        if bias is None:
            bias = q.new_full((1, 1, q.shape[2], k.shape[2]), hidden).triu(k.shape[2] - q.shape[2] + 1)
        bias = bias[..., : k.shape[2]]
        q_positions, k_positions = positions_under(bias > _HIDDEN)
        is_capped = isinstance(self.encoding, CappedRotary)
        if isinstance(self.encoding, CappedRotary):
            width = q.shape[3]
            q = torch.cat((q, self.encoding.moved(q, q_positions, 1)), 3)
            k = torch.cat((pad(k, (0, width)), pad(self.encoding.moved(k, k_positions, 0), (width, 0))), 2)
            v = torch.cat((v, v), 2)
        outs = []
        for first in range(0, q.shape[2], _QUERIES):
            some = slice(first, first + _QUERIES)
            is_near = (q_positions[:, some, None] - k_positions[:, None] < self.window)[:, None]
            sides = (is_near, ~is_near) if is_capped else (is_near,)
            part = torch.cat([torch.where(side, bias[:, :, some], hidden) for side in sides], 3)
            is_used = (part > _HIDDEN).flatten(0, 2).any(0)
            is_used[0] = True  # for a block of nothing but padding
            outs.append(run(q[:, :, some], k[:, :, is_used], v[:, :, is_used], part[..., is_used])[0])
        return torch.cat(outs, 1)


def positions_under(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Those of the queries and of the keys, where each token stands after all that it may see.

    A cache keeps no positions. This finds them through padding, packed documents, branches and preallocated caches.
    """
    seen = mask[:, 0]
    q_positions = seen.sum(2) - 1
    is_seen, first_query = seen.max(1)
    # The keys that a query is the first to see are the last of its own, so they count back from it.
    group = first_query.masked_fill(~is_seen, -1)
    groups, order = group.sort(stable=True)
    later = torch.searchsorted(groups, groups, right=True) - 1 - torch.arange(seen.shape[2], device=seen.device)
    k_positions = q_positions.gather(1, first_query) - later.scatter(1, order, later)
    return q_positions, k_positions.masked_fill(~is_seen, 0)


def check_implementation(implementation: str) -> None:
    if implementation not in ("sdpa", "eager"):
        raise ValueError(
            f"this method replaces the attention, and cannot read the masks of {implementation}; "
            "call model.set_attn_implementation('sdpa')"
        )

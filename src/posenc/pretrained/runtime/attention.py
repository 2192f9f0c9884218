"""ReRoPE, Self-Extend or a sliding window as an attention function of transformers.

It gets queries and keys that the model has rotated as usual, so the KV cache is the model's own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from posenc import ReRoPE, Rotary
from posenc.pretrained.source.capping import WINDOW, Capping

Function = Callable[..., tuple[Tensor, Any]]
#: An additive mask hides a key with a value below this.
_HIDDEN = -1e3
_QUERIES = 256  # at once, where the scores are written out
_NOT_CAUSAL = "this method is for attention that looks only back, and this call looks ahead too; unpatch the model"


class Capped:
    """The `interface.Attention` of one layer.

    Args:
        method: a completed one.
        rotary: what turns the layer's keys; None for a layer that does not rotate, which only a window concerns.
    """

    def __init__(self, method: Capping, rotary: Rotary | None) -> None:
        assert method.window is not None
        self.method, self.window = method, method.window
        self.encoding = None if rotary is None else method.encoding(rotary)
        #: Queries before this position are left to the model.
        self.first_capped = max(self.window, method.capped_from or 0)

    def __call__(
        self,
        implementation: str,
        own: Function,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        **options: Any,
    ) -> tuple[Tensor, Any]:
        check_implementation(implementation)
        given, queries = (module, query, key, value, attention_mask), query.shape[2]
        if attention_mask is None and queries > 1:  # any further keys are the empty part of a static cache
            key, value = key[:, :, :queries], value[:, :, :queries]
        keys = key.shape[2]
        if keys <= self.first_capped:
            return own(*given, **options)
        if options.get("is_causal") is False:
            raise ValueError(_NOT_CAUSAL)

        mask, bias, q_positions, k_positions = attention_mask, None, None, None
        if mask is not None:
            mask = mask[..., :keys]
            mask, bias = (mask > _HIDDEN, mask) if mask.is_floating_point() else (mask, None)
            q_positions, k_positions = positions_under(mask)
        longest = keys if q_positions is None else self._longest(q_positions, keys)
        if longest <= self.first_capped:
            return own(*given, **options)
        if self.method.max_length is not None and longest > self.method.max_length:
            raise ValueError(
                f"the input has {longest:,} tokens, but {self.method.method} was set up for at most "
                f"{self.method.max_length:,}; patch or extend the model again for a larger length"
            )
        _check_options(options, q_positions)
        if isinstance(self.encoding, ReRoPE):
            query = self.encoding.sharpened(query, q_positions, offset=keys - queries if mask is None else 0)
        if self.encoding is not None and self.method.method != WINDOW and implementation != "eager":
            out = self.encoding.attend(
                query, key, value, k_positions, q_positions=q_positions, causal=True, mask=mask, bias=bias,
                scale=options.get("scaling"), dropout=options.get("dropout", 0.0),
            )  # fmt: skip
            return out.transpose(1, 2).contiguous(), None
        if q_positions is None or k_positions is None:
            k_positions = torch.arange(keys, device=key.device)[None]
            q_positions = k_positions[:, keys - queries :]
        if options.get("scaling") is None:
            options["scaling"] = query.shape[3] ** -0.5  # the heads are about to get wider
        run = partial(own, module, **options)
        return self._by_own_function(run, query, key, value, q_positions, k_positions, mask, bias), None

    def _longest(self, q_positions: Tensor, keys: int) -> int:
        """The most tokens that a query sees. A compiled graph cannot tell, and leaves the limit to the encoding."""
        if torch.compiler.is_compiling():
            return self.first_capped + 1
        first, highest = torch.stack((q_positions[:, 0].max(), q_positions.max())).tolist()
        if first > keys - q_positions.shape[1] and highest >= self.first_capped:
            raise ValueError(_NOT_CAUSAL)
        return int(highest) + 1

    def _by_own_function(
        self,
        run: partial[tuple[Tensor, Any]],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        q_positions: Tensor,
        k_positions: Tensor,
        mask: Tensor | None,
        bias: Tensor | None,
    ) -> Tensor:
        """That keeps what else the model does to its scores, such as Gemma 2's soft cap and gpt-oss's sinks.

        A block of queries gets the near keys that it sees and then the far ones, each in channels of their own.
        """
        width, outs = q.shape[3], []
        q = torch.cat((q, self._moved(q, q_positions, 1)), 3)
        for first in range(0, q.shape[2], _QUERIES):
            some = slice(first, first + _QUERIES)
            i, j = q_positions[:, None, some, None], k_positions[:, None, None]
            is_seen = j <= i if mask is None else mask[:, :, some]
            is_near = (i - j < self.window) | (i < self.first_capped)
            is_far = ~is_near if self.method.sinks is None else ~is_near & (j < self.method.sinks)
            sides = is_seen & is_near, is_seen & is_far
            near, far = (side.flatten(0, 2).any(0) for side in sides)
            near[0] = True  # for a block of nothing but padding
            far_k = self._moved(k[:, :, far], k_positions[:, far], 0)
            keys = torch.cat((pad(k[:, :, near], (0, width)), pad(far_k, (width, 0))), 2)
            used = torch.cat((near.nonzero(), far.nonzero()))[:, 0]
            allowed = torch.cat((sides[0][..., near], sides[1][..., far]), 3)
            added = q.new_zeros(()) if bias is None else bias[:, :, some][..., used]
            added = torch.where(allowed, added, torch.finfo(q.dtype).min)
            if (temperature := self.method.far_temperature or 1) != 1 and far.any():
                seen = added[..., -far_k.shape[2] :]
                change = _cooling(q[:, :, some, width:], far_k, seen, temperature, run.keywords)
                added = torch.where(allowed, added + pad(change, (len(used) - far_k.shape[2], 0)).to(q.dtype), added)
            outs.append(run(q[:, :, some], keys, v[:, :, used], added)[0])
        return torch.cat(outs, 1)

    def _moved(self, x: Tensor, positions: Tensor, side: int) -> Tensor:
        return x if self.encoding is None else self.encoding.moved(x, positions, side)


def _cooling(q: Tensor, k: Tensor, bias: Tensor, temperature: float, options: dict[str, Any]) -> Tensor:
    """What takes the model's own scores of the far keys to those of `functional.Far` at this temperature."""
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = q.to(wide) @ k.to(wide).repeat_interleave(q.shape[1] // k.shape[1], 1).mT * options["scaling"]
    if cap := options.get("softcap"):
        scores = cap * (scores / cap).tanh()
    is_seen = bias > _HIDDEN
    scores = scores + bias.masked_fill(~is_seen, 0)
    cooled = (scores / temperature).masked_fill(~is_seen, torch.finfo(wide).min)
    change: Tensor = cooled - (1 - temperature) * cooled.logsumexp(3, keepdim=True) - scores
    return change.masked_fill(~is_seen, 0)


def _check_options(options: dict[str, Any], q_positions: Tensor | None) -> None:
    """Refuse what a call asks for and would not get."""
    if options.get("output_attentions"):
        raise ValueError("this method keeps no attention weights past the trained length; leave output_attentions out")
    ids = options.get("position_ids")
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.shape[1] < 3 or torch.compiler.is_compiling():
        return
    has_gap = ids.diff()[:, 1:] != 1
    if q_positions is not None:
        is_next = q_positions.diff() == 1
        has_gap = has_gap & is_next[:, 1:] & is_next[:, :-1]  # among tokens that are not padding
    if has_gap.any():
        raise ValueError("this method counts distances in tokens, but position_ids has gaps; leave position_ids out")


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

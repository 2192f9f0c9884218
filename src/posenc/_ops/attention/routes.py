"""Choosing how to run a call."""

from collections.abc import Callable

import torch
from torch import Tensor

from posenc._ops.attention import autograd, capped, compiled, content, masks, planning, ready, scores, sdpa
from posenc._ops.attention.call import Call
from posenc._ops.torch_compat import autocasting, compiling_plainly, softmax_is_watched, transformed


def attend(call: Call) -> Tensor:
    q, k, v = call.q, call.k, call.v
    if autocasting() and q.dtype != torch.float64 and not q.is_meta and torch.is_autocast_enabled(q.device.type):
        # Left on, autocast would round the bias and copy its view.
        dtype = torch.get_autocast_dtype(q.device.type)
        with torch.autocast(q.device.type, enabled=False):
            return attend(call.mapped(lambda x: x.to(dtype)))
    if q.dtype != k.dtype or q.dtype != v.dtype:
        raise TypeError(f"q, k and v must have one dtype, but got {q.dtype}, {k.dtype} and {v.dtype}")
    batch, _, queries, keys = call.shape
    if batch == 0 or queries == 0 or keys == 0:
        return _zeros(call)
    call = sdpa.with_positive_scale(call)
    if not transformed() and not softmax_is_watched():
        return _eager(call)
    if compiling_plainly() and compiled.is_worthwhile(call):
        return _with_width_of(v, _compiled(sdpa.with_one_width(call) if q.is_cpu else call))
    found = sdpa.as_given(call)
    return sdpa.attend(call) if found is None else found


def attend_capped(call: Call, cap: int, move: Callable[[Tensor, Tensor, int], Tensor], start: int) -> Tensor:
    """With far keys for the queries from position `start` on. See `functional.Far`."""

    def with_far(part: Call) -> Tensor:
        return attend(capped.with_far(part, cap, move))

    if start == 0:
        return with_far(call)
    early = _queries_before(call, start)
    if early is None:
        is_early = call.positions()[0][:, None, :, None] < start
        return torch.where(is_early, attend(call), with_far(call))
    _, _, queries, keys = call.shape
    if early in (0, queries):
        return attend(call) if early else with_far(call)
    seen = early + call.shift if call.causal and not call.by_position else keys
    first = call.part(call.whole()._replace(queries=slice(0, early), keys=slice(0, seen)))
    rest = call.part(call.whole()._replace(queries=slice(early, queries)))
    return torch.cat((attend(first), with_far(rest)), 2)


def _queries_before(call: Call, position: int) -> int | None:
    """How many stand before a position, if that can be known and they are the same first ones in every row."""
    queries = call.shape[2]
    if call.is_counted and not transformed():
        return min(max(position - call.shift, 0), queries)
    if not call.is_readable:
        return None
    is_before = call.positions()[0] < position
    count = int(is_before[:1].sum())
    return count if (is_before == (torch.arange(queries, device=is_before.device) < count)).all() else None


def _zeros(call: Call) -> Tensor:
    """They depend on every input, since DDP waits for the gradient of each weight."""
    weights = {} if call.formula is None else call.formula.weights()
    inputs = [x for x in (*call.tensors().values(), *weights.values()) if x.is_floating_point()]
    nothing = torch.stack([x[None][:0].sum().to(call.q.dtype) for x in inputs]).sum()
    return nothing.expand(*call.shape[:3], call.v.shape[3]).clone()


def _eager(call: Call) -> Tensor:
    if call.window is not None or not call.is_counted:
        call = masks.trimmed(masks.counted(call))
    if call.lookups and call.mask is not None and call.mask.shape[2] == 1 and call.is_readable and call.mask.all():
        call = call.replace(mask=None)
    if call.cap is not None and (step := capped.decode_step(call)) is not None:
        return step
    v, is_small = call.v, call.cap is None and planning.is_small(call)
    if is_small and (bias := ready.bias(call)) is not None:
        return sdpa.with_bias(call, bias)
    if call.q.is_cpu and not is_small:
        call = sdpa.with_one_width(call)
    found = sdpa.as_given(call)
    if found is None and is_small:
        found = sdpa.attend(scores.tabulated(call) if call.is_counted else call)
    return _with_width_of(v, autograd.attend(content.with_key_products(call)) if found is None else found)


def _compiled(call: Call) -> Tensor:
    found = sdpa.as_given(call)
    if found is not None:
        return found
    return compiled.attend(content.with_key_products(call)) if compiled.serves(call) else sdpa.attend(call)


def _with_width_of(v: Tensor, out: Tensor) -> Tensor:
    return out if out.shape[3] == v.shape[3] else out[..., : v.shape[3]].contiguous()

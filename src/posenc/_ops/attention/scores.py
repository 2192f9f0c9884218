"""What is added to `q·k` before the softmax. A new kind of term joins in `terms`, and autograd finds its gradient."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from posenc._ops.attention import content, masks, toeplitz
from posenc._ops.attention.call import Call
from posenc._ops.torch_compat import transformed

SMALL_TABLE = 2**18  # distances; a longer table must be in proportion to the number of tokens


class Terms(NamedTuple):
    bias: Tensor | None  # for SDPA: floats with −∞ at hidden keys, or a boolean mask
    blind: Tensor | None  # the queries that see no key, whose result must be set to zero
    is_reversed: bool  # whether `bias` has the last query first

    def in_order(self, x: Tensor) -> Tensor:
        """A tensor with queries on axis 2, from their own order to that of `bias`, or back."""
        return x.flip(2) if self.is_reversed else x

    def result(self, out: Tensor) -> Tensor:
        out = self.in_order(out)
        return out if self.blind is None else out.masked_fill(self.blind, 0)


def terms(call: Call) -> Terms:
    _, _, queries, keys = call.shape
    is_reversed = call.table is not None and call.is_counted and queries > 1
    if call.table is not None and call.is_toeplitz:
        view = toeplitz.reversed_view(_for_device(masked_table(call, call.table), call), keys)[None]
        return Terms(view if call.q.is_cpu else view.clone(memory_format=torch.contiguous_format), None, is_reversed)

    # Only the CPU's kernels are known to give no NaN for a row of −∞.
    is_tolerant = call.q.is_cpu and not transformed() and call.cap is None
    allowed, blind, dense = masks.allowed(call), None, call.dense
    if dense is not None and not is_tolerant:
        allowed = dense != -math.inf if allowed is None else allowed & (dense != -math.inf)
    if allowed is not None and masks.can_hide_every_key(call):
        blind = ~allowed.any(-1, keepdim=True)
        if not is_tolerant:
            allowed = allowed | blind
            dense = None if dense is None else dense.masked_fill(blind, 0)
    if call.lookups:
        dense = content.term(call) if dense is None else dense + content.term(call)
    if is_reversed:
        allowed, dense = (None if x is None else x.flip(2) for x in (allowed, dense))

    bias = _relative(call)
    if dense is not None:
        bias = dense.to(call.dtype) if bias is None else bias + dense.to(call.dtype)
    if bias is None:
        return Terms(allowed, blind, is_reversed)
    if allowed is not None:
        bias = torch.where(allowed, bias, -math.inf)
    return Terms(bias if call.q.is_cpu else _for_device(bias, call).contiguous(), blind, is_reversed)


def tabulated(call: Call) -> Call:
    """Call the formula once, on every distance from the lowest to the highest, unless those are too many."""
    if call.formula is None:
        return call
    _, _, queries, keys = call.shape
    if call.is_counted:
        lowest, highest = 1 - queries - call.shift, keys - 1 - call.shift
    else:
        q_positions, k_positions = call.positions()
        if not call.is_readable or q_positions.is_floating_point() or k_positions.is_floating_point():
            return call
        lowest, highest = distance_range(q_positions, k_positions)
        if not 0 <= highest - lowest < min(queries * keys, max(SMALL_TABLE, 8 * (queries + keys))):
            return call
    distances = torch.arange(lowest, highest + 1, device=call.q.device)
    table = call.formula.evaluate(call.weights or {}, distances, call.dtype).contiguous()
    return call.replace(formula=None, weights=None, table=table, first_distance=lowest)


def distance_range(q_positions: Tensor, k_positions: Tensor) -> tuple[int, int]:
    (q_lowest, q_highest), (k_lowest, k_highest) = q_positions.aminmax(dim=1), k_positions.aminmax(dim=1)
    return int((k_lowest - q_highest).min()), int((k_highest - q_lowest).max())


def masked_table(call: Call, table: Tensor) -> Tensor:
    """With −∞ at the distances that the causal mask, the window or `beyond` hides."""
    lowest, highest = call.first_distance, call.first_distance + table.shape[1] - 1
    reach = math.inf if call.window is None else call.window - 1
    first, last = -reach, 0 if call.causal else reach
    if call.beyond is not None:
        first, last = (first, call.beyond) if call.beyond < 0 else (call.beyond, last)
    before, after = int(max(0, first - lowest)), int(max(0, highest - last))
    if before + after >= table.shape[1]:
        return torch.full_like(table, -math.inf)
    if before + after == 0:
        return table
    return torch.nn.functional.pad(table[:, before : table.shape[1] - after], (before, after), value=-math.inf)


def _relative(call: Call) -> Tensor | None:
    if call.table is not None and call.is_counted:
        return toeplitz.reversed_view(call.table, call.shape[3])[None]
    if call.table is not None:
        q_positions, k_positions = call.positions()
        columns = masks.distances(q_positions + call.first_distance, k_positions)
        rows, heads = len(columns), len(call.table)
        found = call.table.expand(rows, heads, -1).gather(2, columns.view(rows, 1, -1).expand(rows, heads, -1))
        return torch.unflatten(found, 2, columns.shape[1:])
    if call.formula is not None:
        distances = masks.distances(*call.positions())
        return call.formula.evaluate(call.weights or {}, distances, call.dtype).transpose(0, 1)
    return None


def _for_device(bias: Tensor, call: Call) -> Tensor:
    """Accelerators want it in the dtype of q. Shifted so that the largest is 0, the terms that matter round least."""
    if call.q.is_cpu or bias.dtype == call.q.dtype:
        return bias
    return (bias - bias.detach().amax(-1, keepdim=True).nan_to_num()).to(call.q.dtype)

"""The terms and the mask of a block as one bias, in the form that the kernels take."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from posenc._ops.attention import masks
from posenc._ops.attention.call import Call
from posenc._ops.attention.terms.table import Table, reversed_view
from posenc._ops.torch_compat import transformed


class Bias(NamedTuple):
    values: Tensor | None  # floats with −∞ at hidden keys, or a boolean mask
    fully_masked_rows: Tensor | None  # the queries that see no key, whose result must be set to zero
    is_reversed: bool  # whether both have the last query first

    def in_order(self, x: Tensor) -> Tensor:
        """A tensor with queries on axis 2, from their own order to that of `values`, or back."""
        return x.flip(2) if self.is_reversed else x

    def result(self, out: Tensor) -> Tensor:
        return self.in_order(out if self.fully_masked_rows is None else out.masked_fill(self.fully_masked_rows, 0))


def bias(call: Call, *, for_sdpa: bool = False) -> Bias:
    """For SDPA it has the dtype that the device's kernels want, and no row of −∞ where that could give NaN."""
    _, _, queries, keys = call.shape
    first = call.terms[0] if call.terms else None
    is_reversed = isinstance(first, Table) and call.has_default_positions and queries > 1
    is_rounded = for_sdpa and not call.q.is_cpu
    if isinstance(first, Table) and call.is_toeplitz:
        table = first.masked(call.mask)
        view = reversed_view(_rounded(table, call) if is_rounded else table, keys)[None]
        return Bias(view.clone(memory_format=torch.contiguous_format) if is_rounded else view, None, is_reversed)

    values, allowed = None, masks.allowed(call)
    if allowed is not None and is_reversed:
        allowed = allowed.flip(2)
    for term in call.terms:
        more = term.values(call).flip(2) if is_reversed and term is not first else term.values(call)
        values = more if values is None else values + more

    avoids_nan = is_rounded or (for_sdpa and transformed())  # only the CPU's kernels give zeros for a row of −∞
    may_hide_all = call.mask.may_hide_all_keys
    if values is not None and avoids_nan and any(term.may_hide_keys for term in call.terms):
        allowed = values != -math.inf if allowed is None else allowed & (values != -math.inf)
        may_hide_all = True
    hidden = ~allowed.any(-1, keepdim=True) if allowed is not None and may_hide_all else None

    unmasked = hidden if avoids_nan else None
    if values is None:
        return Bias(allowed if allowed is None or unmasked is None else allowed | unmasked, hidden, False)
    if allowed is not None:
        fill = -math.inf if unmasked is None else torch.where(unmasked, values.new_zeros(()), -math.inf)
        values = torch.where(allowed, values, fill)
    return Bias(_rounded(values, call).contiguous() if is_rounded else values, hidden, is_reversed)


def _rounded(values: Tensor, call: Call) -> Tensor:
    """Accelerators want the dtype of q. Shifted so that the largest is 0, the terms that matter round least."""
    if values.dtype == call.q.dtype:
        return values
    return (values - values.detach().amax(-1, keepdim=True).nan_to_num()).to(call.q.dtype)

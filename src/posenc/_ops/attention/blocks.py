"""The forward and backward passes, a block at a time.

Every result is allocated before the loop. Small ones left between the large temporaries would fragment the heap until
it was as big as the whole matrix of scores, which is what torch's checkpoint on each block does.

`wanted` says, for each of `call.tensors()`, whether it needs a gradient. The first three are q, k and v.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel

from posenc._ops.angles import working_dtype
from posenc._ops.attention import plan, terms
from posenc._ops.attention.call import Block, Call, Result
from posenc._ops.attention.gradients import gradients
from posenc._ops.attention.kernels import flash, matmuls, sdpa
from posenc._ops.attention.terms.table import Table

Gradients = Sequence[Tensor | None]


def prepared(call: Call) -> Call:
    """A bare causal mask or window gets a table of zeros, so that its bias is a view too."""
    if call.terms or not call.is_toeplitz:
        return terms.prepared(call)
    lowest, highest = call.distance_range()
    return call.replace(terms=(Table(call.q.new_zeros(1, highest - lowest + 1, dtype=call.dtype), lowest, True),))


def at_once(call: Call) -> Result:
    """As one block, in operations that autograd can follow."""
    return matmuls.attend(call) if call.needs_lse else Result(sdpa.attend(call))


@torch.no_grad()
def forward(call: Call, blocks: Sequence[Block], wanted: Sequence[bool]) -> tuple[Tensor, Tensor]:
    """The result and the log-sum-exps. Those are zeros unless the call needs them or the flash kernel serves."""
    batch, heads, queries, _ = call.shape
    out = call.q.new_empty(batch, heads, queries, call.v.shape[3])
    lse = call.q.new_zeros(batch, heads, queries, dtype=call.dtype)
    is_flash = flash.serves(call)
    call = matmuls.with_keys_converted(call) if call.needs_lse and not is_flash else call
    for block in blocks:
        part = call.part(block)
        if is_flash:
            found = Result(*flash.forward(part))
        elif call.dropout and any(wanted):
            # Both passes must make the same call, or SDPA may choose kernels that drop different scores. This pass
            # never differentiates it, so it lets go of whatever the call would save.
            with torch.enable_grad(), saved_tensors_hooks(lambda _: None, lambda x: x):
                found = at_once(with_leaves(part, wanted))
        else:
            found = at_once(part)
        out[block[:3]] = found.out
        if found.lse is not None:
            lse[block[:3]] = found.lse
        del found  # before the next block's is made
    return out, lse


def backward(
    call: Call, blocks: Sequence[Block], wanted: Sequence[bool], result: Result | None, grad: Result
) -> list[Tensor | None]:
    """The gradients, in at least float32, of the wanted tensors that the result depends on.

    Args:
        result: that of the forward pass, if the flash kernel made it.
    """
    totals = [
        x.new_zeros(x.shape, dtype=working_dtype(x.dtype)) if is_wanted else x
        for x, is_wanted in zip(call.tensors(), wanted, strict=True)
    ]
    sums, used = call.with_tensors(totals), set()  # a block of this call shows where a block's gradients belong
    if result is None or torch.is_grad_enabled() or _is_only_of_lse(grad):
        call = matmuls.with_keys_converted(call) if call.needs_lse else call
        each: Iterator[tuple[Block, Gradients]] = ((b, _by_autograd(call, b, wanted, grad)) for b in blocks)
    else:
        each = _by_log_sum_exp(call, blocks, wanted, result, grad)
    for block, found in each:
        for index, (total, gradient) in enumerate(zip(sums.part(block).tensors(), found, strict=False)):
            if wanted[index] and gradient is not None:
                total.add_(gradient)
                used.add(index)
    return [total if index in used else None for index, total in enumerate(totals)]


def with_leaves(call: Call, wanted: Sequence[bool], keep_graph: bool = False) -> Call:
    """With stand-ins to differentiate by, so that hooks on the real tensors fire only once, on the total."""
    return call.with_tensors(
        x.view_as(x) if keep_graph and is_wanted else x.detach().requires_grad_(is_wanted)
        for x, is_wanted in zip(call.tensors(), wanted, strict=True)
    )


def _by_autograd(call: Call, block: Block, wanted: Sequence[bool], grad: Result) -> Gradients:
    keep_graph = torch.is_grad_enabled()
    part = with_leaves(call.part(block), wanted, keep_graph)
    # Only this kernel has a second derivative. With dropout the kernel cannot change, and SDPA says what it lacks.
    kernel = sdpa_kernel(SDPBackend.MATH) if keep_graph and not call.dropout else nullcontext()
    with torch.enable_grad(), kernel:
        found = at_once(part)
    return gradients(found, part.tensors(), [None if x is None else x[block[:3]] for x in grad])


def _by_log_sum_exp(
    call: Call, blocks: Sequence[Block], wanted: Sequence[bool], result: Result, grad: Result
) -> Iterator[tuple[Block, Gradients]]:
    assert result.lse is not None
    out = result.out if grad.lse is None else _with_lse_gradient(result.out, grad.out, grad.lse)
    lse = result.lse.masked_fill(result.lse == -math.inf, 0)  # no key; any value gives no gradient
    for block in blocks:
        if not any(wanted[3:]):
            yield block, flash.backward(call.part(block), *(x[block[:3]] for x in (out, lse, grad.out)))
            continue
        # A term that draws random numbers must be called on the same blocks as in the forward pass.
        for tile in [block] if call.is_random else plan.tiles(block):
            part = with_leaves(call.part(tile), wanted)
            yield tile, flash.backward_with_bias(part, *(x[tile[:3]] for x in (out, lse, grad.out)))


def _is_only_of_lse(grad: Result) -> bool:
    """Whether some query's log-sum-exp has a gradient and its result none, as in a second derivative."""
    if grad.lse is None:
        return False
    matters = grad.lse.abs() > torch.finfo(grad.out.dtype).eps * grad.lse.abs().max()
    return bool((matters & ~grad.out.any(3)).any())


def _with_lse_gradient(out: Tensor, grad: Tensor, lse_grad: Tensor) -> Tensor:
    """The kernel takes no gradient for the log-sum-exps, so this moves `out` to have the same effect.

    A score's gradient is `weight · (grad·v − grad·out + lse_grad)`, and `out` is used nowhere else. Moving it along
    `grad` can lower `grad·out` by `lse_grad`.
    """
    largest = grad.abs().amax(3, keepdim=True).to(lse_grad.dtype)  # so that no square underflows
    direction = grad / largest
    step = lse_grad[..., None] / largest / direction.square().sum(3, keepdim=True)
    return torch.where(largest == 0, out, (out - step * direction).to(out.dtype))

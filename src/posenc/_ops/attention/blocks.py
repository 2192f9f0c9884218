"""The forward and backward passes, a block at a time.

Every result is allocated before the loop. Small ones left between the large temporaries would fragment the heap until
it was as big as the whole matrix of scores, which is what torch's checkpoint on each block does.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel

from posenc._ops.angles import working_dtype
from posenc._ops.attention import capped, fused, planning, scores, sdpa
from posenc._ops.attention.call import WEIGHT, Block, Call

Gradients = Mapping[str, Tensor | None]


def prepared(call: Call) -> Call:
    """With the bias as a table where it can be. A bare causal mask or window gets one of zeros, to be a view too."""
    if call.is_toeplitz and not call.has_relative_bias:
        _, _, queries, keys = call.shape
        zeros = call.q.new_zeros(1, queries + keys - 1, dtype=call.dtype)
        return call.replace(table=zeros, first_distance=1 - queries - call.shift)
    return scores.tabulated(call)


@torch.no_grad()
def forward(call: Call, plan: Sequence[Block], wanted: Collection[str]) -> tuple[Tensor, Tensor]:
    """The result, and where the fused kernel serves, the log-sum-exps."""
    if capped.runs_in_pieces(call):
        return _forward_in_pieces(call)
    batch, heads, queries, _ = call.shape
    out = call.q.new_empty(batch, heads, queries, call.v.shape[3])
    lse = call.q.new_zeros(batch, heads, queries, dtype=call.dtype)
    is_fused = fused.serves(call) and call.cap is None
    for block in plan:
        part, place = call.part(block), block[:3]
        if is_fused:
            out[place], lse[place] = fused.forward(part)
        elif call.dropout and wanted:
            # Both passes must make the same call, or SDPA may choose kernels that drop different scores. This pass
            # never differentiates it, so it lets go of whatever the call would save.
            with torch.enable_grad(), saved_tensors_hooks(lambda _: None, lambda x: x):
                out[place] = sdpa.attend(with_leaves(part, wanted)[0]).detach()
        else:
            out[place] = sdpa.attend(part)
    return out, lse


def backward(
    call: Call, plan: Sequence[Block], wanted: Collection[str], out: Tensor, lse: Tensor | None, grad: Tensor
) -> dict[str, Tensor]:
    """The gradients of the wanted tensors that the result depends on, in at least float32."""
    tensors = call.tensors()
    totals = {name: grad.new_zeros(tensors[name].shape, dtype=working_dtype(tensors[name].dtype)) for name in wanted}
    used = set()
    each: Iterator[tuple[Block, Gradients]]
    is_joined = capped.runs_in_pieces(call) and all(name in capped.INPUTS for name in wanted)
    if lse is None or torch.is_grad_enabled() or (call.cap is not None and not is_joined):
        each = ((block, _by_autograd(call, block, wanted, grad)) for block in plan)
    elif is_joined:
        each = _by_piece(call, out, lse, grad)
    else:
        each = _by_log_sum_exp(call, plan, wanted, out, lse, grad)
    for block, found in each:
        places = call.places(block)
        for name in wanted:
            if (gradient := found.get(name)) is not None:
                totals[name][places.get(name, ...)].add_(gradient)
                used.add(name)
    return {name: totals[name] for name in used}


def with_leaves(call: Call, wanted: Collection[str], keep_graph: bool = False) -> tuple[Call, dict[str, Tensor]]:
    """Stand-ins to differentiate by, so that hooks on the real tensors fire only once, on the total."""
    is_swappable = call.formula is None or call.formula.module is not None

    def stand_in(name: str, x: Tensor) -> Tensor:
        if name.startswith(WEIGHT) and not is_swappable:
            return x
        return x.view_as(x) if keep_graph else x.detach().requires_grad_(name in wanted)

    tensors = {name: stand_in(name, x) for name, x in call.tensors().items()}
    return call.with_tensors(tensors), {name: tensors[name] for name in wanted}


def _forward_in_pieces(call: Call) -> tuple[Tensor, Tensor]:
    def run(piece: capped.Piece) -> tuple[Tensor, Tensor]:
        part = prepared(piece.call)
        return forward(part, planning.blocks(part, ()), ())

    near, *others = capped.pieces(call)
    out, lse = run(near)
    out = out.to(call.dtype)
    for piece in others:
        place = piece.block[:3]
        capped.join(out[place], lse[place], *run(piece))
    return out.to(call.q.dtype), lse


def _by_piece(call: Call, out: Tensor, lse: Tensor, grad: Tensor) -> Iterator[tuple[Block, Gradients]]:
    for piece in capped.pieces(call):
        part, totals = prepared(piece.call), [x[piece.block[:3]] for x in (out, lse, grad)]
        found = backward(part, planning.blocks(part, fused.INPUTS), fused.INPUTS, *totals)
        yield piece.block, {piece.names[name]: gradient for name, gradient in found.items()}


def _by_autograd(call: Call, block: Block, wanted: Collection[str], grad: Tensor) -> Gradients:
    keep_graph = torch.is_grad_enabled()
    part, leaves = with_leaves(call.part(block), wanted, keep_graph)
    # Only this kernel has a second derivative. With dropout the kernel cannot change, and SDPA says what it lacks.
    kernel = sdpa_kernel(SDPBackend.MATH) if keep_graph and not call.dropout else nullcontext()
    with torch.enable_grad(), kernel:
        out = sdpa.attend(part)
    if not out.requires_grad:
        return {}
    found = torch.autograd.grad(out, list(leaves.values()), grad[block[:3]], create_graph=keep_graph, allow_unused=True)
    return dict(zip(leaves, found, strict=True))


def _by_log_sum_exp(
    call: Call, plan: Sequence[Block], wanted: Collection[str], out: Tensor, lse: Tensor, grad: Tensor
) -> Iterator[tuple[Block, Gradients]]:
    lse = lse.masked_fill(lse == -math.inf, 0)  # of a query with no key, where any finite value gives no gradient
    for block in plan:
        if all(name in fused.INPUTS for name in wanted):
            yield block, fused.backward(call.part(block), *(x[block[:3]] for x in (out, lse, grad)))
            continue
        # A formula that draws random numbers must be called on the same blocks as in the forward pass.
        for tile in planning.tiles(block) if call.formula is None else [block]:
            part, leaves = with_leaves(call.part(tile), wanted)
            yield tile, fused.backward_with_bias(part, out[tile[:3]], lse[tile[:3]], grad[tile[:3]], leaves)

"""The passes of a long call on a GPU as one FlexAttention each. Where these give None, `blocks` does the work.

The kernel is compiled on the user's machine, for a card that this code may never have met. So the first use of each
variant runs a small case both ways, and a variant that fails to compile or disagrees is not used again.

The backward pass runs the forward kernel again, as the blocks do. So either route can follow the other.
"""

import warnings
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from posenc._ops.attention import blocks, plan
from posenc._ops.attention.call import Block, Call, Positions, Result
from posenc._ops.attention.gradients import gradients
from posenc._ops.attention.kernels import flex
from posenc._ops.torch_compat import HAS_FLEX_AUX, capturing, tracer

NARROWEST = 16  # channels in a head, for Triton's matmul
TRIAL_QUERIES, TRIAL_KEYS = 300, 430  # so that some tiles are hidden, some masked, some seen and some overhang
TRIAL_TOLERANCE = 0.03  # of the largest value; bfloat16 rounds by a tenth of this, and a wrong kernel is far off

Tensors = Sequence[Tensor | None]

_verdicts: dict[Hashable, bool] = {}


def forward(call: Call) -> tuple[Tensor, Tensor] | None:
    """As `blocks.forward`."""
    if (found := _checked(call, [False] * len(call.tensors()), None)) is None:
        return None
    out, lse = found
    assert out is not None
    return out, out.new_zeros(out.shape[:3], dtype=call.dtype) if lse is None else lse


def backward(call: Call, wanted: Sequence[bool], grad: Result) -> Tensors | None:
    """As `blocks.backward`. The kernel has no second derivative, and sums a table's gradient in no fixed order."""
    if torch.is_grad_enabled() or (any(wanted[3:]) and torch.are_deterministic_algorithms_enabled()):
        return None
    return _checked(call, wanted, grad)


def serves(call: Call) -> bool:
    if not HAS_FLEX_AUX or not call.q.is_cuda or call.dropout or call.q.dtype == torch.float64:
        return False
    return min(call.q.shape[3], call.v.shape[3]) >= NARROWEST and torch.backends.cuda.mem_efficient_sdp_enabled()


def _checked(call: Call, wanted: Sequence[bool], grad: Result | None) -> Tensors | None:
    if not serves(call) or tracer(call.q, call.k, call.v):
        return None
    # With one tile of queries torch takes another kernel, and with one of keys it misreads the lists of tiles.
    if min(call.shape[2:]) <= flex.TILE:
        return None
    leaves, arguments = _for_the_kernel(call, wanted)
    if arguments is None:
        return None
    variant = _variant(arguments, wanted)
    if not _verdicts.get(variant, not capturing(call.q)):
        return None
    try:
        if variant not in _verdicts:
            if not _passes_trial(call, wanted, grad is not None):
                return None
            _verdicts[variant] = True
        return _run(leaves, arguments, grad)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        _verdicts[variant] = False
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        warnings.warn(f"posenc attends in slower blocks, since FlexAttention failed ({cause})", stacklevel=1)
        return None


def _for_the_kernel(call: Call, wanted: Sequence[bool]) -> tuple[Call, flex.Arguments | None]:
    """The call with leaves to differentiate by, and the arguments that are made from them."""
    with torch.set_grad_enabled(any(wanted)):
        leaves = blocks.with_leaves(call, wanted)
        return leaves, flex.arguments_of(leaves)


def _run(leaves: Call, arguments: flex.Arguments, grad: Result | None) -> Tensors | None:
    """The result, or with `grad` the gradients."""
    with torch.set_grad_enabled(grad is not None):
        found = flex.attend(arguments)
    return found if found is None or grad is None else gradients(found, leaves.tensors(), grad)


def _variant(arguments: flex.Arguments, wanted: Sequence[bool]) -> Hashable:
    """What decides the code of the kernel."""
    q, k, v = arguments[:3]
    terms = tuple(type(term) for term in arguments.terms)
    sizes = q.shape[1], k.shape[1], q.shape[3], v.shape[3], len(arguments.rules)
    return q.device, q.dtype, arguments.k_positions.dtype, sizes, terms, arguments.needs_lse, tuple(wanted)


def _passes_trial(call: Call, wanted: Sequence[bool], is_backward: bool) -> bool:
    """It raises if the routes disagree, and is False if the compiler is turned off."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32).to(call.q)

    small = _corner(call)
    small = small.replace(q=normal(*small.q.shape), k=normal(*small.k.shape), v=normal(*small.v.shape), scale=None)
    exact = small.replace(q=small.q.to(call.dtype), k=small.k.to(call.dtype), v=small.v.to(call.dtype))
    expected: Tensors
    if is_backward:
        lse_grad = normal(*small.shape[:3]).to(call.dtype) if call.needs_lse else None
        grad = Result(normal(*small.shape[:3], small.v.shape[3]), lse_grad)
        exact_grad = Result(grad.out.to(call.dtype), lse_grad)
        expected = blocks.backward(exact, plan.blocks(exact, wanted), wanted, None, exact_grad)
    else:
        grad, expected = None, blocks.forward(exact, plan.blocks(exact, wanted), wanted)

    leaves, arguments = _for_the_kernel(small, wanted)
    assert arguments is not None
    if (found := _run(leaves, arguments, grad)) is None:
        return False
    count = None if is_backward or call.needs_lse else 1  # else there are no log-sum-exps to compare
    if not all(map(_agrees, found[:count], expected)):
        raise ArithmeticError("its result on a small case differs from that of the blocks")
    return True


def _corner(call: Call) -> Call:
    """The last queries and keys, under made-up rules of the same kinds. The real ones might hide all these keys."""
    batch, heads, queries, keys = call.shape
    some_queries, some_keys = slice(max(queries - TRIAL_QUERIES, 0), queries), slice(max(keys - TRIAL_KEYS, 0), keys)
    small = call.part(Block(slice(0, min(batch, 2)), slice(0, heads), some_queries, some_keys))
    (batch, _, queries, keys), mask, device = small.shape, small.mask, call.q.device
    offsets = torch.arange(batch, device=device)[:, None] * (keys // 3)  # so that the rows differ
    q_at = torch.arange(keys - queries, keys, device=device) + offsets
    k_at = torch.arange(keys, device=device) + offsets
    if mask.window is not None:
        mask = mask.replace(window=keys * 3 // 4)
    if mask.beyond is not None:
        mask = mask.replace(beyond=keys // 10 * (1 if mask.beyond > 0 else -1))
    if mask.k_documents is not None:
        mask = mask.replace(q_documents=q_at // keys, k_documents=k_at // keys)
    if mask.allowed is not None:
        mask = mask.replace(allowed=(k_at >= keys // 10)[:, None, None])
    positions = small.positions if call.has_default_positions else Positions(keys - queries, q_at, k_at)
    return small.replace(mask=mask, positions=positions)


def _agrees(found: Tensor | None, expected: Tensor | None) -> bool:
    if expected is None:
        return True
    tolerance = TRIAL_TOLERANCE * max(1.0, float(expected.nan_to_num(0, 0, 0).abs().max()))
    return found is not None and torch.allclose(found.to(expected), expected, rtol=0, atol=tolerance, equal_nan=True)

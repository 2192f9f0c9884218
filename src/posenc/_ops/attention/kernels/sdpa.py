"""A call as one `scaled_dot_product_attention`, in the form that reaches the device's fused kernels."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from posenc._ops.attention import scores
from posenc._ops.attention.call import Call
from posenc._ops.attention.terms.dense import Dense
from posenc._ops.torch_compat import cuda_flash_attention, exporting, jit_tracing, transformed, under_torch_func

_cudnn_flag = threading.RLock()  # the flag is global, so two threads could leave it off


def attend(call: Call) -> Tensor:
    bias = scores.bias(call, for_sdpa=True)
    call = call.replace(q=bias.in_order(call.q)) if bias.is_reversed else call
    if under_torch_func() and torch.is_grad_enabled():
        # A transform hides that the bias needs a gradient, so SDPA would choose a kernel that has none for it.
        with sdpa_kernel(SDPBackend.MATH):
            return bias.result(with_bias(call, bias.values))
    return bias.result(with_bias(call, bias.values))


def as_given(call: Call) -> Tensor | None:
    """The result, if SDPA needs no mask or bias beyond what the caller has already made."""
    mask, terms = call.mask, call.terms
    if call.needs_lse or mask.window is not None or mask.k_documents is not None:
        return None
    if mask.causal and (mask.by_position or jit_tracing()):  # a trace would record one branch for all lengths
        return None
    is_causal = mask.causal and call.q.shape[2] != 1
    if terms:
        is_one_tensor = len(terms) == 1 and isinstance(terms[0], Dense) and not terms[0].bias.requires_grad
        return attend(call) if is_one_tensor and mask.allowed is None and not is_causal else None
    if mask.allowed is not None:
        return None if is_causal else attend(call)
    if not is_causal:
        return with_bias(call, None)
    if call.positions.shift == 0:
        return with_bias(call, None, is_causal=True)
    if not transformed() and call.q.shape[3] % 8 == 0 and _has_flash_kernel(call):
        return cuda_flash_attention(call.q, call.k, call.v, call.dropout, call.scale)
    return None


def with_bias(call: Call, bias: Tensor | None, is_causal: bool = False) -> Tensor:
    q, k, v = call.q, call.k, call.v
    is_grouped = True if q.shape[1] != k.shape[1] else False  # noqa: SIM210 - a symbolic comparison is not a bool
    if not q.is_cpu and (bias is not None or q.dtype == torch.float32 or (is_grouped and _lacks_flash_kernel(call))):
        # These calls go to CUDA's memory-efficient kernel. It has no grouped heads, and its backward pass can fault
        # when only the bias needs a gradient.
        if is_grouped:
            return _ungrouped(call, bias, is_causal)
        if bias is not None and bias.requires_grad and not q.requires_grad and not transformed():
            q = q.detach().requires_grad_()
    with _without_cudnn() if bias is not None and _is_on_cuda(call) else nullcontext():
        out = scaled_dot_product_attention(
            q, k, v, bias, call.dropout, is_causal, scale=call.scale, enable_gqa=is_grouped
        )
    # Export records views that rely on SDPA's strides, which the ONNX converter then changes.
    return out.clone(memory_format=torch.contiguous_format) if exporting() else out


def _ungrouped(call: Call, bias: Tensor | None, is_causal: bool) -> Tensor:
    """The heads of a group become further queries of one head, so that no key or value is copied."""
    batch, heads, queries, keys = call.shape
    group = call.group
    if is_causal:
        members = [with_bias(call.replace(q=call.q[:, member::group]), None, True) for member in range(group)]
        return torch.stack(members, 2).flatten(1, 2)
    if bias is not None and (bias.shape[1] != 1 or bias.shape[2] != 1):
        rows = len(bias)
        bias = bias.expand(rows, max(group, bias.shape[1]), queries, keys).reshape(rows, -1, group * queries, keys)
    q = call.q.reshape(batch, heads // group, group * queries, -1)
    return with_bias(call.replace(q=q), bias).reshape(batch, heads, queries, -1)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """With a bias, cuDNN plans again for each length of a cache, and can give NaN gradients."""
    cuda = torch.backends.cuda
    with _cudnn_flag:
        was_enabled = cuda.cudnn_sdp_enabled()
        cuda.enable_cudnn_sdp(was_enabled and not cuda.mem_efficient_sdp_enabled())  # unless the caller asked for it
        try:
            yield
        finally:
            cuda.enable_cudnn_sdp(was_enabled)


def _is_on_cuda(call: Call) -> bool:
    """Outside a graph, in which the choice of kernel is the compiler's."""
    return call.q.is_cuda and not transformed()


def _lacks_flash_kernel(call: Call) -> bool:
    """As an old card does, or any for heads wider than 256."""
    return _is_on_cuda(call) and not _has_flash_kernel(call)


def _has_flash_kernel(call: Call) -> bool:
    cuda = torch.backends.cuda
    return call.q.is_cuda and cuda.can_use_flash_attention(
        cuda.SDPAParams(call.q, call.k, call.v, None, call.dropout, False, call.group != 1)
    )

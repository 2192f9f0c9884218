"""Every private name of torch that posenc uses. tests/_ops/test_torch_compat.py fails if torch changes one."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import _C, Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn.attention import SDPBackend
from torch.nn.utils import stateless
from torch.utils import _python_dispatch, _pytree

Function = TypeVar("Function", bound=Callable[..., Any])

_PLAIN_TYPES = (Tensor, nn.Parameter)
_TRACING_MODES = tuple(_C._TorchDispatchModeKey.__members__.values())  # fake, proxy and functional
_HAS_OLD_COMPILER = bool(torch.__version__ < "2.8")  # which cannot ask whether a size is static
#: What `tracer` says of a mode that only watches real tensors, as a FLOP counter does.
IN_DISPATCH_MODE = "a dispatch mode"
#: How many of its output, its log-sum-exp and its highest scores the operator of FlexAttention returns.
FLEX_RESULTS = 2 if torch.__version__ < "2.9" else 3
HAS_FLEX_AUX = bool(torch.__version__ >= "2.9")
#: Options of `custom_op` that keep an operator out of the CUDA graphs of `mode="reduce-overhead"`.
OUTSIDE_CUDA_GRAPHS: dict[str, Any] = {} if _HAS_OLD_COMPILER else {"tags": (torch.Tag.cudagraph_unsafe,)}

tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only


def exporting() -> bool:
    """Whether only standard operators will do. An old compiler is treated as export, since it can trace no more."""
    # In some releases torch.compiler.is_exporting is true in torch.compile too.
    return is_compiling() if _HAS_OLD_COMPILER else torch.compiler._is_exporting_flag


def tracer(*tensors: Tensor) -> str | None:
    """What needs to see every operation on these tensors, if anything does. A kernel would be invisible to it."""
    if is_compiling():
        return "torch.compile or torch.export"
    if _C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "torch.func or forward-mode differentiation"
    if _C._is_tracing():
        return "torch.jit.trace"
    for x in tensors:
        if type(x) not in _PLAIN_TYPES or not _C._has_storage(x) or x.is_neg() or x._is_zerotensor():
            return "a tensor subclass, or a tensor whose values are not plainly in memory"
    if not _C._len_torch_dispatch_stack():
        return None
    return "a tracing dispatch mode" if any(map(_C._get_dispatch_mode, _TRACING_MODES)) else IN_DISPATCH_MODE


def tracing(*tensors: Tensor) -> bool:
    """As `tracer`, except that a dispatch mode that only watches real tensors, as a FLOP counter does, is no tracer."""
    if transformed() or (_C._len_torch_dispatch_stack() and any(map(_C._get_dispatch_mode, _TRACING_MODES))):
        return True
    return any(type(x) not in _PLAIN_TYPES for x in tensors)


def autocasting() -> bool:
    """On any device. Autocast refuses to concatenate tensors of the 16-bit dtype that it was not set to."""
    return _C._is_any_autocast_enabled()


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """That to which autocast would lower `x`, if it would."""
    if not autocasting() or x.dtype == torch.float64 or x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return None
    return torch.get_autocast_dtype(x.device.type)


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """Turn autocast off on the device of `x`, since it would lower a matmul in a formula to 16 bits."""
    is_on = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.autocast(x.device.type, enabled=False) if is_on else nullcontext()


def is_observed() -> bool:
    """Whether a tracer, a dispatch mode or autocast acts on the operations that run."""
    return transformed() or _C._len_torch_dispatch_stack() > 0 or _C._is_any_autocast_enabled()


def in_dispatch_mode() -> bool:
    return not is_compiling() and _C._len_torch_dispatch_stack() > 0


def softmax_is_watched() -> bool:
    """Whether a dispatch mode needs attention to be one softmax over all its scores, as that of `audit` does."""
    if not _C._len_torch_dispatch_stack():
        return False
    return any(hasattr(mode, "needs_a_softmax") for mode in _python_dispatch._get_current_dispatch_mode_stack())


def name_of(operator: Any) -> str:
    """As a dispatch mode sees it, without its namespace, its overload and the mark of working in place."""
    return str(operator._schema.name.partition("::")[2].removesuffix("_"))


@functools.cache
def is_composite(operator: Any) -> bool:
    """Whether it is only a way to call other operators."""
    keys = _C.DispatchKey.CompositeImplicitAutograd, _C.DispatchKey.CPU
    return [_C._dispatch_has_kernel_for_dispatch_key(operator.name(), key) for key in keys] == [True, False]


def arguments_of(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs


def written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator changes in place."""
    if not operator._schema.is_mutable:
        return []
    given = arguments_of(operator, args, kwargs)
    return [given.get(each.name) for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write]


def constant_in_graphs(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would load the compiler when posenc is imported."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def with_static_address(x: Tensor) -> Tensor:
    """Tell the compiler that a global is as fixed as a buffer, so that no CUDA graph copies it at each replay."""
    torch._dynamo.mark_static_address(x)
    return x


def unobserved() -> AbstractContextManager[Any]:
    """Hide work from dispatch modes. Selective checkpointing needs the same operations in both of its passes."""
    return _python_dispatch._disable_current_modes() if _C._len_torch_dispatch_stack() else nullcontext()


def cuda_stream(device: torch.device) -> int:
    """The current stream, 0 for the default. torch.cuda.current_stream takes longer than a launch."""
    return _C._cuda_getCurrentRawStream(device.index)


def transformed() -> bool:
    """Whether the code is being made into a graph, or runs under `torch.func` or forward-mode differentiation."""
    return is_compiling() or _C._are_functorch_transforms_active() or _C._is_tracing() or forward_ad._current_level >= 0


def under_torch_func() -> bool:
    return not is_compiling() and _C._are_functorch_transforms_active()


def capturing(x: Tensor) -> bool:
    """Whether a graph is being made, so that the host cannot read `x`."""
    return tracer(x) is not None or x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing())


def all_true(condition: Tensor, message: str) -> bool:
    """Check values without stalling a GPU or breaking a graph.

    On the CPU and MPS the answer comes back, so that the caller can raise an error with the numbers in it. Elsewhere
    a failure is an asynchronous assert with `message`.
    """
    while not is_compiling() and _C._functorch.is_functorch_wrapped_tensor(condition):
        condition = _C._functorch.get_unwrapped(condition)  # under vmap, check the whole batch at once
    # Older releases of torch have no asynchronous assert on MPS.
    if (condition.is_cpu or condition.is_mps) and not is_compiling() and not _C._len_torch_dispatch_stack():
        return bool(condition.all())
    torch._assert_async(condition.all(), message)
    return True


def in_backward() -> bool:
    return not is_compiling() and _C._current_graph_task_id() != -1


def jit_tracing() -> bool:
    return not is_compiling() and _C._is_tracing()


def compiling_plainly() -> bool:
    """Whether this is `torch.compile`, with no export and no `torch.func` transform that needs standard operators."""
    if not torch.compiler.is_dynamo_compiling() or exporting():
        return False
    return not _C._are_functorch_transforms_active() and forward_ad._current_level < 0


@contextmanager
def autograd_inside_operator() -> Iterator[None]:
    """The dispatcher turns autograd off, beyond the reach of `enable_grad`, while a custom operator runs."""
    with ExitStack() as stack:
        for key in (_C.DispatchKey.AutogradFunctionality, _C.DispatchKey.AutogradOther, _C.DispatchKey.ADInplaceOrView):
            if not torch.is_inference_mode_enabled():
                stack.enter_context(_C._SetExcludeDispatchKeyGuard(key, False))
        yield


def sdpa_is_fused(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> bool:
    """Whether SDPA would take its flash kernel. On the CPU nothing public tells."""
    return torch._fused_sdp_choice(q, k, v, bias, enable_gqa=True) == SDPBackend.FLASH_ATTENTION.value


def cpu_flash_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """SDPA's result, and the log-sum-exp of each query's scores. A query with no key gets zeros and a finite one."""
    return torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias, scale=scale)


def cpu_flash_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, bias: Tensor | None, scale: float | None
) -> Any:
    """The gradients of q, k and v."""
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(grad, q, k, v, out, lse, 0.0, False, attn_mask=bias, scale=scale)


def cuda_flash_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None) -> Tensor:
    """Causal, with the queries as the last of the keys. The public `causal_lower_right` fails in a dispatch mode."""
    return torch._scaled_dot_product_flash_attention(q, k, v, dropout, is_causal=True, scale=scale)[0]


def compiled_for_any_size(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled with a graph for each variant of its arguments, and with no two sizes taken to be equal by chance."""
    from torch.fx.experimental import _config

    compiled = torch.compile(function, dynamic=True, fullgraph=True)

    def run(*arguments: Any) -> Any:
        with torch._dynamo.config.patch(recompile_limit=128), _config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return compiled(*arguments)

    return run


def with_tensors(module: nn.Module, tensors: dict[str, Tensor]) -> AbstractContextManager[Any]:
    """What `torch.func.functional_call` does around `forward`, for any method."""
    return stateless._reparametrize_module(module, tensors)


def share_hooks(source: nn.Module, target: nn.Module) -> None:
    """Give a module the forward and backward hooks of another. The handles that remove them keep working."""
    for name, value in vars(source).items():
        if name.startswith(("_forward_hooks", "_forward_pre_hooks", "_backward_", "_is_full_backward_hook")):
            vars(target)[name] = value


def eager_only() -> AbstractContextManager[Any]:
    """Run compiled modules as plain Python, without loading the compiler where nothing has used it."""
    may_compile = "torch._dynamo" in sys.modules or "torch.nn.attention.flex_attention" in sys.modules
    return torch.compiler.set_stance("force_eager") if may_compile else nullcontext()


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """Its `__torch_dispatch__` sees every operator that runs."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]


class ConvertedModule(nn.Module):
    """A module that is told of `.to()`, `.cuda()`, `.half()` and their like."""

    def _on_conversion(self, convert: Callable[[Tensor], Tensor]) -> None:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._on_conversion(fn)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

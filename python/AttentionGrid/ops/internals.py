"""Every private name of PyTorch that the operators use, so that a new release is checked here.

PyTorch has no public way to learn that a call may skip the dispatcher or that a graph will be used
again, nor to record an autograd node for one level of `torch.func`, as a built-in operator does.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _get_fp32_precision_getter,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._autograd import _get_current_graph_task_keep_graph
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad, profiler
from torch.autograd.function import _SingleLevelFunction
from torch.compiler import is_compiling, is_dynamo_compiling

from .. import _native

SingleLevelFunction: Any = _SingleLevelFunction
allow_single_level_functions = enable_single_level_autograd_function
is_autocasting = _is_any_autocast_enabled
function_modes = torch.overrides._get_current_function_mode_stack
_FLASH = torch._C._SDPBackend.FLASH_ATTENTION.value
keeps_graph = _get_current_graph_task_keep_graph
set_grad_enabled = torch._C._set_grad_enabled


def is_observed() -> bool:
    """Whether a compiler, tracer, transform, mode or profiler needs to see each operator."""
    return (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack() > 0
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
    )


def is_exporting() -> bool:
    """Whether torch.export or TorchScript is recording the call."""
    return torch.compiler.is_exporting() or (not is_dynamo_compiling() and _is_tracing())


def is_exporting_to_onnx() -> bool:
    """Dynamo, the exporter's second try, takes the public function for False."""
    if not is_exporting():
        return False
    from torch.onnx._internal.exporter import _flags

    return _flags._is_onnx_exporting or torch.onnx.is_in_onnx_export()


def flop_registries() -> list[dict[Any, Any]]:
    """The formulas of each `FlopCounterMode` that is counting, by operator."""
    if is_dynamo_compiling():
        return []
    modes = map(torch._C._get_dispatch_stack_at, range(_len_torch_dispatch_stack()))
    return [x.counter.flop_registry for x in modes if type(x).__name__ == "_FlopCounterMode"]


def has_chosen_sdpa_kernel() -> bool:
    """Whether `sdpa_kernel` has switched off a back end of the CPU or of CUDA."""
    c = torch._C
    on_cpu = c._get_flash_sdp_enabled() and c._get_math_sdp_enabled()
    return not (on_cpu and c._get_mem_efficient_sdp_enabled())


def chooses_flash(*args: Any, **kwargs: Any) -> bool:
    """Whether `F.scaled_dot_product_attention` runs its flash kernel on these arguments."""
    return torch._fused_sdp_choice(*args, **kwargs) == _FLASH


def enter_mode(mode: Any) -> None:
    """`mode.__enter__()`, which the compiler would refuse in a checkpoint as a side effect."""
    torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(
        lambda: torch._C._push_on_torch_function_stack(mode)
    )


def leave_mode() -> None:
    torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(
        lambda: torch._C._pop_torch_function_stack()
    )


def composite_kernel(overload: Any) -> Callable[..., Any]:
    """The operator as PyTorch defines it, past any kernel that has been registered over that."""
    compiled = partial(overload._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)
    # A compiler may have put another definition in its place.
    return lambda *x, **y: (overload.decompose if overload.py_kernels else compiled)(*x, **y)


def forget_kernels(overload: Any) -> None:
    """Makes the compiler look the operator's kernels up again."""
    overload._dispatch_cache.clear()


def destroy(library: torch.library.Library) -> None:
    """Takes its kernels out of the dispatcher now, and not when it is collected."""
    library._destroy()


def amx_dtypes() -> tuple[torch.dtype, ...]:
    """Those that this processor multiplies on matrix units."""
    bfloat16, float16 = torch.cpu._is_amx_tile_supported(), torch.cpu._is_amx_fp16_supported()
    return (torch.bfloat16,) * bfloat16 + (torch.float16,) * float16


def is_in_compiler() -> bool:
    """In PyTorch 2.11, `is_compiling` is False in the stages that follow Dynamo."""
    return is_compiling() or torch._guards.TracingContext.try_get() is not None


def are_ordinary(tensors: tuple[Any, ...]) -> bool:
    """Whether all are dense tensors outside torch.func, or the compiler's stand-ins for such."""
    for x in tensors:
        kind = type(x)
        is_plain = kind is torch.Tensor or kind is torch.nn.Parameter
        if not (is_plain or (is_in_compiler() and kind in (FakeTensor, FunctionalTensor))):
            return False
        if x.is_nested or x.layout is not torch.strided:
            return False
    return not _are_functorch_transforms_active()


def is_wrapped(x: torch.Tensor) -> bool:
    """Whether a subclass or a transform stands between `x` and its values."""
    by_subclass = type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return by_subclass or torch._C._functorch.is_functorch_wrapped_tensor(x)


def is_lazy(x: torch.Tensor) -> bool:
    """Whether PyTorch has only noted that `x` is negated, or zero."""
    return x.is_neg() or x._is_zerotensor()


def has_example(size: Any) -> bool:
    """False for a symbolic size that depends on the values of a tensor."""
    return not isinstance(size, torch.SymInt) or size.node.hint is not None


def example_size(size: Any, exact: bool) -> int:
    """Its value in the call that is being traced, or else that for symbols which are all 2."""
    expression = size.node.expr
    twos = dict.fromkeys(expression.free_symbols, 2)
    return int(size.node.hint if exact else expression.subs(twos))


def call_backward_directly(function: Any) -> None:
    """Spares each backward pass the search for the function's `backward`."""
    function._backward_cls.apply = function.backward


def has_tangents() -> bool:
    """Whether forward-mode differentiation is under way."""
    return forward_ad._current_level >= 0


def with_dual_level(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """For an autograd kernel. A graph that Dynamo has made enters forward mode without telling
    Python, and its tangents would be dropped."""

    def has_tangent(items: Any) -> bool:
        for x in items:
            if x is None:
                continue
            if isinstance(x, torch.Tensor):
                if x.is_floating_point() and torch._unpack_dual(x, 0)[1] is not None:
                    return True
            elif type(x) is list and has_tangent(x):
                return True
        return False

    def run(keys: Any, *arguments: Any) -> Any:
        is_told = forward_ad._current_level >= 0 or not torch._C._is_fwd_grad_enabled()
        if is_told or not has_tangent(arguments):
            return kernel(keys, *arguments)
        forward_ad._current_level = 0
        try:
            return kernel(keys, *arguments)
        finally:
            forward_ad._current_level = -1

    return run


def is_dual(x: Any) -> bool:
    is_float = isinstance(x, torch.Tensor) and x.is_floating_point()
    return is_float and forward_ad.unpack_dual(x).tangent is not None


@contextmanager
def primals_of(tensors: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """For a function's `jvp`: the tensors without this level's tangents. Forward mode is on again
    inside, since the outer levels of torch.func would else take their derivatives for zero."""
    with forward_ad._set_fwd_grad_enabled(True):
        yield tuple(
            forward_ad.unpack_dual(x).primal if x is not None and x.is_floating_point() else x
            for x in tensors
        )


def wanted_gradients(ctx: Any) -> list[bool]:
    """For each tensor that a function was given, whether this backward pass will use its gradient.
    `needs_input_grad` is also true for those that `autograd.grad` was not asked for."""

    def is_wanted(node: Any) -> bool:
        try:
            return node is not None and torch._C._will_engine_execute_node(node)
        except RuntimeError:  # PyTorch's answer for a leaf that `autograd.grad` is to return.
            return True

    return [is_wanted(node) for node, _ in ctx.next_functions]


def batch_levels(x: Any) -> dict[int, int]:
    """The size at each level of the older vmap, which `is_grads_batched` and `vectorize` use."""
    sizes = {}
    for level in range(64):  # PyTorch's limit.
        if not (isinstance(x, torch.Tensor) and torch._C._functorch.is_legacy_batchedtensor(x)):
            break
        # A tensor without that level is expanded to the size that is given here.
        peeled = torch._remove_batch_dim(x, level, 0, 0)
        if len(peeled):
            sizes[level], x = len(peeled), peeled[0]
    return sizes


remove_batch_level = torch._remove_batch_dim
add_batch_level = torch._add_batch_dim


def below_autograd(overload: Any, keys: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Passes the call down, to the outer levels of torch.func and then to the kernel."""
    with torch._C._AutoDispatchBelowAutograd():
        return tuple(overload.redispatch(keys & torch._C._after_autograd_keyset, *arguments))


def allows_tf32() -> bool:
    """For the CPU's products. The public getter raises once the back ends differ."""
    return _get_fp32_precision_getter("mkldnn", "matmul") in ("tf32", "bf16")


def allocate_with(empty: Callable[..., torch.Tensor] = _empty_strided_cpu) -> None:
    """Makes the bindings get results on the CPU from `empty(shape, strides, dtype)`. The default
    is what compiled graphs call, which takes a third of the time of `torch.empty_strided`."""
    _native.use_torch_internals(empty, allows_tf32, torch._C._increment_version)


allocate_with()

"""How operators enter the autograd graph.

`torch.library.register_autograd` does not work under `torch.func.grad`. A built-in operator does,
because it records one node for each level of differentiation and passes the call down, as here.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from .tensors import Items

if TYPE_CHECKING:
    from .operator import Operator


def differentiable(op: "Operator") -> Any:
    """The op's autograd function: `apply(run, options, count, *tensors)`; `run` computes it."""
    visible, total = len(op.results), op.result_count
    absent = (None,) * visible

    def forward(
        ctx: Any, run: Callable[..., Items], options: Items, count: int, *tensors: Any
    ) -> Items:
        results = run(tensors, options, total)
        ctx.options = options
        ctx.save_for_backward(*results, *op.saved_inputs(tensors, results))
        if count > visible:
            ctx.mark_non_differentiable(*results[visible:count])
        ctx.set_materialize_grads(False)
        return results[:count]

    def backward(ctx: Any, first: Tensor | None, *others: Tensor | None) -> Items:
        saved = ctx.saved_tensors
        results, tensors = saved[:total], saved[total:]
        first = torch.zeros_like(results[0]) if first is None else first
        upstream = (first, *others, *absent)[:visible]
        selected = op.select_gradients(ctx.needs_input_grad[3:])
        return None, None, None, *op.gradients(tensors, ctx.options, results, upstream, selected)

    def jvp(ctx: Any, *tangents: Any) -> None:
        raise NotImplementedError(f"{op.name}: forward-mode derivatives are not implemented")

    rules: tuple[Callable[..., Any], ...] = (forward, backward, jvp)
    methods = {rule.__name__: staticmethod(rule) for rule in rules}
    return type(type(op).__name__, (_SingleLevelFunction,), methods)


class _FirstDerivative(_SingleLevelFunction):
    """Fails only when differentiated, since `torch.func.grad` records every backward pass."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Items], name: str, *tensors: Any) -> Items:
        ctx.op_name = name
        return run()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        raise NotImplementedError(f"{ctx.op_name}: second derivatives are not implemented")

    jvp = backward


def _needs_node(tensors: Items) -> bool:
    reverse = torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)
    return reverse or forward_ad._current_level >= 0


def _below_autograd(overload: Any, keys: Any, arguments: Items) -> Callable[..., Items]:
    """A function that passes the call down in the present modes of differentiation."""
    grad_enabled = torch.is_grad_enabled()
    forward_enabled = torch._C._is_fwd_grad_enabled()

    def run(*_: Any) -> Items:
        # `apply` switches both modes off, but the outer levels of torch.func still need them.
        with (
            torch.set_grad_enabled(grad_enabled),
            forward_ad._set_fwd_grad_enabled(forward_enabled),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            return tuple(overload.redispatch(keys & torch._C._after_autograd_keyset, *arguments))

    return run


def record_forward(op: "Operator", function: Any, keys: Any, *arguments: Any) -> list[Tensor]:
    """The dispatcher's autograd kernel for `op.forward_op`. It alone asks for the residuals."""
    tensors, options = op.unpack(arguments[:-1])
    if not (op.results and _needs_node(tensors)):
        return list(_below_autograd(op.forward_op, keys, arguments)())
    run = _below_autograd(op.forward_op, keys, (*arguments[:-1], op.result_count))
    with enable_single_level_autograd_function():
        return list(function.apply(run, options, arguments[-1], *tensors))


def record_backward(op: "Operator", keys: Any, *arguments: Any) -> list[Tensor]:
    """The dispatcher's autograd kernel for `op.backward_op`."""
    tensors, _, _, upstream, _ = op.unpack_backward(arguments)
    run = _below_autograd(op.backward_op, keys, arguments)
    if not _needs_node(tensors + upstream):
        return list(run())
    function: Any = _FirstDerivative
    with enable_single_level_autograd_function():
        return list(function.apply(run, op.name, *tensors, *upstream))

"""How operators enter the autograd graph.

`torch.library.register_autograd` does not work under `torch.func.grad`. A built-in operator does,
because it records one node for each level of differentiation and passes the call down, as here.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _native
from ..schema import Items, Trait
from . import internals

if TYPE_CHECKING:
    from .operator import Operator


def differentiable(op: "Operator") -> Any:
    """The op's autograd function: `apply((run, options, count), *tensors)`.

    `run()` computes what `Operator.run_recorded` does.
    """
    visible, total = op.differentiable_count, op.result_count
    absent = (None,) * visible
    frees_input = op.has(0, Trait.UNSAVED)

    def forward(ctx: Any, call: Items, *tensors: Any) -> Items:
        run, options, count = call
        results = run()
        ctx.options = options
        # If the gradient needs only the layout of the first tensor, the result stands in for it.
        ctx.save_for_backward(*results, *((results[0], *tensors[1:]) if frees_input else tensors))
        if count > 1:
            ctx.mark_non_differentiable(*results[visible:count])
            ctx.set_materialize_grads(False)
        return results[:count]

    def backward(ctx: Any, *upstream: Tensor | None) -> Items:
        saved = ctx.saved_tensors
        results, tensors = saved[:total], saved[total:]
        if upstream[0] is None:
            upstream = (torch.zeros_like(results[0]), *upstream[1:])
        upstream = (upstream + absent)[:visible]
        needed = ctx.needs_input_grad[1:]
        return None, *op.gradients(tensors, ctx.options, results, upstream, needed)

    def jvp(ctx: Any, *tangents: Any) -> None:
        raise NotImplementedError(f"{op.name}: forward-mode derivatives are not implemented")

    rules: tuple[Callable[..., Any], ...] = (forward, backward, jvp)
    methods = {rule.__name__: staticmethod(rule) for rule in rules}
    function = type(op.name.title().replace("_", ""), (internals.SingleLevelFunction,), methods)
    internals.call_backward_directly(function)
    return function


class _FirstDerivative(internals.SingleLevelFunction):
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
    reverse = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
    return reverse or internals.has_tangents()


def _is_plain(tensors: Items) -> bool:
    """Whether a second trip through the dispatcher would only reach the kernel, as it does when a
    compiled graph runs."""
    return not internals.is_observed() and _native.plain_requires_grad(tensors, 0) is not None


def record_forward(op: "Operator", function: Any, keys: Any, *arguments: Any) -> list[Tensor]:
    """The dispatcher's autograd kernel for `op.forward_op`. It alone asks for the residuals."""
    tensors, options = op.unpack(arguments[:-1])
    if not (op.differentiable_count and _needs_node(tensors)):
        if _is_plain(tensors):
            return list(op.run_forward(tensors, options, arguments[-1])[: arguments[-1]])
        return list(internals.below_autograd(op.forward_op, keys, arguments)())
    run = internals.below_autograd(op.forward_op, keys, (*arguments[:-1], op.result_count))
    with internals.allow_single_level_functions():
        return list(function.apply((run, options, arguments[-1]), *tensors))


def record_backward(op: "Operator", keys: Any, *arguments: Any) -> list[Tensor]:
    """The dispatcher's autograd kernel for `op.backward_op`."""
    tensors, options, results, upstream, selected = op.unpack_backward(arguments)
    needs_node = _needs_node(tensors + upstream)
    if not needs_node and _is_plain(tensors + results + upstream):
        gradients = op.run_backward(tensors, options, results, upstream, selected)
        return [gradients[index] for index in selected]
    run = internals.below_autograd(op.backward_op, keys, arguments)
    if not needs_node:
        return list(run())
    function: Any = _FirstDerivative
    with internals.allow_single_level_functions():
        return list(function.apply(run, op.name, *tensors, *upstream))

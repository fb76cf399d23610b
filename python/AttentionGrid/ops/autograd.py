"""How operators enter the autograd graph.

`torch.library.register_autograd` does not work under `torch.func.grad`. A built-in operator does,
because it records one node for each level of differentiation and passes the call down, as here.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _native
from ..derivative import Factors, missing, total
from ..schema import Items, Trait
from . import internals
from .internals import has_tangents, is_observed
from .reporting import OPEN, count_call
from .tangents import Derivative, allocate, derive

if TYPE_CHECKING:
    from .operator import Operator


def differentiable(op: "Operator") -> Any:
    """The op's autograd function: `apply((results, options, count), *tensors)`.

    It adds a node to results that have been computed already, and returns the first `count`. Of
    the others, those that the backward function does without may be None.
    """
    visible, result_count = op.differentiable_count, op.result_count
    absent = (None,) * visible
    is_native = hasattr(op, "native")
    frees_input = op.has(0, Trait.UNSAVED)
    # Callers may then change that result in place, as they do a loss.
    frees_result = not is_native and op.schema.results[0].traits & Trait.UNSAVED

    def forward(ctx: Any, call: Items, *tensors: Any) -> Items:
        results, ctx.options, count = call
        # If the gradient needs only the layout of the first tensor, the result stands in for it.
        saved = results + ((results[0], *tensors[1:]) if frees_input else tensors)
        if frees_result:
            saved = (None, *saved[1:])
        ctx.save_for_backward(*saved)
        if has_tangents():
            ctx.count = count
            ctx.save_for_forward(*saved)
            ctx.set_materialize_grads(False)
        if count > 1:
            ctx.mark_non_differentiable(*results[visible:count])
            ctx.set_materialize_grads(False)
        return results[:count]

    def backward(ctx: Any, *upstream: Tensor | None) -> Items:
        saved = ctx.saved_tensors
        if is_native and not is_observed():
            gradients = op.native.try_backward(saved, ctx.options, upstream, ctx.needs_input_grad)
            if gradients is not None:
                if OPEN:
                    count_call(f"{op.name}_backward")
                return gradients
        results, tensors = saved[:result_count], saved[result_count:]
        if upstream[0] is None:
            upstream = (torch.zeros_like(results[0]), *upstream[1:])
        upstream = (upstream + absent)[:visible]
        needed = ctx.needs_input_grad[1:]
        return None, *op.gradients(tensors, ctx.options, results, upstream, needed)

    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Items:
        with internals.primals_of(ctx.saved_tensors) as saved:
            # Else a result would hold its tangent, whose node would hold the result.
            results = tuple(None if x is None else x.detach() for x in saved[:result_count])
            tensors = (
                (results[0], *saved[result_count + 1 :]) if frees_input else saved[result_count:]
            )
            factors = Factors(directions=(tangents,))
            found = derive(op, Derivative(tensors, ctx.options, results, factors, []), factors)
        return (found + (None,) * result_count)[: ctx.count]

    rules: tuple[Callable[..., Any], ...] = (forward, backward, jvp)
    methods = {rule.__name__: staticmethod(rule) for rule in rules}
    function = type(op.name.title().replace("_", ""), (internals.SingleLevelFunction,), methods)
    internals.call_backward_directly(function)
    return function


class _Derivative(internals.SingleLevelFunction):
    """`apply((values, op, call), *tensors)`, for those of the call's tensors and factors that are
    not None. It fails only when a missing derivative is asked of it, since `torch.func.grad`
    records every backward pass."""

    @staticmethod
    def forward(ctx: Any, arguments: tuple[Items, "Operator", Derivative], *tensors: Any) -> Items:
        values, op, call = arguments
        items = call.tensors + call.factors.flat
        places = [place for place, x in enumerate(items) if x is not None]
        blank = call.factors.holding((None,) * len(items))
        ctx.layout = (
            op,
            places,
            call._replace(tensors=(None,) * len(call.tensors), results=(), factors=blank),
        )
        if op.schema.has_tangent:
            ctx.save_for_backward(*call.results, *tensors)
            if has_tangents():
                ctx.save_for_forward(*call.results, *tensors)
        ctx.set_materialize_grads(False)
        return values

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Items:
        op, call = _restore(ctx, ctx.saved_tensors)
        filled = call.factors.filled(call.spread(cotangents))
        at_point, factors = _place(ctx, internals.wanted_gradients(ctx))
        gradients = derive(op, call, filled, at_point) if any(at_point) else at_point
        for group, needed in enumerate(factors.groups):
            # Filling in an upstream has moved the directions back by one.
            rest = filled.without(group + (not factors.upstream))
            gradients += derive(op, call, rest, needed) if any(needed) else needed
        wanted = at_point + factors.flat
        return None, *(gradients[place] if wanted[place] else None for place in ctx.layout[1])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Items:
        with internals.primals_of(ctx.saved_tensors) as saved:
            op, call = _restore(ctx, saved)
            of_point, of_factors = _place(ctx, tangents)
            terms = [call.factors.along(of_point)]
            terms += [call.factors.replacing(*x) for x in enumerate(of_factors.groups)]
            needed = tuple(index in call.selected for index in range(len(call.tensors)))
            sums = total([derive(op, call, x, needed) for x in terms])
            found = [sums[index] for index in call.selected] if call.selected else sums
            if all(x is not None for x in found):
                return tuple(found)
            return tuple(x.zero_() for x in allocate(op, *call.pack(op)))


def _place(ctx: Any, items: Sequence[Any]) -> tuple[Items, Factors]:
    """Sorts an item for each input of a `_Derivative` into the tensors' and the factors'."""
    _, places, call = ctx.layout
    count, found = len(call.tensors), dict(zip(places, items, strict=True))
    flat = tuple(map(found.get, range(count + len(call.factors.flat))))
    return flat[:count], call.factors.holding(flat[count:])


def _restore(ctx: Any, saved: Items) -> tuple["Operator", Derivative]:
    op, _, call = ctx.layout
    if not op.schema.has_tangent:
        raise missing(op.caller)
    tensors, factors = _place(ctx, saved[op.result_count :])
    return op, call._replace(tensors=tensors, results=saved[: op.result_count], factors=factors)


def _record(op: "Operator", call: Derivative, values: Items) -> list[Tensor]:
    tensors = tuple(x for x in call.tensors + call.factors.flat if x is not None)
    if not _needs_node(tensors):
        return list(values)
    function: Any = _Derivative
    with internals.allow_single_level_functions():
        return list(function.apply((values, op, call), *tensors))


class _Refusal(torch.autograd.Function):
    """`apply(name, count, *gradients, *sources)` returns the gradients, which fail when they are
    differentiated with respect to a source."""

    @staticmethod
    def forward(ctx: Any, name: str, count: int, *tensors: Tensor | None) -> Items:
        ctx.op_name = name
        return tuple(None if x is None else x.detach() for x in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        raise missing(ctx.op_name)


def first_derivative_only(name: str) -> Callable[[Callable[..., Items]], Callable[..., Items]]:
    """For `backward(ctx, saved, *upstream)` of an autograd function that saves its inputs.

    PyTorch's `once_differentiable` ties its error to no input, so `autograd.grad` passes it by and
    leaves terms out of a second derivative.
    """

    def decorate(backward: Callable[..., Items]) -> Callable[..., Items]:
        def guarded(ctx: Any, *upstream: Tensor) -> Items:
            # Under checkpointing this runs the forward pass again, so it comes before all else.
            saved = ctx.saved_tensors
            with torch.no_grad():
                gradients = backward(ctx, saved, *upstream)
            if not torch.is_grad_enabled():
                return gradients
            return _Refusal.apply(name, len(gradients), *gradients, *saved, *upstream)

        return guarded

    return decorate


def _needs_node(tensors: Items) -> bool:
    reverse = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
    return reverse or has_tangents()


def _is_plain(tensors: Items) -> bool:
    """Whether a second trip through the dispatcher would only reach the kernel, as it does when a
    compiled graph runs."""
    return not is_observed() and _native.are_plain(tensors)


def record_forward(op: "Operator", keys: Any, *arguments: Any) -> list[Tensor]:
    """The dispatcher's autograd kernel for `op.forward_op`. It alone asks for the residuals."""
    tensors, options = op.unpack(arguments[:-1])
    if not (op.differentiable_count and _needs_node(tensors)):
        if _is_plain(tensors):
            return list(op.run_forward(tensors, options, arguments[-1])[: arguments[-1]])
        return list(internals.below_autograd(op.forward_op, keys, arguments))
    results = internals.below_autograd(op.forward_op, keys, (*arguments[:-1], op.result_count))
    with internals.allow_single_level_functions():
        return list(op.record((results, options, arguments[-1]), *tensors))


def record_backward(op: "Operator", keys: Any, *arguments: Any) -> list[Tensor]:
    """The dispatcher's autograd kernel for `op.backward_op`."""
    tensors, options, results, upstream, selected = op.unpack_backward(arguments)
    if not _needs_node(tensors + upstream) and _is_plain(tensors + results + upstream):
        gradients = op.run_backward(tensors, options, results, upstream, selected)
        return [gradients[index] for index in selected]
    call = Derivative(tensors, options, results, Factors(upstream), selected)
    return _record(op, call, internals.below_autograd(op.backward_op, keys, arguments))


def record_tangent(op: "Operator", keys: Any, *arguments: Any) -> list[Tensor]:
    """The dispatcher's autograd kernel for `op.tangent_op`."""
    values = internals.below_autograd(op.tangent_op, keys, arguments)
    return _record(op, Derivative.unpack(op, arguments), values)

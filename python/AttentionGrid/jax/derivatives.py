"""The primitive that runs every op, as its derivative of order 0, and all of its derivatives.

A `custom_vjp` has no forward mode, and `scan` may drop the rule of a `custom_jvp`. The transpose of
an op's tangent is its backward function, so `jax.grad` never runs the tangent.
"""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ..derivative import Factors, missing, only_on_cpu, total
from ..schema import Items, Trait
from . import ffi
from .call import Call


class _Layout(NamedTuple):
    """What the primitive's operands are: the tensors, results and factors that are not None."""

    call: Call
    tensors: tuple[bool, ...]
    results: tuple[bool, ...]
    factors: Factors
    selected: tuple[int, ...]
    mapped: tuple[int, ...]
    """The sizes of the leading axes that `vmap` has added. The factors have them in full, and the
    other operands may have size 1."""
    wanted: tuple[bool, ...] = ()
    """Which results the op itself is to return. It then has no factors."""

    def sort(self, operands: Sequence[Any]) -> tuple[Items, Items, Factors]:
        rest = iter(operands)
        groups = self.tensors, self.results, self.factors.flat
        tensors, results, flat = (tuple(next(rest) if x else None for x in g) for g in groups)
        return tensors, results, self.factors.holding(flat)

    def spread(self, values: Sequence[Any]) -> Items:
        """What the primitive returns, with None for each tensor that is not selected."""
        if not self.selected:
            return tuple(values)
        found = dict(zip(self.selected, values, strict=True))
        return tuple(map(found.get, range(len(self.tensors))))

    def __str__(self) -> str:
        return f"{self.call.op.name}{'_backward' * bool(self.selected)}" + "_tangent" * len(
            self.factors.directions
        )


def _given(items: Items) -> tuple[bool, ...]:
    return tuple(x is not None for x in items)


def apply(call: Call, tensors: Items, wanted: Sequence[bool], mapped: Items = ()) -> Items:
    """The op's results, with None for those that are not `wanted`."""
    layout = _Layout(call, _given(tensors), (), Factors(), (), mapped, tuple(wanted))
    found = iter(_derivative.bind(*(x for x in tensors if x is not None), layout=layout))
    return tuple(next(found) if is_wanted else None for is_wanted in wanted)


def derive(
    call: Call,
    tensors: Items,
    results: Items,
    factors: Factors,
    needed: Sequence[bool] = (),
    mapped: tuple[int, ...] = (),
) -> Items:
    """A tangent for each differentiable result, or with an upstream a gradient for each tensor
    that is `needed`. None stands for zeros."""
    op = call.op
    if factors.vanishes(op):
        return (None,) * (len(tensors) if factors.upstream else op.differentiable_count)
    if factors.order > 1:
        factors.require_kernel(op)
    if mapped:
        factors = factors.holding(tuple(_in_full(x, mapped) for x in factors.flat))
    selected = tuple(op.select_gradients(needed)) if factors.upstream else ()
    given = _given(tensors), _given(results), factors.holding(_given(factors.flat))
    layout = _Layout(call, *given, selected, mapped)
    operands = (x for x in tensors + results + factors.flat if x is not None)
    return layout.spread(_derivative.bind(*operands, layout=layout))


def _in_full(x: Array | None, mapped: tuple[int, ...]) -> Array | None:
    return None if x is None else jnp.broadcast_to(x, mapped + x.shape[len(mapped) :])


def _compute(*operands: Array, layout: _Layout) -> list[Array]:
    if layout.mapped:
        axes = [0 if x.shape[0] == layout.mapped[0] else None for x in operands]
        inner = partial(_compute, layout=layout._replace(mapped=layout.mapped[1:]))
        pairs = zip(operands, axes, strict=True)
        return jax.vmap(inner, tuple(axes))(*(x if axis == 0 else x[0] for x, axis in pairs))
    call, (tensors, results, factors) = layout.call, layout.sort(operands)
    if layout.wanted:
        return [x for x in call.forward(tensors, layout.wanted) if x is not None]
    if factors.upstream and factors.upstream[0] is None:
        (like,) = call.describe(tensors, [True] * call.op.result_count)[:1]
        assert like is not None
        zeros = ffi.vary(jnp.zeros(like.shape, like.dtype), ffi.varying_axes(operands[0]))
        factors = factors._replace(upstream=(zeros, *factors.upstream[1:]))
    return call.derivative(tensors, results, factors, layout.selected)


def _infer(*operands: Any, layout: _Layout) -> list[Any]:
    return list(jax.make_jaxpr(partial(_compute, layout=layout))(*operands).out_avals)


def _lower(on_cpu: bool, context: Any, *operands: Any, layout: _Layout) -> Any:
    """Only now is it known that a tangent is to be run, and not just transposed."""
    op = layout.call.op
    layout.factors.require_kernel(op)
    if layout.factors.directions and not (on_cpu or op.schema.is_linear):
        raise only_on_cpu(op)
    return mlir.lower_fun(_compute, multiple_results=True)(context, *operands, layout=layout)


def _nonzero(x: Any) -> Any:
    return None if isinstance(x, ad.Zero) or x.dtype == jax.dtypes.float0 else x


def _or_zeros(tangents: Sequence[Any], values: Sequence[Array]) -> list[Any]:
    zeros = (ad.Zero(jax.typeof(x).to_tangent_aval()) for x in values)
    return [zero if x is None else x for x, zero in zip(tangents, zeros, strict=True)]


def _first_jvp(layout: _Layout, tensors: Items, direction: Items) -> tuple[Any, Any]:
    call, op = layout.call, layout.call.op
    if not op.schema.has_backward:
        raise NotImplementedError(f"{op.caller}: has no gradient")
    for index, x in enumerate(direction):
        if x is not None and not op.has(index, Trait.DIFFERENTIABLE):
            raise ValueError(
                f"{op.caller}: {op.name_of(index)} must be constant, got an array that is being "
                "differentiated (pass it through jax.lax.stop_gradient)"
            )
    results = checkpoint_name(apply(call, tensors, call.wanted(True), layout.mapped), op.name)
    pairs = zip(op.schema.results, results, strict=True)
    saved = tuple(None if declared.traits & Trait.UNSAVED else x for declared, x in pairs)
    inputs = (None, *tensors[1:]) if op.has(0, Trait.UNSAVED) else tensors
    found = derive(call, inputs, saved, Factors(directions=(direction,)), (), layout.mapped)
    values = list(compress(results, layout.wanted))
    return values, _or_zeros([*compress(found + (None,) * len(results), layout.wanted)], values)


def _jvp(operands: Items, tangents: Items, *, layout: _Layout) -> tuple[Any, Any]:
    call, (tensors, results, factors) = layout.call, layout.sort(operands)
    # The derivative in the tensors accounts for the results, which are functions of them.
    of_point, _, of_factors = layout.sort([_nonzero(x) for x in tangents])
    if layout.wanted:
        return _first_jvp(layout, tensors, of_point)
    if not call.op.schema.has_tangent:
        raise missing(call.op.caller)
    terms = [
        factors.along(of_point),
        *(factors.replacing(*x) for x in enumerate(of_factors.groups)),
    ]
    needed = [index in layout.selected for index in range(len(tensors))]
    sums = total([derive(call, tensors, results, x, needed, layout.mapped) for x in terms])
    found = [sums[index] for index in layout.selected] if layout.selected else sums
    values = _derivative.bind(*operands, layout=layout)
    return values, _or_zeros(found, values)


def _transpose(cotangents: Items, *operands: Any, layout: _Layout) -> list[Any]:
    tensors, results, factors = layout.sort(operands)
    filled = factors.filled(layout.spread([_nonzero(x) for x in cotangents]))
    gradients: Items = (None,) * (len(tensors) + len(results))
    for group, items in enumerate(factors.groups):
        needed = [ad.is_undefined_primal(x) for x in items]
        found: Items = (None,) * len(items)
        if any(needed):
            rest = filled.without(group + (not factors.upstream))
            found = derive(layout.call, tensors, results, rest, needed, layout.mapped)
        gradients += tuple(x if need else None for x, need in zip(found, needed, strict=True))
    given = layout.tensors + layout.results + layout.factors.flat
    return [x for x, is_given in zip(gradients, given, strict=True) if is_given]


def _batch(operands: Items, axes: Items, *, layout: _Layout) -> tuple[Any, Any]:
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    moved = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    layout = layout._replace(mapped=(size, *layout.mapped))
    start = sum(layout.tensors + layout.results)
    factors = (_in_full(x, layout.mapped) for x in moved[start:])
    values = _derivative.bind(*moved[:start], *factors, layout=layout)
    return values, [0] * len(values)


def _run_eagerly(*operands: Array, layout: _Layout) -> list[Array]:
    with jax.disable_jit(False):
        return _compiled(layout, *operands)


@partial(jax.jit, static_argnums=0)
def _compiled(layout: _Layout, *operands: Array) -> list[Array]:
    return _derivative.bind(*operands, layout=layout)


_derivative = Primitive("attentiongrid")
_derivative.multiple_results = True
_derivative.def_impl(_run_eagerly)
_derivative.def_abstract_eval(_infer)
mlir.register_lowering(_derivative, partial(_lower, True), platform="cpu")
mlir.register_lowering(_derivative, partial(_lower, False))
ad.primitive_jvps[_derivative] = _jvp
ad.primitive_transposes[_derivative] = _transpose
batching.primitive_batchers[_derivative] = _batch

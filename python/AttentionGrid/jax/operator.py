"""Turns an op's schema into a function that JAX can transform."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from ..schema import Items, Signature, Trait
from . import ffi
from .arrays import Layout, accumulator_dtype, as_array, is_swapped, swap, widen


class Operator(Signature):
    def __call__(self, count: int = 1, layout: Layout = "BHND", /, **arguments: Any) -> Items:
        """The first `count` results. `layout` is that of the first and of the required tensors."""
        return _run(*self._prepare(count, layout, arguments))

    def compute(self, wanted: Collection[str], /, **arguments: Any) -> Items:
        """The results with these names, and no derivative."""
        call, tensors = self._prepare(0, "BHND", arguments)
        results = call.forward(tensors, [x.name in wanted for x in self.schema.results])
        return tuple(x for x in results if x is not None)

    def infer(self, tensors: Items, options: Items) -> list[Any]:
        """Checks a call whose tensors are None or (dtype, shape), and describes its results."""
        shapes = tuple(x and x[1] for x in tensors)
        return self.native.infer(tensors, options, shapes, options, True)

    def _prepare(self, count: int, layout: Layout, given: dict[str, Any]) -> tuple["_Call", Items]:
        swapped = is_swapped(self.caller, layout)
        tensors, options = self.bind(given)
        arrays = list(tensors)
        for index, x in enumerate(tensors):
            name, is_required = self.name_of(index), index < self.required_count
            if is_required or x is not None:
                arrays[index] = x = as_array(self.caller, name, x)
                is_alike = self.has(index, Trait.OR_ALIKE) and x.dtype == arrays[0].dtype
                if self.has(index, Trait.WIDENED) and not is_alike:
                    arrays[index] = widen(x, arrays[0])
            if is_required and swapped and x.ndim != 4:
                raise ValueError(
                    f"{self.caller}: {name} must have shape [B, N, H, D], got {list(x.shape)}"
                )
        options = tuple(map(partial(ffi.plain_option, self.caller), self.option_names, options))
        return _Call(self, options, tuple(map(type, options)), count, swapped), tuple(arrays)


class _Call(NamedTuple):
    """All of a call that is known while tracing."""

    op: Operator
    options: Items
    types: tuple[type, ...]
    """Of the options, since `jit` takes True for 1."""
    count_wanted: int
    swapped: bool

    def operands(self, tensors: Items) -> list[ffi.Operand | None]:
        def operand(index: int, x: Array) -> ffi.Operand:
            holds = "int64" if self.op.name_of(index) == "seed" else None
            return ffi.Operand(x, self.swapped and index < self.op.required_count, holds)

        return [None if x is None else operand(index, x) for index, x in enumerate(tensors)]

    def result_operands(self, results: Sequence[Array | None]) -> list[ffi.Operand | None]:
        return [
            None if x is None else ffi.Operand(x, self.swapped and index == 0)
            for index, x in enumerate(results)
        ]

    def wanted(self, records: bool) -> list[bool]:
        """Which results the caller, the op or the backward function needs."""
        spared = Trait.OPTIONAL | Trait.UNSAVED if records else Trait.OPTIONAL
        results = enumerate(self.op.schema.results)
        return [index < self.count_wanted or x.traits & spared != spared for index, x in results]

    def forward(self, tensors: Items, wanted: Sequence[bool]) -> Items:
        operands = self.operands(tensors)
        described = self.op.infer(tuple(x and x.as_seen() for x in operands), self.options)
        results: list[ffi.Result | None] = []
        for index, (dtype, shape, _) in enumerate(described):
            swapped = self.swapped and index == 0
            result = ffi.Result(swap(shape, swapped), jnp.dtype(dtype), swapped)
            results.append(result if wanted[index] else None)
        arrays = iter(ffi.call(self.op.name, operands, self.options, results))
        return tuple(result and next(arrays) for result in results)


@partial(jax.jit, static_argnums=0, inline=True)
def _run(call: _Call, tensors: Items) -> Items:
    return _differentiable(call, ffi.vary_alike(tensors))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(call: _Call, tensors: Items) -> Items:
    return call.forward(tensors, call.wanted(False))[: call.count_wanted]


def _forward(call: _Call, primals: Items) -> tuple[Items, Items]:
    op = call.op
    if not op.schema.has_backward:
        raise NotImplementedError(f"{op.caller}: has no gradient")
    tensors = tuple(None if x is None else x.value for x in primals)
    needed = [
        x is not None and x.perturbed and jnp.issubdtype(x.value.dtype, jnp.floating)
        for x in primals
    ]
    for index, need in enumerate(needed):
        if need and not op.has(index, Trait.DIFFERENTIABLE):
            raise ValueError(
                f"{op.caller}: {op.name_of(index)} must be constant, got an array that is being "
                "differentiated (pass it through jax.lax.stop_gradient)"
            )
    # A pytree's structure, here the keys of a dict, reaches the backward rule as it is.
    selected = dict.fromkeys(op.select_gradients(needed))
    results = checkpoint_name(call.forward(tensors, call.wanted(True)), op.name)
    pairs = zip(op.schema.results, results, strict=True)
    saved = [None if declared.traits & Trait.UNSAVED else x for declared, x in pairs]
    inputs = (None, *tensors[1:]) if op.has(0, Trait.UNSAVED) else tensors
    return results[: call.count_wanted], (inputs, saved, selected)


def _backward(call: _Call, residuals: Items, cotangents: Items) -> tuple[Items]:
    op, (tensors, results, selected) = call.op, residuals
    given = cotangents[: op.differentiable_count]
    upstream = [None if isinstance(x, SymbolicZero) else x for x in given]
    if upstream[0] is None:
        zeros = jnp.zeros(cotangents[0].shape, cotangents[0].dtype)
        upstream[0] = ffi.vary(zeros, ffi.varying_axes(tensors[0]))
    if op.has(0, Trait.UNSAVED):
        tensors = (upstream[0], *tensors[1:])

    operands = call.operands(tensors)
    wanted: list[ffi.Result | None] = [None] * len(tensors)
    for index, operand in enumerate(operands):
        if operand is not None and index in selected:
            x = operand.array
            dtype = accumulator_dtype(tensors[0]) if op.has(index, Trait.WIDENED) else x.dtype
            wanted[index] = ffi.Result(x.shape, dtype, operand.swapped)
    groups = call.result_operands(results), call.result_operands(upstream), wanted
    gradients = iter(ffi.call(f"{op.name}_backward", operands, call.options, *groups))
    pairs = zip(tensors, wanted, strict=True)
    return (tuple(result and next(gradients).astype(x.dtype) for x, result in pairs),)


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)

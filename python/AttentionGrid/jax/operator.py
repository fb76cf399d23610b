"""Turns a pair of C++ functions, forward and backward, into a function that JAX can transform."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from . import ffi
from .arrays import Items, Layout, accumulator_dtype, as_operand, is_swapped, swap

Shapes = Sequence[tuple[tuple[int, ...], Any]]


@dataclass(frozen=True, eq=False)
class Operator:
    """Declares one op. Its tensors are the named ones, followed by those of a pattern."""

    name: str
    """Also the name of the C++ function."""
    allocate: Callable[..., Shapes]
    """The shape and dtype of each result, and then of what else the backward function needs, from
    those of the tensors in the layout BHND, and from `shaping_flags` by name."""
    required: tuple[str, ...]
    """The first tensors. The backward function always computes their gradients."""
    learned: tuple[str, ...] = ()
    """The next tensors, which may be None. Their gradients have the accumulator dtype."""
    constant: tuple[str, ...] = ()
    """The last tensors, which may be None and get no gradient."""
    results: int = 1
    """How many results are differentiable. An op with none has no backward function."""
    saves_input: bool = True
    """Otherwise the backward function gets the first upstream gradient for the first tensor."""
    saves_results: bool = True
    shaping_flags: tuple[str, ...] = ()
    """The options on which a shape depends."""

    def __call__(
        self, tensors: Items, options: dict[str, Any], count: int = 1, layout: Layout = "BHND"
    ) -> Sequence[Array]:
        """The first `count` results. `layout` is that of the first and of the required tensors."""
        swapped = is_swapped(self.name, layout)
        arrays = list(tensors)
        for index, x in enumerate(tensors):
            name, is_required = self.name_of(index), index < len(self.required)
            if is_required or (x is not None and name != "seed"):
                arrays[index] = x = as_operand(self.name, name, x)
            if is_required and swapped and x.ndim != 4:
                raise ValueError(
                    f"{self.name}: {name} must have shape [B, N, H, D], got {list(x.shape)}"
                )
        codes = ffi.encode_options(self.name, options)
        flags = tuple((name, bool(options[name])) for name in self.shaping_flags)
        return _run(_Call(self, codes, flags, count, swapped), tuple(arrays))

    def name_of(self, index: int) -> str:
        names = self.required + self.learned + self.constant
        return names[index] if index < len(names) else "an array of the pattern"


class _Call(NamedTuple):
    """All of a call that is known while tracing."""

    op: Operator
    codes: tuple[int, ...]
    flags: tuple[tuple[str, bool], ...]
    count_wanted: int
    swapped: bool

    def operands(self, tensors: Items) -> list[ffi.Operand | None]:
        def operand(index: int, x: Array) -> ffi.Operand:
            holds = "int64" if self.op.name_of(index) == "seed" else None
            return ffi.Operand(x, self.swapped and index < len(self.op.required), holds)

        return [None if x is None else operand(index, x) for index, x in enumerate(tensors)]

    def result_operands(self, results: Sequence[Array | None]) -> list[ffi.Operand | None]:
        return [
            None if x is None else ffi.Operand(x, self.swapped and index == 0)
            for index, x in enumerate(results)
        ]

    def forward(self, tensors: Items, count: int | None) -> Items:
        operands = self.operands(tensors)
        inputs = [
            x and jax.ShapeDtypeStruct(swap(x.array.shape, x.swapped), x.array.dtype)
            for x in operands
        ]
        (shape, dtype), *others = self.op.allocate(*inputs, **dict(self.flags))[:count]
        results = [ffi.Result(swap(shape, self.swapped), dtype, self.swapped)]
        results += [ffi.Result(*x) for x in others]
        return tuple(ffi.call(self.op.name, operands, self.codes, results))


@partial(jax.jit, static_argnums=0, inline=True)
def _run(call: _Call, tensors: Items) -> Items:
    return _differentiable(call, ffi.vary_alike(tensors))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(call: _Call, tensors: Items) -> Items:
    return call.forward(tensors, call.count_wanted)


def _forward(call: _Call, primals: Items) -> tuple[Items, Items]:
    op = call.op
    if not op.results:
        raise NotImplementedError(f"{op.name}: has no gradient")
    tensors = tuple(None if x is None else x.value for x in primals)
    # A pytree's structure, here () or None for each tensor, reaches the backward rule as it is.
    selected: list[tuple[()] | None] = [()] * len(op.required)
    for index, x in list(enumerate(primals))[len(op.required) :]:
        needs = x is not None and x.perturbed and jnp.issubdtype(x.value.dtype, jnp.floating)
        if needs and op.name_of(index) not in op.learned:
            raise ValueError(
                f"{op.name}: {op.name_of(index)} must be constant, got an array that is being "
                "differentiated (pass it through jax.lax.stop_gradient)"
            )
        selected.append(() if needs else None)
    results = tuple(checkpoint_name(x, op.name) for x in call.forward(tensors, None))
    saved = tensors if op.saves_input else (None, *tensors[1:])
    return results[: call.count_wanted], (saved, results if op.saves_results else (), selected)


def _backward(call: _Call, residuals: Items, cotangents: Items) -> tuple[Items]:
    op, (tensors, results, selected) = call.op, residuals
    upstream = [None if isinstance(x, SymbolicZero) else x for x in cotangents[: op.results]]
    if upstream[0] is None:
        zeros = jnp.zeros(cotangents[0].shape, cotangents[0].dtype)
        upstream[0] = ffi.vary(zeros, ffi.varying_axes(tensors[0]))
    if not op.saves_input:
        tensors = (upstream[0], *tensors[1:])

    operands = call.operands(tensors)
    wanted: list[ffi.Result | None] = [None] * len(tensors)
    for index, operand in enumerate(operands):
        if operand is not None and selected[index] is not None:
            x = operand.array
            dtype = x.dtype if index < len(op.required) else accumulator_dtype(tensors[0])
            wanted[index] = ffi.Result(x.shape, dtype, operand.swapped)
    groups = call.result_operands(results), call.result_operands(upstream), wanted
    gradients = iter(ffi.call(f"{op.name}_backward", operands, call.codes, *groups))
    pairs = zip(tensors, wanted, strict=True)
    return (tuple(result and next(gradients).astype(x.dtype) for x, result in pairs),)


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)

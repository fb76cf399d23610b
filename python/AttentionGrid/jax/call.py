"""One call of an op, and of its derivatives, in terms of the foreign function interface."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax import Array

from ..derivative import Factors
from ..schema import Items, Trait
from . import ffi
from .arrays import accumulator_dtype, swap

if TYPE_CHECKING:
    from .operator import Operator


class Call(NamedTuple):
    """All of a call that is known while tracing."""

    op: "Operator"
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
            None
            if x is None
            else ffi.Operand(x, self.swapped and index == 0, as_bits=self._is_hidden(index))
            for index, x in enumerate(results)
        ]

    def _is_hidden(self, result: int) -> bool:
        """`debug_infs` would stop at the -inf in the statistics of a query that sees nothing."""
        return self.op.schema.results[result].name == "stats"

    def wanted(self, records: bool) -> list[bool]:
        """Which results the caller, the op or the backward function needs."""
        spared = Trait.OPTIONAL | Trait.UNSAVED if records else Trait.OPTIONAL
        results = enumerate(self.op.schema.results)
        return [index < self.count_wanted or x.traits & spared != spared for index, x in results]

    def describe(self, tensors: Items, wanted: Sequence[bool]) -> list[ffi.Result | None]:
        """Checks the call, and describes the results that are wanted."""
        operands = self.operands(tensors)
        described = self.op.infer(tuple(x and x.as_seen() for x in operands), self.options)
        results: list[ffi.Result | None] = []
        for index, (dtype, shape, _) in enumerate(described):
            swapped = self.swapped and index == 0
            as_bits = self._is_hidden(index)
            stored = jnp.dtype(dtype.replace("float", "int") if as_bits else dtype)
            result = ffi.Result(swap(shape, swapped), stored, swapped, as_bits=as_bits)
            results.append(result if wanted[index] else None)
        return results

    def forward(self, tensors: Items, wanted: Sequence[bool]) -> Items:
        results = self.describe(tensors, wanted)
        arrays = iter(ffi.call(self.op.name, self.operands(tensors), self.options, results))
        return tuple(result and next(arrays) for result in results)

    def derivative(
        self, tensors: Items, results: Items, factors: Factors, selected: Sequence[int]
    ) -> list[Array]:
        """The gradients of the `selected` tensors, or without an upstream the results' tangents."""
        op = self.op
        if op.has(0, Trait.UNSAVED):
            tensors = (factors.flat[0], *tensors[1:])
        operands = self.operands(tensors)
        upstream: Sequence[ffi.Operand | ffi.Result | None]
        gradients: list[ffi.Result | None] = []
        if factors.upstream:
            upstream, gradients = self.result_operands(factors.upstream), [None] * len(tensors)
        else:
            upstream = self.describe(tensors, [True] * op.result_count)[: op.differentiable_count]
        for index in selected:
            x = tensors[index]
            dtype = accumulator_dtype(tensors[0]) if op.has(index, Trait.WIDENED) else x.dtype
            gradients[index] = ffi.Result(
                x.shape, dtype, self.swapped and index < op.required_count
            )
        groups = self.result_operands(results), upstream, gradients
        directions = map(self.operands, factors.directions)
        found = ffi.call(f"{op.name}_backward", operands, self.options, *groups, *directions)
        if not selected:
            return found
        return [x.astype(tensors[i].dtype) for i, x in zip(selected, found, strict=True)]

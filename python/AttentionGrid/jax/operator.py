"""Turns an op's schema into a function that JAX can transform."""

from collections.abc import Collection
from functools import partial
from typing import Any

import jax

from ..schema import Items, Signature, Trait
from . import ffi
from .arrays import Layout, as_array, is_swapped, widen
from .call import Call
from .derivatives import apply
from .sharding import run_split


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

    def _prepare(self, count: int, layout: Layout, given: dict[str, Any]) -> tuple[Call, Items]:
        swapped = is_swapped(self.caller, layout)
        tensors, options = self.bind(**given)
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
        return Call(self, options, tuple(map(type, options)), count, swapped), tuple(arrays)


@partial(jax.jit, static_argnums=0, inline=True)
def _run(call: Call, tensors: Items) -> Items:
    def run(arrays: Items) -> Items:
        return apply(call, ffi.vary_alike(arrays), call.wanted(False))[: call.count_wanted]

    return run_split(call.op, run, tensors, call.swapped, call.count_wanted)

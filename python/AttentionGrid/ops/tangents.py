"""The operator `NAME_tangent`, which runs an op's derivatives along one or two directions."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from ..derivative import Factors, only_on_cpu
from ..schema import Items, Trait
from . import fake
from .tensors import accumulator_dtype

if TYPE_CHECKING:
    from .operator import Operator

ARGUMENTS = ("Tensor[] given", "int[] places", "int directions", "int[] selected")
"""They come before the op's own. `given` has those of the results and the factors that are not
None, and `places` says which: PyTorch makes lazy zeros real only in a list without gaps."""


class Derivative(NamedTuple):
    """One call of a derivative."""

    tensors: Items
    options: Items
    results: Items
    factors: Factors
    selected: list[int]
    """The tensors that get a gradient, if `factors` has an upstream."""

    def pack(self, op: "Operator") -> Items:
        items = self.results + self.factors.flat
        places = [place for place, x in enumerate(items) if x is not None]
        own = [items[place] for place in places], places, len(self.factors.directions)
        return *own, self.selected, *op.pack(self.tensors, self.options)

    @staticmethod
    def unpack(op: "Operator", arguments: Items) -> "Derivative":
        given, places, directions, selected = arguments[: len(ARGUMENTS)]
        tensors, options = op.unpack(arguments[len(ARGUMENTS) :])
        blank = Factors(
            (None,) * (op.differentiable_count if selected else 0), (tensors,) * directions
        )
        found = dict(zip(places, given, strict=True))
        items = tuple(map(found.get, range(op.result_count + len(blank.flat))))
        results, factors = items[: op.result_count], blank.holding(items[op.result_count :])
        return Derivative(tensors, options, results, factors, selected)

    def spread(self, values: Items) -> Items:
        """What the operator returns, with None for each tensor that is not selected."""
        if not self.selected:
            return tuple(values)
        found = dict(zip(self.selected, values, strict=True))
        return tuple(map(found.get, range(len(self.tensors))))


def derive(op: "Operator", at: Derivative, factors: Factors, needed: Items = ()) -> Items:
    """Another derivative at the same point: a tangent for each differentiable result, or with an
    upstream a gradient for each tensor that is `needed`. None stands for zeros."""
    tensors, options, results, *_ = at
    if factors.vanishes(op):
        return (None,) * (len(tensors) if factors.upstream else op.differentiable_count)
    factors.require_kernel(op)
    if factors.upstream and factors.upstream[0] is None:
        factors = factors._replace(upstream=(torch.zeros_like(results[0]), *factors.upstream[1:]))
    if not factors.directions:
        return op.gradients(tensors, options, results, factors.upstream, needed)
    if tensors[0].is_cuda and not op.schema.is_linear:
        raise only_on_cpu(op)
    directions = tuple(_converted(op, tensors, x) for x in factors.directions)
    selected = op.select_gradients(needed) if factors.upstream else []
    call = Derivative(tensors, options, results, Factors(factors.upstream, directions), selected)
    return call.spread(op.tangent_op(*call.pack(op)))


def _converted(op: "Operator", tensors: Items, direction: Items) -> Items:
    """A dual tensor's tangent may have any dtype, and may belong to a constant."""
    items = list(direction)
    for index, x in enumerate(direction):
        if x is None:
            continue
        if not op.has(index, Trait.DIFFERENTIABLE):
            raise ValueError(
                f"{op.caller}: {op.name_of(index)} must be constant, "
                "got a tensor that has a tangent (detach it)"
            )
        dtype = tensors[index].dtype
        is_wide = op.has(index, Trait.WIDENED) and x.dtype is accumulator_dtype(tensors[0].dtype)
        items[index] = x if is_wide else x.to(dtype)
    return tuple(items)


def allocate(op: "Operator", *arguments: Any) -> list[Tensor]:
    """What the operator returns, without values."""
    call = Derivative.unpack(op, arguments)
    if call.selected:
        return [fake.gradient(op, call.tensors, index) for index in call.selected]
    return list(fake.results(op, call.tensors, call.options)[: op.differentiable_count])


def run(op: "Operator", *arguments: Any) -> list[Tensor]:
    call, made = Derivative.unpack(op, arguments), allocate(op, *arguments)
    _native.prepare_pages(tuple(made))
    written = call.spread(tuple(made))
    groups = (call.factors.upstream, written) if call.selected else (written, ())
    op.native.run_into(*call[:3], *groups, *call.factors.directions)
    return made

"""The vmap rule of every operator.

The mapped axis is folded into the batch axis, which makes one call of many. That cannot be done
for a tensor that the whole batch shares (a table per head, say) if it is mapped or gets a gradient,
nor with a seed, since a dropout mask depends on the batch index. Then each sample is one call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ..schema import Items
from . import internals
from .tangents import Derivative

if TYPE_CHECKING:
    from .operator import Operator


@dataclass
class _Argument:
    samples: Tensor
    """With the mapped axis first, expanded if the tensor had none."""
    is_mapped: bool
    batch_rank: int | None

    @property
    def batch(self) -> int:
        return self.samples.shape[1] if self.samples.ndim - 1 == self.batch_rank else 1

    def can_fold(self, batch: int, gets_gradient: bool) -> bool:
        if self.batch_rank is None:
            return not (self.is_mapped or gets_gradient)
        fits = self.batch == batch or (self.batch == 1 and not gets_gradient)
        return fits and self.samples.ndim - 1 <= self.batch_rank

    def fold(self, batch: int) -> Tensor:
        if self.batch_rank is None:
            return self.samples[0]
        count, *shape = self.samples.shape
        shape = [1] * (self.batch_rank - len(shape)) + shape
        return self.samples.reshape(count, *shape).expand(count, batch, *shape[1:]).flatten(0, 1)


def _map(
    op: "Operator",
    count: int,
    call: Callable[[Items], Sequence[Tensor]],
    tensors: Items,
    axes: Items,
    selected: Sequence[int] = (),
    twins: Sequence[int] = (),
) -> tuple[list[Tensor], list[int]]:
    """Maps `call`, which returns the selected tensors' gradients, or else the op's results.

    The last tensors are tangents, of the inputs that `twins` lists.
    """
    names = dict(enumerate(op.tensor_names))
    inputs = dict(enumerate(twins, len(tensors) - len(twins)))
    arguments: dict[int, _Argument] = {}
    for index, (tensor, axis) in enumerate(zip(tensors, axes, strict=True)):
        if tensor is not None:
            samples = (
                tensor.expand(count, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
            )
            twin = inputs.get(index, index)
            rank = op.schema.inputs[twin].batch_rank if twin in names else samples.ndim - 1
            arguments[index] = _Argument(samples, axis is not None, rank or None)

    def call_with(choose: Callable[[_Argument], Tensor]) -> Sequence[Tensor]:
        return call(
            tuple(choose(arguments[i]) if i in arguments else None for i in range(len(tensors)))
        )

    batch = arguments[0].batch
    if all(
        names.get(index) != "seed" and argument.can_fold(batch, index in selected)
        for index, argument in arguments.items()
    ):
        # A result may have several rows for each one of the batch, as packed states do.
        folded = call_with(lambda x: x.fold(batch))
        results = [x.unflatten(0, (count, len(x) // count if count else batch)) for x in folded]
        for place, index in enumerate(selected):
            results[place] = results[place].reshape(arguments[index].samples.shape)
    else:

        def call_on(sample: int) -> Sequence[Tensor]:
            return call_with(lambda x: x.samples[sample])

        results = [torch.stack(x) for x in zip(*map(call_on, range(count)), strict=True)]
    return results, [0] * len(results)


def map_forward(
    op: "Operator", info: Any, in_dims: Items, *arguments: Any
) -> tuple[list[Tensor], list[int]]:
    tensors, options = op.unpack(arguments[:-1])

    def call(values: Items) -> Sequence[Tensor]:
        return op.dispatch(values, options, arguments[-1])

    return _map(op, info.batch_size, call, tensors, op.unpack(in_dims)[0])


def map_backward(
    op: "Operator", info: Any, in_dims: Items, *arguments: Any
) -> tuple[list[Tensor], list[int]]:
    tensors, options, results, upstream, selected = op.unpack_backward(arguments)
    tensor_axes, _, result_axes, upstream_axes, _ = op.unpack_backward(in_dims)

    def call(values: Items) -> Sequence[Tensor]:
        inputs, rest = values[: len(tensors)], values[len(tensors) :]
        return op.backward_op(*rest, selected, *op.pack(inputs, options))

    axes = tensor_axes + result_axes + upstream_axes
    return _map(op, info.batch_size, call, tensors + results + upstream, axes, selected)


def map_tangent(
    op: "Operator", info: Any, in_dims: Items, *arguments: Any
) -> tuple[list[Tensor], list[int]]:
    whole = Derivative.unpack(op, arguments)
    dims = Derivative.unpack(op, (in_dims[0], *arguments[1:4], *in_dims[4:]))
    count, start = len(whole.tensors), len(whole.tensors) + len(whole.results)

    def call(values: Items) -> Sequence[Tensor]:
        factors = whole.factors.holding(values[start:])
        part = whole._replace(tensors=values[:count], results=values[count:start], factors=factors)
        return op.tangent_op(*part.pack(op))

    tensors, axes = (x.tensors + x.results + x.factors.flat for x in (whole, dims))
    twins = [*range(count)] * len(whole.factors.directions)
    return _map(op, info.batch_size, call, tensors, axes, whole.selected, twins)


def map_batched_gradients(rule: Callable[..., Any], *arguments: Any) -> list[Tensor]:
    """Applies one of the rules above under the older vmap that `is_grads_batched` uses."""
    sizes = {
        k: size for x in tree_leaves(arguments) for k, size in internals.batch_levels(x).items()
    }
    if not sizes:
        raise ValueError("batched gradients must have at least one sample, got 0")
    level = max(sizes)

    def axis(x: Any) -> int | None:
        return 0 if level in internals.batch_levels(x) else None

    def peel(x: Any) -> Any:
        return x if axis(x) is None else internals.remove_batch_level(x, level, sizes[level], 0)

    info = SimpleNamespace(batch_size=sizes[level])
    results, _ = rule(info, tree_map(axis, arguments), *tree_map(peel, arguments))
    return [internals.add_batch_level(x, 0, level) for x in results]

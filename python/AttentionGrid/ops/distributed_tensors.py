"""Runs an operator on DTensors: each rank computes its own sequences or heads.

It works above the dispatcher, so every op and derivative runs on plain local tensors.
"""

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..partition import split
from ..schema import Items, Trait

if TYPE_CHECKING:
    from .operator import Operator


def apply(op: "Operator", tensors: Items, options: Items, count: int) -> Sequence[Tensor]:
    """The first input decides the split. A plain tensor counts as replicated."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if op.inputs_with(Trait.WRITTEN):
        raise ValueError(f"{op.caller}: writes in place, so it takes local tensors, got a DTensor")
    mesh = next(x for x in tensors if isinstance(x, DTensor)).device_mesh
    whole: list[Any] = [Replicate()] * mesh.ndim
    inputs: list[Any] = [
        x if x is None or isinstance(x, DTensor) else DTensor.from_local(x, mesh, whole)
        for x in tensors
    ]
    if any(x is not None and x.device_mesh != mesh for x in inputs):
        raise ValueError(f"{op.caller}: all DTensors must be on one device mesh, got several")
    shapes = [None if x is None else x.shape for x in inputs]
    cut = [x.dim if type(x) is Shard else None for x in inputs[0].placements]
    parts = [prod(mesh.size(i) for i, x in enumerate(cut) if x == axis) for axis in cut]
    splits = [
        None if x is None else split(op, shapes, x, n) for x, n in zip(cut, parts, strict=True)
    ]

    def local(index: int, x: Any) -> Tensor:
        if op.name_of(index) == "seed":  # Each part draws a mask of its own.
            part = 0
            for i, way in enumerate(splits):
                part = part if way is None else part * mesh.size(i) + mesh.get_local_rank(i)
            return x.to_local() + part
        axes = [None if way is None else way.input_axes[index] for way in splits]
        placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
        # Each part adds to the gradient of a tensor that it shares with the others.
        of_gradient = [
            Partial() if way is not None and place.is_replicate() else place
            for way, place in zip(splits, placements, strict=True)
        ]
        return _arrived(x.redistribute(mesh, placements).to_local(grad_placements=of_gradient))

    operands = tuple(None if x is None else local(index, x) for index, x in enumerate(inputs))
    placements = [Replicate() if way is None else Shard(way.axis) for way in splits]
    results = op.apply(operands, options, count)[:count]
    return [DTensor.from_local(x, mesh, placements) for x in results]


def _arrived(x: Tensor) -> Tensor:
    """The result of a collective is a subclass until it is first used."""
    return x if type(x) is Tensor else x.clone()

"""Arrays that are sharded over the explicit axes of a mesh, as `jax.make_mesh` makes them.

XLA cannot split a custom call, so the call is made under `shard_map`, on each device's part.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, PartitionSpec

from ..partition import split
from ..schema import Items, Signature
from .arrays import swap


def explicit_mesh(arrays: Items) -> Any:
    """The mesh that their types name, or None."""
    for x in jax.tree.leaves(arrays):
        if AxisType.Explicit in (mesh := jax.typeof(x).sharding.mesh).axis_types:
            return mesh
    return None


def on_parts(
    function: Callable[..., Items],
    arrays: Items,
    splits: Sequence[Sequence[Any]],
    result_splits: Sequence[Sequence[Any]],
) -> Items:
    """`function(*arrays)`. A split gives the mesh axes of each leading axis of an array."""
    mesh = explicit_mesh(arrays)
    if mesh is None:
        return function(*arrays)
    specs = tuple(PartitionSpec(*x) for x in splits)
    placed = (
        None if x is None else jax.reshard(x, jax.NamedSharding(mesh, spec))
        for x, spec in zip(arrays, specs, strict=True)
    )
    return jax.shard_map(
        function,
        mesh=mesh,
        in_specs=specs,
        out_specs=tuple(PartitionSpec(*x) for x in result_splits),
        axis_names=frozenset(mesh.explicit_axes),
    )(*placed)


def run_split(
    op: Signature, function: Callable[[Items], Items], arrays: Items, swapped: bool, count: int
) -> Items:
    """The `count` results of an op, split by batch and head as its first input is.

    Args:
        swapped: whether the required inputs and the first result are [B, N, H, D].
    """
    mesh = explicit_mesh(arrays)
    if mesh is None:
        return function(arrays)
    turned = [swapped and index < op.required_count for index in range(len(arrays))]
    shapes = [None if x is None else swap(x.shape, y) for x, y in zip(arrays, turned, strict=True)]
    inputs: list[list[Any]] = [[None] * len(shape or ()) for shape in shapes]
    result: list[Any] = [None] * 3
    used: tuple[Any, ...] = ()
    for axis, entry in enumerate(swap(tuple(jax.typeof(arrays[0]).sharding.spec), swapped)):
        names = () if entry is None else entry if isinstance(entry, tuple) else (entry,)
        way = split(op, shapes, axis, prod(mesh.shape[x] for x in names)) if names else None
        if way is not None:
            result[axis], used = entry, used + names
            for spec, at in zip(inputs, way.input_axes, strict=True):
                if at is not None:
                    spec[at] = entry

    def on_part(*local: Any) -> Items:
        items = list(local)
        for index, x in enumerate(local):
            if used and x is not None and op.name_of(index) == "seed":
                items[index] = x + jax.lax.axis_index(used).astype(jnp.uint32)  # A mask of its own.
        return tuple(function(tuple(items)))

    leading = result[: 2 if result[1] else 1]
    results = [swap(tuple(result), True) if swapped and i == 0 else leading for i in range(count)]
    splits = [swap(tuple(x), y) for x, y in zip(inputs, turned, strict=True)]
    return on_parts(on_part, arrays, splits, results)

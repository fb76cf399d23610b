"""Arrays that are sharded over the explicit axes of a mesh, as `jax.make_mesh` makes them.

XLA cannot split a custom call, so the call is made under `shard_map`, on each device's part.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType, PartitionSpec

from ..partition import split
from ..schema import Items, Signature
from .arrays import swap


def explicit_mesh(arrays: Any) -> Any:
    """The mesh that the types of a pytree's arrays name, or None."""
    for x in jax.tree.leaves(arrays):
        if AxisType.Explicit in (mesh := jax.typeof(x).sharding.mesh).axis_types:
            return mesh
    return None


def spec_of(x: Array) -> Items:
    """The mesh axes over which each axis of `x` is split."""
    return tuple(jax.typeof(x).sharding.spec)


def place(arrays: Any, mesh: Any, spec: Sequence[Any] = ()) -> Any:
    """Splits the leading axes of a pytree's arrays by `spec` and gathers the rest, on any mesh."""
    if mesh is None:
        return arrays
    return jax.reshard(arrays, jax.NamedSharding(mesh, PartitionSpec(*spec)))


def _on_parts(
    function: Callable[..., Any], arrays: Items, specs: Sequence[Sequence[Any]], out_specs: Any
) -> Any:
    mesh = explicit_mesh(arrays)
    if mesh is None:
        return function(*arrays)
    return jax.shard_map(
        function,
        mesh=mesh,
        in_specs=tuple(PartitionSpec(*spec) for spec in specs),
        out_specs=out_specs,
        axis_names=frozenset(mesh.explicit_axes),
    )(*(place(x, mesh, spec) for x, spec in zip(arrays, specs, strict=True)))


def by_rows(function: Callable[..., Any], rows: Items, *whole: Any) -> Any:
    """`function(*rows, *whole)`, where each device takes its own rows of `rows[0]`, [..., C].

    The other `rows` and all results start with the same leading axes.
    """
    spec = spec_of(rows[0])[:-1]
    specs = [spec] * len(rows) + [()] * len(whole)
    return _on_parts(function, rows + whole, specs, PartitionSpec(*spec))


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
    for axis, entry in enumerate(swap(spec_of(arrays[0]), swapped)):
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
    return _on_parts(on_part, arrays, splits, tuple(PartitionSpec(*x) for x in results))

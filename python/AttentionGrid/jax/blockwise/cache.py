"""The keys and values that a block has seen, in a fixed number of slots."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..sharding import explicit_mesh, place, spec_of


class Slots(NamedTuple):
    keys: Array
    """[B, slots, H, D], already rotated."""
    values: Array
    seen: Array
    """Boolean [B, slots]. A key that no query of its own call sees is padding, and stays hidden."""
    length: Array
    """How many slots are in use."""

    @staticmethod
    def empty(shape: tuple[int, int, int, int], dtype: Any) -> "Slots":
        rows = jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)
        return Slots(*rows, jnp.zeros(shape[:2], bool), jnp.zeros((), jnp.int32))

    def append(self, k: Array, v: Array, visible: Array | None) -> tuple["Slots", Array]:
        """The slots with k and v [B, N, H, D] added, and the mask [B, 1, 1 or N, slots] for them.

        The last axis of `visible` holds the N new keys, or else the slots from the first on.
        """
        (batch, slots), count = self.seen.shape, k.shape[1]

        def placed(old: Array, new: Array, axis: int = 1) -> Array:
            old, new = place((old, new), explicit_mesh(k), spec_of(k)[:1])
            return jax.lax.dynamic_update_slice_in_dim(old, new, self.length, axis)

        if visible is None:
            visible = jnp.ones((batch, 1, 1, count), bool)
        if visible.shape[3] == count:
            earlier = jnp.broadcast_to(self.seen[:, None, None], (*visible.shape[:3], slots))
            visible = placed(earlier, visible, 3)
        else:
            visible = jnp.pad(visible, [(0, 0)] * 3 + [(0, slots - visible.shape[3])])
        seen = jax.lax.dynamic_slice_in_dim(visible, self.length, count, 3).any((1, 2))
        rows = placed(self.keys, k), placed(self.values, v)
        return Slots(*rows, placed(self.seen, seen), self.length + count), visible

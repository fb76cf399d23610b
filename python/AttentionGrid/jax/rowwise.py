"""Ops that map each row to one of the same shape: rotary embedding and soft top-k."""

import math
from numbers import Integral
from typing import Any

import jax.numpy as jnp
from jax import Array

from ..rotary_scaling import RotaryScaling, scaled_options
from .arrays import Layout, accumulator_dtype, as_array
from .operator import Operator
from .sharding import by_rows

_by_formula = Operator("rotary_embedding").called("rotary_embedding", offset="positions")
_scaled = Operator("rotary_scaled").called("rotary_embedding", offset="positions")
_by_tables = Operator("rotary_by_tables").called("rotary_embedding", offset="positions")
_soft_top_k = Operator("soft_top_k")


def rotary_embedding(
    x: Array,
    positions: Array | int = 0,
    *,
    rotary_dim: int | None = None,
    base: float = 10000.0,
    interleaved: bool = False,
    scaling: RotaryScaling | None = None,
    tables: tuple[Array, Array] | None = None,
    layout: Layout = "BHND",
) -> Array:
    """Rotates pairs of channels by angles that grow with each token's position.

    This is [`rotary_embedding`][AttentionGrid.rotary_embedding] for JAX arrays.

    Args:
        x: The queries or the keys, `[B, H, N, D]`.
        positions: Integers or floats `[B or 1, N]` or `[N]`, or the position of the first row,
            which may be a traced scalar.
        rotary_dim: How many leading channels are rotated. By default all are.
        base: The base of the frequencies, at least 1.
        interleaved: Whether to pair neighbouring channels, as GPT-J does, and not the two halves.
        scaling: Stretches the embedding over a longer context.
        tables: The pair (cos, sin), each `[positions, rotary_dim / 2]`, in place of `rotary_dim`,
            `base` and `scaling`.
        layout: With "BNHD", x and the result are `[B, N, H, D]`.

    Returns:
        The rotated array, in the shape of x.

    Examples:
        >>> import jax.numpy as jnp
        >>> x = jnp.ones((1, 2, 8, 4))
        >>> ag.jax.rotary_embedding(x, 100).shape
        (1, 2, 8, 4)
    """
    x = as_array("rotary_embedding", "x", x)
    table: Any
    table, offset = (None, positions) if isinstance(positions, Integral) else (positions, 0)
    if getattr(table, "ndim", None) == 0 and x.ndim == 4:
        is_float = jnp.issubdtype(table.dtype, jnp.floating)
        first = jnp.asarray(table, accumulator_dtype(table) if is_float else int)
        table = first + jnp.arange(x.shape[1 if layout == "BNHD" else 2], dtype=first.dtype)
    common = {"x": x, "positions": table, "offset": offset, "interleaved": interleaved}
    if tables is not None:
        if len(tables) != 2 or any(y is None for y in tables):
            raise TypeError("rotary_embedding: tables must be a pair of arrays (cos, sin)")
        if rotary_dim is not None or base != 10000.0 or scaling is not None:
            raise ValueError(
                "rotary_embedding: tables must come alone, got rotary_dim, base or scaling too"
            )
        return _by_tables(1, layout, **common, cosines=tables[0], sines=tables[1])[0]
    if rotary_dim is None:
        rotary_dim = x.shape[-1] if x.ndim else 0
    common |= {"rotary_dim": rotary_dim, "base": base}
    if scaling is not None:
        return _scaled(1, layout, **common | scaled_options(scaling, rotary_dim, base))[0]
    return _by_formula(1, layout, **common)[0]


def soft_top_k(
    scores: Array, k: float, *, epsilon: float = 1.0, mask: Array | None = None
) -> Array:
    """Gives differentiable weights in [0, 1] that add up to k along the last axis.

    This is [`soft_top_k`][AttentionGrid.soft_top_k] for JAX arrays.

    Args:
        scores: The scores, `[..., N]`.
        k: The sum of the weights, which is clamped to the number of unmasked scores.
        epsilon: The smaller it is, the nearer the weights are to 0 and 1.
        mask: Booleans that broadcast to `scores`. The weight is 0 where they are False.

    Returns:
        The weights, in the shape of `scores`.

    Examples:
        >>> import jax.numpy as jnp
        >>> ag.jax.soft_top_k(jnp.zeros(4), 2).round(2).tolist()
        [0.5, 0.5, 0.5, 0.5]
    """
    scores = as_array("soft_top_k", "scores", scores)
    if scores.ndim == 0:
        raise ValueError("soft_top_k: scores must have shape [..., N], got []")
    if mask is not None:
        mask = as_array("soft_top_k", "mask", mask)
        try:
            mask = jnp.broadcast_to(mask, scores.shape)
        except ValueError:
            raise ValueError(
                f"soft_top_k: mask must broadcast to {list(scores.shape)}, got {list(mask.shape)}"
            ) from None

    def of_rows(x: Array, mask: Array | None) -> Array:
        rows = (math.prod(x.shape[:-1]), x.shape[-1])
        mask = None if mask is None else mask.reshape(rows)
        return _soft_top_k(scores=x.reshape(rows), mask=mask, k=k, epsilon=epsilon)[0].reshape(
            x.shape
        )

    return by_rows(of_rows, (scores, mask))

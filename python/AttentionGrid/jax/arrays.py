"""Argument and dtype rules that all operators share."""

from typing import Any, Literal, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..schema import Items as Items

Layout: TypeAlias = Literal["BHND", "BNHD"]
"""The order of batch, heads, tokens and width in q, k, v and the output."""


def as_array(op: str, name: str, x: Any) -> Array:
    """`x` as a JAX array."""
    if isinstance(x, Array):
        return x
    if not isinstance(x, np.ndarray | np.generic):
        raise TypeError(f"{op}: {name} must be a JAX or NumPy array, got {type(x).__name__}")
    return jnp.asarray(x)


def accumulator_dtype(x: Any) -> Any:
    """The dtype in which sums over the array `x` are kept."""
    return jnp.float64 if x.dtype == jnp.float64 else jnp.float32


def widen(x: Any, like: Array) -> Any:
    """A floating-point array in the accumulator dtype of `like`; anything else as it is."""
    convertible = isinstance(x, Array | np.ndarray) and jnp.issubdtype(x.dtype, jnp.floating)
    return jnp.asarray(x, accumulator_dtype(like)) if convertible else x


def is_swapped(op: str, layout: Layout) -> bool:
    if layout not in ("BHND", "BNHD"):
        raise ValueError(f"{op}: layout must be 'BHND' or 'BNHD', got {layout!r}")
    return layout == "BNHD"


def swap(shape: tuple[int, ...], swapped: bool) -> tuple[int, ...]:
    return (shape[0], shape[2], shape[1], *shape[3:]) if swapped else shape

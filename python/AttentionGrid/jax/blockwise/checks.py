"""Checks of the arguments that the blockwise names share. `op` names the caller in an error."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from ..arrays import as_array


def refusal(op: str, name: str, expected: str, got: object) -> ValueError:
    return ValueError(f"{op}: {name} must {expected}, got {got}")


def check_dtype(op: str, dtype: Any) -> Any:
    if dtype not in (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64):
        raise refusal(op, "dtype", "be float32, bfloat16, float16 or float64", repr(dtype))
    return jnp.dtype(dtype)


def check_tokens(op: str, name: str, x: Any, width: int | None) -> Array:
    """`x` as a floating-point array [B, N, width]."""
    x = as_array(op, name, x)
    if x.ndim != 3 or width not in (None, x.shape[2]) or not jnp.issubdtype(x.dtype, jnp.floating):
        expected = f"be floats of shape [B, N, {width or 'C'}]"
        raise refusal(op, name, expected, f"{x.dtype} {list(x.shape)}")
    return x


def as_rngs(rngs: Any) -> nnx.Rngs:
    """From a seed, a key or `nnx.Rngs`."""
    return rngs if isinstance(rngs, nnx.Rngs) else nnx.Rngs(rngs)

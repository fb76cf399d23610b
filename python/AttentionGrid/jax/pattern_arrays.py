"""What `AttentionGrid.patterns` needs from JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..patterns.pattern import Pattern
from . import ffi

jax.tree_util.register_pytree_node(
    Pattern,
    lambda pattern: (pattern.tensors, pattern.codes),
    lambda codes, tensors: Pattern(codes, tuple(tensors)),
)


def is_whole(x: Array) -> bool:
    return jnp.isdtype(x.dtype, ("bool", "integral"))


def flags(x: Array) -> Array:
    return x.astype(bool)


def integers(x: Array) -> Array:
    return x if x.dtype == jnp.int32 else x.astype(int)


def to_dense(pattern: Pattern, shape: tuple[int, ...], device: Any) -> Array:
    like = jnp.zeros((), bool, device=None if pattern.tensors else device)
    operands = [ffi.Operand(x) for x in (like, *pattern.tensors)]
    options = ffi.encode_options("to_dense", {"pattern": pattern.codes})
    return ffi.call("to_dense", operands, options, [ffi.Result(shape, bool)])[0]


def density(pattern: Pattern, sizes: tuple[int, ...]) -> float:
    cpu = jax.devices("cpu")[0]
    operands = [ffi.Operand(jax.device_put(x, cpu)) for x in pattern.tensors]
    named = dict(zip(("nq", "nk", "the batch size", "heads"), sizes, strict=True))
    options = ffi.encode_options("density", {"pattern": pattern.codes, **named})
    result = ffi.Result((2,), jnp.uint32, holds="float64")
    with jax.default_device(cpu):
        (bits,) = ffi.call("write_density", operands, options, [result], validate=False)
    return np.asarray(bits).view(np.float64).item()


def to_numpy(x: Array) -> np.ndarray:
    return np.asarray(x)

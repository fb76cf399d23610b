"""What `AttentionGrid.patterns` needs from JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..patterns import Pattern, frameworks
from . import ffi
from .operator import Operator

_to_dense, _share = Operator("to_dense"), Operator("density")

jax.tree_util.register_pytree_node(
    Pattern,
    lambda pattern: (pattern.tensors, pattern.codes),
    lambda codes, tensors: Pattern(codes, tuple(tensors)),
)


def _convert(x: Array, as_flags: bool) -> Array | None:
    if not jnp.isdtype(x.dtype, ("bool", "integral")):
        return None
    if as_flags:
        return x.astype(bool)
    return x if x.dtype == jnp.int32 else x.astype(int)


def _dense(pattern: Pattern, shape: tuple[int, ...], device: Any) -> Array:
    options = (ffi.plain_option("to_dense", "pattern", pattern.codes),)
    described = ((x.dtype.name, x.shape) for x in pattern.tensors)
    _to_dense.infer((("bool", shape), *described), options)
    # XLA has no expanded arrays, so `like` gives only the device here.
    like = jnp.zeros((), bool, device=None if pattern.tensors else device)
    operands = [ffi.Operand(x) for x in (like, *pattern.tensors)]
    (dense,) = ffi.call("to_dense", operands, options, [ffi.Result(shape, bool)])
    return jax.device_put(dense, device)


def _density(pattern: Pattern, sizes: tuple[int, ...]) -> float:
    cpu = jax.devices("cpu")[0]
    operands = [ffi.Operand(jax.device_put(x, cpu)) for x in pattern.tensors]
    options = tuple(ffi.plain_option("density", "a size", x) for x in (pattern.codes, *sizes))
    _share.native.infer((), options, (), options, False)  # It refuses numbers past 64 bits.
    result = ffi.Result((2,), jnp.uint32, holds="float64")
    with jax.default_device(cpu):
        (bits,) = ffi.call("density", operands, options, [result])
    return np.asarray(bits).view(np.float64).item()


frameworks.register("jax", frameworks.Framework(Array, _convert, _dense, _density, np.asarray))

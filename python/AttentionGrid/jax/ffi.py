"""Calls a C++ op through XLA's foreign function interface.

bindings/xla/invocation.h gives the format in which a call describes its arguments.
"""

import operator
import struct
from collections.abc import Sequence
from enum import IntEnum
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from .. import _native
from ..derivative import missing
from .arrays import swap

DTYPES = ("float32", "float64", "bfloat16", "float16", "bool", "int32", "int64", "int8")
"""In the order of the C++ DType."""
_Tag = IntEnum("_Tag", "NONE INTEGER NUMBER INTEGERS OPERAND RESULT", start=0)

for _op in (name + suffix for name in _native.OP_NAMES for suffix in ("", "_backward")):
    jax.ffi.register_ffi_target(f"attentiongrid_{_op}", _native.XLA_CPU_HANDLER, "cpu")
    if _native.built_with_cuda():
        jax.ffi.register_ffi_target(f"attentiongrid_{_op}", _native.XLA_CUDA_HANDLER, "CUDA")


class Operand(NamedTuple):
    array: Array
    swapped: bool = False
    """Whether the op sees axes 1 and 2 in the other order."""
    holds: str | None = None
    """For a pair of uint32, the 64-bit scalar that it holds: JAX may have no such dtype."""
    as_bits: bool = False
    """Whether it is an array of integers in which the op sees floats."""

    def as_seen(self) -> tuple[str, tuple[int, ...]]:
        """The dtype and the shape that the op sees."""
        if self.holds:
            return self.holds, ()
        return self.array.dtype.name, swap(self.array.shape, self.swapped)


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    swapped: bool = False
    holds: str | None = None
    as_bits: bool = False


def plain_option(op: str, name: str, value: Any) -> Any:
    """None, a bool, an int, a float or a tuple of ints. The op checks that it is the right one."""
    try:
        if isinstance(value, np.generic | np.ndarray | Array) and value.ndim == 0:
            value = value.item()
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, Real) and not isinstance(value, int):
            return float(value)
        return tuple(map(operator.index, value)) if type(value) is tuple else operator.index(value)
    except TypeError:
        raise TypeError(
            f"{op}: {name} must be a plain Python value that is known while tracing, got {value!r}"
        ) from None


def _encode_option(value: Any) -> list[int]:
    if value is None:
        return [_Tag.NONE]
    if isinstance(value, tuple):
        return [_Tag.INTEGERS, len(value), *value]
    if isinstance(value, float):
        return [_Tag.NUMBER, *struct.unpack("q", struct.pack("d", value))]
    return [_Tag.INTEGER, value]


def _encode_tensors(group: Sequence[Operand | Result | None]) -> list[int]:
    codes = [len(group)]
    for item in group:
        if item is None:
            codes.append(_Tag.NONE)
            continue
        tag, x = (_Tag.OPERAND, item.array) if isinstance(item, Operand) else (_Tag.RESULT, item)
        dtype, shape = (item.holds, ()) if item.holds else (np.dtype(x.dtype).name, x.shape)
        dtype = dtype.replace("int", "float") if item.as_bits else dtype
        codes += [tag, DTYPES.index(dtype), item.swapped, len(shape), *shape]
    return codes


def varying_axes(x: Array) -> frozenset[Any]:
    """The mesh axes along which `x` varies under `jax.shard_map`."""
    return jax.typeof(x).manual_axis_type.varying


def vary(x: Array, axes: frozenset[Any]) -> Array:
    """`x`, with a type that varies along at least `axes`."""
    missing = axes - varying_axes(x)
    return jax.lax.pcast(x, tuple(missing), to="varying") if missing else x


def vary_alike(arrays: tuple[Any, ...]) -> tuple[Any, ...]:
    """Makes each vary wherever one does, so that JAX sums the gradient of one that did not."""
    axes = frozenset().union(*map(varying_axes, jax.tree.leaves(arrays)))
    return jax.tree.map(partial(vary, axes=axes), arrays)


def call(
    op: str,
    tensors: Sequence[Operand | None],
    options: tuple[Any, ...],
    *others: Sequence[Operand | Result | None],
) -> list[Array]:
    """Calls `op(tensors, options, *others)` and returns an array for each `Result`."""
    codes = [*_encode_tensors(tensors), len(options)]
    codes += [code for value in options for code in _encode_option(value)]
    codes += [code for group in others for code in _encode_tensors(group)]
    items = [item for group in (tensors, *others) for item in group]
    operands = [item.array for item in items if isinstance(item, Operand)]
    results = [jax.ShapeDtypeStruct(*item[:2]) for item in items if isinstance(item, Result)]
    function = partial(
        jax.ffi.ffi_call(f"attentiongrid_{op}", results, vmap_method="expand_dims"),
        op=op,
        codes=np.array(codes, np.int64),
        rank=np.int64(results[0].ndim),
    )
    axes = varying_axes(operands[0]) if operands else frozenset()
    return [vary(x, axes) for x in _without_derivative(op, function, operands)]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _without_derivative(op: str, function: Any, operands: list[Array]) -> Sequence[Array]:
    return function(*operands)


@_without_derivative.defjvp
def _refuse(op: str, *_: Any) -> Any:
    # First derivatives come from a rule around the call, so only a later one gets here.
    raise missing(op)

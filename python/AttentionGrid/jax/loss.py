"""The softmax over the rows of logits [N, V]."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from . import ffi
from .arrays import accumulator_dtype
from .operator import Operator
from .rowwise import allocate_alike

_IGNORED = -(2**31)
_OPTIONS = ffi.encode_options("cross_entropy", {"ignore_index": _IGNORED})

_log_softmax = Operator("log_softmax", allocate_alike, required=("logits",), saves_input=False)


def log_softmax(logits: Array) -> Array:
    return _log_softmax((logits,), {})[0]


def cross_entropy(logits: Array, targets: Array, counts: Array) -> tuple[Array, Array]:
    """Each row's loss, which is 0 unless the row counts, and the class of its largest logit."""
    return _cross_entropy(*ffi.vary_alike((logits, jnp.where(counts, targets, _IGNORED))))


@jax.custom_vjp
def _cross_entropy(logits: Array, targets: Array) -> tuple[Array, Array]:
    operands = [ffi.Operand(logits), ffi.Operand(targets)]
    rows = targets.shape
    results = [ffi.Result(rows, accumulator_dtype(logits)), None, ffi.Result(rows, jnp.int32)]
    losses, predictions = ffi.call("cross_entropy", operands, _OPTIONS, results)
    return losses, predictions


def _forward(logits: Array, targets: Array) -> Any:
    return _cross_entropy.fun(logits, targets), (logits, targets)


# The op has no backward function: a second call, with the upstream gradient as weights, is one.
def _backward(saved: tuple[Array, Array], upstream: tuple[Array, Any]) -> tuple[Array, None]:
    operands = [ffi.Operand(x) for x in (*saved, upstream[0])]
    results = [None, ffi.Result(saved[0].shape, saved[0].dtype)]
    return ffi.call("cross_entropy", operands, _OPTIONS, results)[0], None


_cross_entropy.defvjp(_forward, _backward)

"""The softmax over the rows of logits [N, V]."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from . import ffi
from .operator import Operator

_IGNORED = -(2**31)
_log_softmax = Operator("log_softmax")
_compute = partial(Operator("cross_entropy").compute, ignore_index=_IGNORED)


def log_softmax(logits: Array) -> Array:
    return _log_softmax(logits=logits)[0]


def cross_entropy(logits: Array, targets: Array, counts: Array) -> tuple[Array, Array]:
    """Each row's loss, which is 0 unless the row counts, and the class of its largest logit."""
    return _cross_entropy(*ffi.vary_alike((logits, jnp.where(counts, targets, _IGNORED))))


@jax.custom_vjp
def _cross_entropy(logits: Array, targets: Array) -> tuple[Array, Array]:
    losses, predictions = _compute(("losses", "predictions"), logits=logits, targets=targets)
    return losses, predictions


def _forward(logits: Array, targets: Array) -> Any:
    return _cross_entropy.fun(logits, targets), (logits, targets)


# The op has no backward function: a second call, with the upstream gradient as weights, is one.
def _backward(saved: tuple[Array, Array], upstream: tuple[Array, Any]) -> tuple[Array, None]:
    return _compute(("gradient",), logits=saved[0], targets=saved[1], weights=upstream[0])[0], None


_cross_entropy.defvjp(_forward, _backward)

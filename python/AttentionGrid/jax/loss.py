"""The softmax over the rows of logits [N, V]."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from . import ffi
from .arrays import Items
from .operator import Operator
from .sharding import by_rows

Formula = tuple[float, float | None]
"""label_smoothing and softcap."""

_IGNORED = -(2**31)
_log_softmax = Operator("log_softmax")
_op = Operator("cross_entropy")


def log_softmax(logits: Array) -> Array:
    """Over the last axis of logits of any rank."""

    def of_rows(x: Array) -> Array:
        return _log_softmax(logits=x.reshape(-1, x.shape[-1]))[0].reshape(x.shape)

    return by_rows(of_rows, (logits,))


def cross_entropy(
    logits: Array,
    targets: Array,
    counts: Array,
    class_weight: Array | None = None,
    formula: Formula = (0.0, None),
) -> tuple[Array, Array]:
    """Each row's loss, which is 0 unless the row counts, and the class of its largest logit."""
    arrays = logits, jnp.where(counts, targets, _IGNORED), class_weight
    return _cross_entropy(formula, *ffi.vary_alike(arrays))


def _compute(wanted: tuple[str, ...], formula: Formula, arrays: Items, **more: Array) -> Items:
    named = dict(zip(("logits", "targets", "class_weight"), arrays, strict=True)) | more
    options = {"ignore_index": _IGNORED, "label_smoothing": formula[0], "softcap": formula[1]}
    return _op.compute(wanted, **named, **options)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _cross_entropy(formula: Formula, *arrays: Any) -> tuple[Array, Array]:
    losses, predictions = _compute(("losses", "predictions"), formula, arrays)
    return losses, predictions


def _forward(formula: Formula, *primals: Any) -> Any:
    if primals[2] is not None and primals[2].perturbed:
        raise ValueError(
            "linear_cross_entropy: class_weight must be constant, got an array that is being "
            "differentiated (pass it through jax.lax.stop_gradient)"
        )
    arrays = tuple(None if x is None else x.value for x in primals)
    return _cross_entropy.fun(formula, *arrays), arrays


# The op has no backward function: a second call, with the upstream gradient as weights, is one.
def _backward(formula: Formula, arrays: Items, upstream: tuple[Any, Any]) -> Items:
    if isinstance(upstream[0], SymbolicZero):
        return None, None, None
    return _compute(("gradient",), formula, arrays, weights=upstream[0])[0], None, None


_cross_entropy.defvjp(_forward, _backward, symbolic_zeros=True)

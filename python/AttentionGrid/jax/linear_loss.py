"""The cross entropy of a linear head, without all of its logits."""

from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from ..checks import check_head_shapes, check_loss_options
from .arrays import accumulator_dtype, as_array, widen
from .loss import cross_entropy
from .sharding import by_rows

_OP = "linear_cross_entropy"
# As under PyTorch: a chunk has at most this many rows, and a quarter of all unless they are few.
_AMPLE_ROWS, _AMPLE_LOGITS = 1024, 1 << 20


def linear_cross_entropy(
    hidden: Array,
    weight: Array,
    targets: Array,
    bias: Array | None = None,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
    class_weight: Array | None = None,
    softcap: float | None = None,
) -> Array:
    """Computes the cross entropy of a linear head, a few rows of logits at a time.

    This is [`linear_cross_entropy`][AttentionGrid.linear_cross_entropy] for JAX arrays. It
    multiplies in float32 or float64, and its backward pass computes the logits again.

    Args:
        hidden: The input of the head, `[..., C]`.
        weight: Its weight, `[V, C]` as an embedding is stored. That is the transpose of a Flax
            kernel.
        targets: Integers `[...]`, each a class or `ignore_index`.
        bias: Its bias, `[V]`.
        ignore_index: The target that marks a row without a loss.
        reduction: "mean" over the rows that count, "sum" or "none".
        label_smoothing: The share of each target that is spread evenly over all classes.
        class_weight: The weight of each class, `[V]`. It must not be differentiated.
        softcap: Turns each logit x into `softcap * tanh(x / softcap)`.

    Returns:
        A scalar, or `[...]` for "none", in float32, or in float64 for float64 inputs.

    Examples:
        >>> import jax.numpy as jnp
        >>> hidden, weight = jnp.ones((3, 4)), jnp.zeros((10, 4))
        >>> round(float(ag.jax.linear_cross_entropy(hidden, weight, jnp.arange(3))), 3)
        2.303
    """
    given = {"hidden": hidden, "weight": weight, "targets": targets}
    optional = {"bias": bias, "class_weight": class_weight}
    given |= {name: x for name, x in optional.items() if x is not None}
    arrays = {name: as_array(_OP, name, x) for name, x in given.items()}
    check_head_shapes(**arrays)
    check_loss_options(ignore_index, reduction, label_smoothing, softcap)
    for name, x in arrays.items():
        if not jnp.isdtype(x.dtype, "integral" if name == "targets" else "real floating"):
            kind = "integers" if name == "targets" else "floats"
            raise ValueError(f"{_OP}: {name} must be {kind}, got {x.dtype}")
        if name in ("weight", "bias") and x.dtype != arrays["hidden"].dtype:
            raise ValueError(
                f"{_OP}: {name} must be {arrays['hidden'].dtype}, as hidden is, got {x.dtype}"
            )
    formula = float(label_smoothing), None if softcap is None else float(softcap)
    return _loss(*map(arrays.get, (*list(given)[:3], *optional)), ignore_index, reduction, formula)


@partial(jax.jit, static_argnums=(5, 6, 7))
def _loss(
    hidden: Array,
    weight: Array,
    targets: Array,
    bias: Array | None,
    class_weight: Array | None,
    ignore_index: int,
    reduction: str,
    formula: tuple[float, float | None],
) -> Array:
    run = partial(_each_row, ignore_index=ignore_index, formula=formula)
    losses, shares = by_rows(run, (hidden, targets), weight, bias, widen(class_weight, hidden))
    if reduction == "none":
        return losses
    total = shares.sum() if reduction == "mean" else jnp.ones((), losses.dtype)
    return jnp.where(total == 0, 0, losses.sum() / jnp.where(total == 0, 1, total))


def _each_row(
    hidden: Array,
    targets: Array,
    weight: Array,
    bias: Array | None,
    class_weight: Array | None,
    ignore_index: int,
    formula: tuple[float, float | None],
) -> tuple[Array, Array]:
    """Each row's loss, and what it counts for in the mean."""
    real, ids = accumulator_dtype(hidden), targets.astype(int).ravel()
    limits = jnp.iinfo(ids.dtype)
    counts = ids != ignore_index if limits.min <= ignore_index <= limits.max else ids == ids
    shares = counts.astype(real)
    if class_weight is not None:
        shares *= class_weight.take(ids, mode="clip")
    # In the wider dtype, the chunks' gradients are summed before they are rounded.
    weight, bias = widen(weight, hidden), widen(bias, hidden)

    @jax.checkpoint
    def chunk(_: None, part: Any) -> tuple[None, Array]:
        x, ids, counts = part
        logits = jnp.where(counts[:, None], x, 0).astype(real) @ weight.T
        logits = logits if bias is None else logits + bias[None]
        return None, cross_entropy(logits, ids, counts, class_weight, formula)[0]

    most = max(
        _AMPLE_LOGITS // len(weight), min(max(ids.size // 4, weight.shape[1]), _AMPLE_ROWS), 1
    )
    chunks = max(-(-ids.size // most), 1)
    step = -(-ids.size // chunks)

    def cut(x: Array) -> Array:
        padding = [(0, chunks * step - len(x))] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(chunks, step, *x.shape[1:])

    parts = cut(hidden.reshape(ids.size, weight.shape[1])), cut(ids), cut(counts)
    losses = jax.lax.scan(chunk, None, parts)[1].ravel()[: ids.size]
    return losses.reshape(targets.shape), shares.reshape(targets.shape)

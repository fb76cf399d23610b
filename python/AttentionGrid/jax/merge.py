"""Joins attention results that were computed over disjoint sets of keys."""

from collections.abc import Sequence

from jax import Array

from .arrays import as_array, widen
from .operator import Operator

_merge = Operator("merge_attention")


def merge_attention(outputs: Sequence[Array], lses: Sequence[Array]) -> tuple[Array, Array]:
    """Joins the results of attention over disjoint sets of keys.

    This is [`merge_attention`][AttentionGrid.merge_attention] for JAX arrays.

    Args:
        outputs: The output `[B, H, N, Dv]` for each set.
        lses: The log-sum-exp `[B, H, N]` for each set, from `attention(..., return_lse=True)`.

    Returns:
        The output and the log-sum-exp of attention over all the keys.

    Examples:
        >>> import jax.numpy as jnp
        >>> x = jnp.ones((1, 2, 8, 4))
        >>> out, lse = ag.jax.attention(x, x, x, return_lse=True)
        >>> ag.jax.merge_attention([out, out], [lse, lse])[0].shape
        (1, 2, 8, 4)
    """
    if len(outputs) != len(lses) or len(outputs) == 0:
        raise ValueError(
            "merge_attention: outputs and lses must have the same positive length, "
            f"got {len(outputs)} and {len(lses)}"
        )
    first = as_array("merge_attention", "outputs", outputs[0])
    tensors = [x for out, lse in zip(outputs, lses, strict=True) for x in (out, widen(lse, first))]
    out, lse = _merge(2, outputs=tensors[0], lses=tensors[1], more=tuple(tensors[2:]))
    return out, lse

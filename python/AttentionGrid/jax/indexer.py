"""The indexer of top-k attention."""

from jax import Array, lax

from .arrays import as_array
from .operator import Operator

_top_keys = Operator("top_keys")


def top_keys(
    q: Array,
    k: Array,
    weights: Array,
    top_k: int,
    *,
    causal: bool = True,
    scale: float | None = None,
    key_mask: Array | None = None,
) -> Array:
    """Finds each query's best keys by the score of DeepSeek-V3.2's indexer.

    This is [`top_keys`][AttentionGrid.top_keys] for JAX arrays. It has no gradient.

    Args:
        q: The queries, `[B, H, Nq, D]`.
        k: The keys that all heads share, `[B, Nk, D]`.
        weights: The weight of each head in a query's score, `[B, H, Nq]`.
        top_k: How many keys to keep.
        causal: Whether to hide the keys after each query.
        scale: The factor of q·k, which is 1 / sqrt(D) by default.
        key_mask: Booleans `[B, Nk]` that are False for hidden keys.

    Returns:
        int32 `[B, Nq, top_k]`, with the best visible keys in rising order and then -1.

    Examples:
        >>> import jax.numpy as jnp
        >>> q, k = jnp.ones((1, 1, 3, 1)), jnp.array([[[1.0], [3.0], [2.0]]])
        >>> ag.jax.top_keys(q, k, jnp.ones((1, 1, 3)), 2).tolist()
        [[[0, -1], [0, 1], [1, 2]]]
    """
    arrays = {"q": q, "k": k, "weights": weights}
    fixed = {name: lax.stop_gradient(as_array("top_keys", name, x)) for name, x in arrays.items()}
    return _top_keys(
        1, "BHND", **fixed, key_mask=key_mask, top_k=top_k, causal=causal, scale=scale
    )[0]

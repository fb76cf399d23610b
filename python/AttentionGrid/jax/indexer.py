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
    """`AttentionGrid.top_keys` on JAX arrays: q [B, H, Nq, D], k [B, Nk, D], weights [B, H, Nq]."""
    arrays = {"q": q, "k": k, "weights": weights}
    fixed = {name: lax.stop_gradient(as_array("top_keys", name, x)) for name, x in arrays.items()}
    return _top_keys(
        1, "BHND", **fixed, key_mask=key_mask, top_k=top_k, causal=causal, scale=scale
    )[0]

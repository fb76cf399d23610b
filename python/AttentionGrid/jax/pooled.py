"""Landmark and hierarchical attention, which reach far keys through summaries."""

from jax import Array

from .arrays import Layout
from .operator import Operator

_landmark = Operator("landmark_attention").called("fused_landmark_attention", scale="sm_scale")
_hierarchical = Operator("hierarchical_attention")


def fused_landmark_attention(
    q: Array,
    k: Array,
    v: Array,
    is_mem: Array | None,
    sm_scale: float | None = None,
    block_size: int = 64,
    *,
    key_mask: Array | None = None,
    top_k: int | None = None,
    layout: Layout = "BHND",
) -> Array:
    """Computes causal attention that reaches each earlier block of keys through its landmark.

    This is [`fused_landmark_attention`][AttentionGrid.fused_landmark_attention] for JAX arrays.

    Args:
        q: The queries, `[B, H, Nq, D]`.
        k: The keys, `[B, Hkv, Nk, D]`, where Hkv divides H.
        v: The values, `[B, Hkv, Nk, Dv]`.
        is_mem: Booleans `[Nk]` or `[B, Nk]` that are True for landmarks. With None, the last of
            every `block_size` keys is one.
        sm_scale: The factor of q·k, which is 1 / sqrt(D) by default.
        block_size: The length of a block with its landmark, when `is_mem` is None.
        key_mask: Booleans `[Nk]` or `[B, Nk]`. Keys where it is False count as removed.
        top_k: How many earlier blocks each query and head reads. By default it reads all.
        layout: With "BNHD", q, k, v and the output are `[B, N, H, D]` and are used in place. The
            other arguments keep their heads first.

    Returns:
        The output, `[B, H, Nq, Dv]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> x = jnp.ones((1, 2, 8, 4))
        >>> ag.jax.fused_landmark_attention(x, x, x, None, block_size=4).shape
        (1, 2, 8, 4)
    """
    options = {"scale": sm_scale, "block_size": block_size, "top_k": top_k}
    return _landmark(1, layout, q=q, k=k, v=v, is_mem=is_mem, key_mask=key_mask, **options)[0]


def hierarchical_attention(
    q: Array,
    k: Array,
    v: Array,
    block_size: int = 16,
    *,
    causal: bool = False,
    key_mask: Array | None = None,
    scale: float | None = None,
    layout: Layout = "BHND",
) -> Array:
    """Computes attention that reads near tokens exactly, and far ones as pooled keys.

    This is [`hierarchical_attention`][AttentionGrid.hierarchical_attention] for JAX arrays.

    Args:
        q: The queries, `[B, H, Nq, D]`. Nq must be Nk unless `causal` is set.
        k: The keys, `[B, Hkv, Nk, D]`, where Hkv divides H.
        v: The values, `[B, Hkv, Nk, Dv]`.
        block_size: Up to twice this many tokens, the result is that of full attention.
        causal: Whether to hide the keys after each query.
        key_mask: Booleans `[B, Nk]` that are False for padding.
        scale: The factor of q·k, which is 1 / sqrt(D) by default.
        layout: With "BNHD", q, k, v and the output are `[B, N, H, D]` and are used in place. The
            other arguments keep their heads first.

    Returns:
        The output, `[B, H, Nq, Dv]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> x = jnp.ones((1, 2, 8, 4))
        >>> ag.jax.hierarchical_attention(x, x, x, block_size=2).shape
        (1, 2, 8, 4)
    """
    options = {"block_size": block_size, "causal": causal, "scale": scale}
    return _hierarchical(1, layout, q=q, k=k, v=v, key_mask=key_mask, **options)[0]

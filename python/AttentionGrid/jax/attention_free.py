"""The Attention Free Transformer."""

from typing import Any

from jax import Array

from .arrays import as_array
from .operator import Operator
from .sharding import explicit_mesh, place, spec_of

_aft, _decode = Operator("aft"), Operator("aft_decode")
_conv = _aft.called("aft_conv")


def aft(
    q: Array,
    k: Array,
    v: Array,
    *,
    bias: Array | None = None,
    band: Array | None = None,
    causal: bool = False,
    key_mask: Array | None = None,
) -> Array:
    """Computes AFT-full with `bias`, AFT-local with `band`, and AFT-simple with neither.

    This is [`aft`][AttentionGrid.aft] for JAX arrays.

    Args:
        q: The queries, `[B, T, C]`.
        k: The keys, `[B, T, C]`.
        v: The values, `[B, T, C]`.
        bias: The position bias of each pair, `[T, T]` or `[B, T, T]`.
        band: The position bias near the diagonal, `[T or 1, 2s - 1]`, or one for each sequence.
        causal: Whether to hide the keys after each query.
        key_mask: Booleans `[B, T]` that are False for padding.

    Returns:
        The output, `[B, T, C]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> x = jnp.ones((1, 8, 4))
        >>> ag.jax.aft(x, x, x, causal=True).shape
        (1, 8, 4)
    """
    return _aft(q=q, k=k, v=v, bias=bias, band=band, causal=causal, key_mask=key_mask)[0]


def aft_conv(
    q: Array,
    k: Array,
    v: Array,
    kernel: Array,
    *,
    causal: bool = False,
    key_mask: Array | None = None,
) -> Array:
    """Computes AFT-conv, whose position bias is a convolution kernel for each head.

    This is [`aft_conv`][AttentionGrid.aft_conv] for JAX arrays.

    Args:
        q: The queries, `[B, T, C]`, or `[B, Y, X, C]` for images.
        k: One key for each head, `[B, T, H]` or `[B, Y, X, H]`, where H divides C.
        v: The values, in the shape of q.
        kernel: The bias of each offset, `[H, taps]` or `[H, taps along Y, taps along X]`.
        causal: Whether to hide the keys after each query. It applies to sequences only.
        key_mask: Booleans `[B, T]` or `[B, Y, X]` that are False for padding.

    Returns:
        The output, in the shape of q.

    Examples:
        >>> import jax.numpy as jnp
        >>> x, k = jnp.ones((1, 8, 4)), jnp.ones((1, 8, 2))
        >>> ag.jax.aft_conv(x, k, x, jnp.zeros((2, 3))).shape
        (1, 8, 4)
    """
    q, kernel = as_array("aft_conv", "q", q), as_array("aft_conv", "kernel", kernel)
    if q.ndim not in (3, 4) or kernel.ndim != q.ndim - 1:
        raise ValueError(
            "aft_conv: q and kernel must be [B, T, C] and [H, taps], or [B, Y, X, C] and "
            f"[H, taps, taps], got {list(q.shape)} and {list(kernel.shape)}"
        )

    def tokens(name: str, x: Any) -> Any:
        if q.ndim == 3 or x is None:
            return x
        x = as_array("aft_conv", name, x)
        if x.shape[1:3] != q.shape[1:3]:
            raise ValueError(
                f"aft_conv: {name} must have the image {list(q.shape[1:3])} of q, "
                f"got shape {list(x.shape)}"
            )
        x = place(x, explicit_mesh(x), spec_of(x)[:1])
        return x.reshape(x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:])

    given = {"q": q, "k": k, "v": v, "key_mask": key_mask}
    rows = {name: tokens(name, x) for name, x in given.items()}
    width = q.shape[2] if q.ndim == 4 else 0
    return _conv(**rows, kernel=kernel, causal=causal, image_width=width)[0].reshape(q.shape)


def aft_decode(
    q: Array,
    k: Array,
    v: Array,
    state: Array | None = None,
    *,
    band: Array | None = None,
    key_mask: Array | None = None,
) -> tuple[Array, Array]:
    """Continues causal AFT-simple or AFT-local by T tokens.

    This is [`aft_decode`][AttentionGrid.aft_decode] for JAX arrays. It has no gradient.

    Args:
        q: The queries, `[B, T, C]`.
        k: The keys, `[B, T, C]`.
        v: The values, `[B, T, C]`.
        state: The state `[B, 2s + 3, C]` from the call before, or None at the start.
        band: The rows of the band that belong to the new tokens.
        key_mask: Booleans `[B, T]` that are False for padding.

    Returns:
        The output `[B, T, C]` and the next state.

    Examples:
        >>> import jax.numpy as jnp
        >>> x = jnp.ones((1, 1, 4))
        >>> out, state = ag.jax.aft_decode(x, x, x)
        >>> ag.jax.aft_decode(x, x, x, state)[0].shape
        (1, 1, 4)
    """
    out, state = _decode(2, q=q, k=k, v=v, state=state, band=band, key_mask=key_mask)
    return out, state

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
    """`AttentionGrid.aft` on JAX arrays [B, T, C]."""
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
    """`AttentionGrid.aft_conv` on JAX arrays [B, T, C] or [B, Y, X, C]."""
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
    """`AttentionGrid.aft_decode` on JAX arrays: (out, the next state). It has no gradient."""
    out, state = _decode(2, q=q, k=k, v=v, state=state, band=band, key_mask=key_mask)
    return out, state

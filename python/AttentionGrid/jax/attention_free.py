"""The Attention Free Transformer."""

from typing import Any

from jax import Array

from .arrays import accumulator_dtype, as_array, widen
from .operator import Operator, Shapes


def _allocate(q: Any, k: Any, v: Any, *others: Any, causal: bool) -> Shapes:
    uniform = not causal and all(weights is None for weights in others[:3])
    stats = (*q.shape[:1], 2, *((1,) if uniform else q.shape[1:2]), *q.shape[2:3])
    return (q.shape, q.dtype), (stats, accumulator_dtype(q))


def _allocate_decode(q: Any, k: Any, v: Any, state: Any, band: Any, key_mask: Any) -> Shapes:
    taps = 1 if band is None or band.ndim == 0 else band.shape[-1]
    return (q.shape, q.dtype), ((*q.shape[:1], taps + 4, *q.shape[2:3]), accumulator_dtype(q))


_aft = Operator(
    "aft",
    _allocate,
    ("q", "k", "v"),
    ("bias", "band", "kernel"),
    ("key_mask",),
    shaping_flags=("causal",),
)
_decode = Operator(
    "aft_decode", _allocate_decode, ("q", "k", "v"), (), ("state", "band", "key_mask"), results=0
)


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
    q = as_array("aft", "q", q)
    tensors = (q, k, v, widen(bias, q), widen(band, q), None, key_mask)
    return _aft(tensors, {"causal": causal, "image_width": 0})[0]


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
        return x.reshape(x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:])

    rows = tokens("q", q), tokens("k", k), tokens("v", v)
    tensors = (*rows, None, None, widen(kernel, q), tokens("key_mask", key_mask))
    options = {"causal": causal, "image_width": q.shape[2] if q.ndim == 4 else 0}
    return _aft(tensors, options)[0].reshape(q.shape)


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
    q = as_array("aft_decode", "q", q)
    out, state = _decode((q, k, v, state, widen(band, q), key_mask), {}, 2)
    return out, state

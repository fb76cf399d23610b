"""A drop-in for `jax.nn.dot_product_attention`."""

from numbers import Integral
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .. import patterns
from .softmax import attend

_OP = "dot_product_attention"


def _with_batch(name: str, x: ArrayLike, like: Array | None = None, *free: int) -> Array:
    """[B, N, H, D], with the dtype of `like` and its sizes on all but the `free` axes."""
    x = jnp.asarray(x)
    if x.ndim not in (3, 4):
        raise ValueError(f"{_OP}: {name} must have 3 or 4 axes, got shape {list(x.shape)}")
    x = x if x.ndim == 4 else x[None]
    if like is None:
        return x
    expected = ["any" if axis in free else size for axis, size in enumerate(like.shape)]
    if any(wanted not in ("any", size) for wanted, size in zip(expected, x.shape, strict=True)):
        raise ValueError(
            f"{_OP}: {name} must have shape [{', '.join(map(str, expected))}], got {list(x.shape)}"
        )
    if x.dtype != like.dtype:
        raise ValueError(f"{_OP}: {name} must be {like.dtype}, got {x.dtype}")
    return x


def _lengths(name: str, lengths: ArrayLike, x: Array) -> Array:
    lengths = jnp.asarray(lengths)
    if lengths.shape != x.shape[:1] or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(
            f"{_OP}: {name} must be integers of shape [{x.shape[0]}], "
            f"got {lengths.dtype} {list(lengths.shape)}"
        )
    return lengths.astype(int).clip(0, x.shape[1])


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | Array | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
) -> Any:
    """Replaces `jax.nn.dot_product_attention`, with the same arguments.

    Query i sits at key i. A query that sees no key gives 0 and a residual of -inf, where JAX
    averages the hidden values.

    Args:
        query: The queries, `[B, Nq, H, D]` or `[Nq, H, D]`.
        key: The keys, `[B, Nk, Hkv, D]` or `[Nk, Hkv, D]`, where Hkv divides H.
        value: The values, with the leading axes of `key`.
        bias: Numbers that broadcast to `[B, H, Nq, Nk]` and are added to the logits.
        mask: Booleans that broadcast to `[B, H, Nq, Nk]`, True for visible pairs.
        scale: The factor of q·k, which is 1 / sqrt(D) by default.
        is_causal: Whether to hide the keys after each query.
        query_seq_lengths: Integers `[B]`, after which the queries are padding.
        key_value_seq_lengths: Integers `[B]`, after which the keys are padding.
        local_window_size: How many keys a query sees on each side, as one number or (left, right).
        implementation: None, "xla" or "cudnn". Each runs this library's kernels.
        return_residual: Whether to return each row's log-sum-exp too, without a gradient.

    Returns:
        The output, with the leading axes of `query`, or the pair of the output and the residual.

    Examples:
        >>> import jax.numpy as jnp
        >>> x = jnp.ones((1, 8, 2, 4))
        >>> ag.jax.dot_product_attention(x, x, x, is_causal=True).shape
        (1, 8, 2, 4)
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(
            f"{_OP}: implementation must be 'xla', 'cudnn' or None, got {implementation!r}"
        )
    q = _with_batch("query", query)
    k = _with_batch("key", key, q, 1, 2)
    v = _with_batch("value", value, k, 3)
    if bias is not None:
        bias = jnp.asarray(bias)
        bias = bias if jnp.issubdtype(bias.dtype, jnp.floating) else bias.astype(jnp.float32)

    pattern = kv_lengths = None
    if local_window_size is not None:
        sizes: Any = local_window_size
        left, right = (sizes, sizes) if isinstance(sizes, Integral) else sizes
        pattern = patterns.window(int(left), int(right))
    if query_seq_lengths is not None:
        lengths = _lengths("query_seq_lengths", query_seq_lengths, q)
        is_real = jnp.arange(q.shape[1])[None, None] < lengths[:, None, None]
        real = patterns.keep(is_real, jnp.ones(k.shape[1], bool))
        pattern = real if pattern is None else pattern & real
    if key_value_seq_lengths is not None:
        kv_lengths = _lengths("key_value_seq_lengths", key_value_seq_lengths, k)

    results = attend(
        *(q, k, v),
        pattern=pattern,
        causal=bool(is_causal),
        top_left=True,
        scale=scale,
        mask=None if mask is None else jnp.asarray(mask),
        bias=bias,
        kv_lengths=kv_lengths,
        return_lse=return_residual,
        layout="BNHD",
    )
    rows = jnp.shape(query)[:-1]
    if not return_residual:
        return results.reshape(*rows, v.shape[-1])
    out, lse = results
    residual = jax.lax.stop_gradient(lse).swapaxes(1, 2).astype(out.dtype)
    return out.reshape(*rows, v.shape[-1]), residual.reshape(rows)

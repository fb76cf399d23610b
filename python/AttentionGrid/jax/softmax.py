"""Softmax attention."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..patterns import Pattern
from .arrays import Layout, accumulator_dtype, as_array, widen
from .operator import Operator, Shapes


def allocate_attention(q: Any, k: Any, v: Any, *_: Any) -> Shapes:
    """The output, the log-sum-exp and the statistics for the backward pass."""
    rows, accumulator = q.shape[:3], accumulator_dtype(q)
    return ((*rows, *v.shape[-1:]), q.dtype), (rows, accumulator), ((*rows, 2), accumulator)


def _allocate_weights(q: Any, k: Any, *_: Any) -> Shapes:
    return (((*q.shape[:3], *k.shape[2:3]), accumulator_dtype(q)),)


_attention = Operator(
    "attention",
    allocate_attention,
    required=("q", "k", "v"),
    learned=("bias", "relative_bias", "sinks"),
    constant=("mask", "kv_lengths", "alibi_slopes", "seed"),
    results=2,
)
_weights = replace(
    _attention,
    name="attention_weights",
    allocate=_allocate_weights,
    required=("q", "k"),
    learned=("v", *_attention.learned),  # It keeps its place, and is None.
    results=1,
)


def attend(
    q: Array,
    k: Array,
    v: Array | None,
    pattern: Pattern | None = None,
    *,
    causal: bool = False,
    top_left: bool = False,
    scale: float | Array | None = None,
    mask: Array | None = None,
    bias: Array | None = None,
    relative_bias: Array | None = None,
    alibi_slopes: Array | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    kv_lengths: Array | None = None,
    dropout: float = 0.0,
    dropout_rng: Array | None = None,
    count: int = 1,
    layout: Layout = "BHND",
    op: Operator = _attention,
) -> Sequence[Array]:
    """The first `count` of (out, lse). `top_left` puts query i at position i."""
    q = as_array(op.name, "q", q)
    if isinstance(scale, jax.core.Tracer):
        if scale.ndim:
            raise ValueError(f"{op.name}: scale must be a scalar, got shape {list(scale.shape)}")
        q, scale = (widen(q, q) * scale).astype(q.dtype), 1.0
    if getattr(bias, "dtype", None) != q.dtype:
        bias = widen(bias, q)
    seed = None
    if dropout_rng is not None:
        seed = jax.random.bits(dropout_rng, (2,), jnp.uint32)
    elif not isinstance(dropout, jax.core.Tracer) and dropout:
        raise ValueError(
            f"{op.name}: dropout_rng must be a key when dropout is {dropout}, got None"
        )
    if pattern is None:
        pattern = Pattern((), ())
    elif not isinstance(pattern, Pattern):
        raise TypeError(
            f"{op.name}: pattern must come from AttentionGrid.patterns, "
            f"got {type(pattern).__name__} (a boolean array goes in mask=)"
        )
    learned = (bias, widen(relative_bias, q), widen(sinks, q))
    constant = (mask, kv_lengths, widen(alibi_slopes, q), seed, *pattern.tensors)
    options = {"pattern": pattern.codes, "causal": causal, "top_left": top_left}
    options |= {"scale": scale, "softcap": softcap, "dropout": dropout}
    return op((q, k, v, *learned, *constant), options, count, layout)


def attention(
    q: Array,
    k: Array,
    v: Array,
    pattern: Pattern | None = None,
    *,
    causal: bool = False,
    scale: float | Array | None = None,
    mask: Array | None = None,
    bias: Array | None = None,
    relative_bias: Array | None = None,
    alibi_slopes: Array | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    kv_lengths: Array | None = None,
    dropout: float = 0.0,
    dropout_rng: Array | None = None,
    return_lse: bool = False,
    layout: Layout = "BHND",
) -> Any:
    """`AttentionGrid.attention` on JAX arrays: the output, or the pair (output, lse).

    Args:
        scale: if it is traced, it multiplies q and gets a gradient.
        dropout_rng: the key of the dropout mask; needed when `dropout` is not 0.
        layout: "BNHD" reads q, k and v and writes the output as [B, N, H, D], with no transpose.
            The other arguments and the lse keep their heads first.
    """
    results = attend(
        *(q, k, v, pattern),
        causal=causal,
        scale=scale,
        mask=mask,
        bias=bias,
        relative_bias=relative_bias,
        alibi_slopes=alibi_slopes,
        softcap=softcap,
        sinks=sinks,
        kv_lengths=kv_lengths,
        dropout=dropout,
        dropout_rng=dropout_rng,
        count=2 if return_lse else 1,
        layout=layout,
    )
    return tuple(results) if return_lse else results[0]


def attention_weights(q: Array, k: Array, pattern: Pattern | None = None, **options: Any) -> Array:
    """The probabilities [B, H, Nq, Nk] that `attention` applies to v.

    The options are those of `attention` from `causal` to `kv_lengths`.
    """
    for name in options.keys() & {"dropout", "dropout_rng", "layout", "count", "op"}:
        raise TypeError(f"attention_weights: got an unexpected keyword argument {name!r}")
    return attend(q, k, None, pattern, **options, op=_weights)[0]

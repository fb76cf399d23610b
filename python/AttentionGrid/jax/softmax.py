"""Softmax attention."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..checks import Precision, precision_code
from ..patterns import Pattern
from .arrays import Items, Layout, as_array, widen
from .operator import Operator

_attention, _weights = Operator("attention"), Operator("attention_weights")


def _scaled(op: str, q: Array, scale: float | Array | None) -> dict[str, Any]:
    """The arguments q and scale. A traced scale multiplies q, and so gets a gradient."""
    if not isinstance(scale, jax.core.Tracer):
        return {"q": q, "scale": scale}
    if scale.ndim:
        raise ValueError(f"{op}: scale must be a scalar, got shape {list(scale.shape)}")
    q = as_array(op, "q", q)
    wide = widen(q, q)
    return {"q": (wide * scale.astype(wide.dtype)).astype(q.dtype), "scale": 1.0}


def attend(
    q: Array,
    k: Array,
    v: Array,
    pattern: Pattern | None = None,
    *,
    scale: float | Array | None = None,
    dropout: float = 0.0,
    dropout_rng: Array | None = None,
    count: int = 1,
    layout: Layout = "BHND",
    **options: Any,
) -> Items:
    """The first `count` of (out, lse). The option `top_left` puts query i at position i."""
    if dropout_rng is not None:
        options["seed"] = jax.random.bits(dropout_rng, (2,), jnp.uint32)
    elif not isinstance(dropout, jax.core.Tracer) and dropout:
        raise ValueError(
            f"attention: dropout_rng must be a key when dropout is {dropout}, got None"
        )
    options |= _scaled("attention", q, scale)
    return _attention(count, layout, k=k, v=v, pattern=pattern, dropout=dropout, **options)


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
    precision: Precision | None = None,
    return_lse: bool = False,
    layout: Layout = "BHND",
) -> Any:
    """`AttentionGrid.attention` on JAX arrays: the output, or the pair (output, lse).

    Args:
        scale: if it is traced, it multiplies q and gets a gradient.
        dropout_rng: the key of the dropout mask; needed when `dropout` is not 0.
        precision: "high" allows fp32 inputs the error of TF32; the default is "highest".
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
        precision=precision_code("attention", "highest" if precision is None else precision),
        count=2 if return_lse else 1,
        layout=layout,
    )
    return tuple(results) if return_lse else results[0]


def attention_weights(q: Array, k: Array, pattern: Pattern | None = None, **options: Any) -> Array:
    """The probabilities [B, H, Nq, Nk] that `attention` applies to v.

    The options are those of `attention` from `causal` to `kv_lengths`.
    """
    options |= _scaled("attention_weights", q, options.get("scale"))
    return _weights(k=k, pattern=pattern, **options)[0]

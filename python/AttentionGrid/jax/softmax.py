"""Softmax attention."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..checks import Precision, precision_code
from ..patterns import Pattern
from .arrays import Layout, as_array, widen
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
    *,
    scale: float | Array | None = None,
    dropout: float = 0.0,
    dropout_rng: Array | None = None,
    precision: Precision | None = None,
    return_lse: bool = False,
    layout: Layout = "BHND",
    **options: Any,
) -> Any:
    """`attention`, with the further option `top_left`, which puts query i at position i."""
    if dropout_rng is not None:
        options["seed"] = jax.random.bits(dropout_rng, (2,), jnp.uint32)
    elif not isinstance(dropout, jax.core.Tracer) and dropout:
        raise ValueError(
            f"attention: dropout_rng must be a key when dropout is {dropout}, got None"
        )
    options |= _scaled("attention", q, scale)
    options["precision"] = precision_code(
        "attention", "highest" if precision is None else precision
    )
    results = _attention(1 + bool(return_lse), layout, k=k, v=v, dropout=dropout, **options)
    return tuple(results) if return_lse else results[0]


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
    """Computes softmax attention of each query over the keys that it sees.

    This is [`attention`][AttentionGrid.attention] for JAX arrays. Query i sits at position i + Nk -
    Nq, and a query that sees nothing gives 0.

    Args:
        q: The queries, `[B, H, Nq, D]`.
        k: The keys, `[B, Hkv, Nk, D]`, where Hkv divides H.
        v: The values, `[B, Hkv, Nk, Dv]`.
        pattern: Which keys each query sees, from `AttentionGrid.patterns`.
        causal: Whether to hide the keys after each query.
        scale: The factor of q·k, which is 1 / sqrt(D) by default. A traced scale multiplies q and
            gets a gradient.
        mask: Booleans that broadcast to `[B, H, Nq, Nk]`, True for visible pairs.
        bias: Numbers that broadcast to `[B, H, Nq, Nk]` and are added to the logits.
        relative_bias: A bias for each clamped offset between key and query, `[H, 2R + 1]`.
        alibi_slopes: The slopes of ALiBi, `[H]` or `[B, H]`.
        softcap: Turns each score s into `softcap * tanh(s / softcap)`, before any bias.
        sinks: One more logit in each row's denominator, `[H]`.
        kv_lengths: Integers `[B]` that replace Nk for each sequence.
        dropout: The probability of dropping a weight after the softmax.
        dropout_rng: The key of the dropout mask, which is needed unless `dropout` is 0.
        precision: "high" allows float32 inputs the error of TF32. The default is "highest".
        return_lse: Whether to return each row's log-sum-exp too, `[B, H, Nq]`.
        layout: With "BNHD", q, k, v and the output are `[B, N, H, D]` and are used in place. The
            other arguments keep their heads first.

    Returns:
        The output `[B, H, Nq, Dv]`, or the pair of the output and the log-sum-exp.

    Examples:
        >>> import jax.numpy as jnp
        >>> x = jnp.ones((1, 2, 8, 4))
        >>> ag.jax.attention(x, x, x, ag.patterns.window(2)).shape
        (1, 2, 8, 4)
    """
    return attend(**locals())


def attention_weights(q: Array, k: Array, pattern: Pattern | None = None, **options: Any) -> Array:
    """Computes the probabilities that `attention` applies to the values.

    This is [`attention_weights`][AttentionGrid.attention_weights] for JAX arrays.

    Args:
        q: The queries, `[B, H, Nq, D]`.
        k: The keys, `[B, Hkv, Nk, D]`, where Hkv divides H.
        pattern: Which keys each query sees, from `AttentionGrid.patterns`.
        **options: Those of [`attention`][AttentionGrid.jax.attention] from `causal` to
            `kv_lengths`.

    Returns:
        `[B, H, Nq, Nk]` in float32, or in float64 for float64 inputs.

    Examples:
        >>> import jax.numpy as jnp
        >>> x = jnp.ones((1, 1, 2, 4))
        >>> ag.jax.attention_weights(x, x, causal=True)[0, 0].tolist()
        [[1.0, 0.0], [0.5, 0.5]]
    """
    options |= _scaled("attention_weights", q, options.get("scale"))
    return _weights(k=k, pattern=pattern, **options)[0]

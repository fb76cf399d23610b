"""Linear attention, and the short convolution that its layers apply first."""

from typing import Any

from jax import Array

from ..checks import check_switch, is_silu
from .arrays import Layout
from .operator import Operator

_linear = Operator("linear_attention").called("linear_attention", channel_decay="decay")
_convolution = Operator("causal_conv1d")


def linear_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    decay: Array | None = None,
    beta: Array | None = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    state: Array | None = None,
    return_state: bool = False,
    key_mask: Array | None = None,
    offsets: Array | None = None,
    layout: Layout = "BHND",
) -> Any:
    """`AttentionGrid.linear_attention` on JAX arrays: the output, or the pair (output, state).

    Args:
        layout: "BNHD" reads q, k and v and writes the output as [B, N, H, D], with no transpose.
            The other arguments keep their heads first.
    """
    results = _linear(
        1 + check_switch("linear_attention", "return_state", return_state),
        layout,
        q=q,
        k=k,
        v=v,
        beta=beta,
        state=state,
        key_mask=key_mask,
        offsets=offsets,
        scale=scale,
        normalize_qk=normalize_qk,
        **{"channel_decay" if getattr(decay, "ndim", 0) == 4 else "decay": decay},
    )
    return tuple(results) if return_state else results[0]


def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    state: Array | None = None,
    return_state: bool = False,
    key_mask: Array | None = None,
    offsets: Array | None = None,
) -> Any:
    """`AttentionGrid.causal_conv1d` on JAX arrays: the output, or the pair (output, state)."""
    results = _convolution(
        1 + check_switch("causal_conv1d", "return_state", return_state),
        x=x,
        weight=weight,
        bias=bias,
        state=state,
        key_mask=key_mask,
        offsets=offsets,
        silu=is_silu("causal_conv1d", activation),
    )
    return tuple(results) if return_state else results[0]

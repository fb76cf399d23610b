"""Linear attention, and the short convolution that its layers apply first."""

from typing import Any

from jax import Array

from ..checks import check_switch, is_silu
from .arrays import Layout
from .operator import Operator

_linear = Operator("linear_attention").called("linear_attention", channel_decay="decay")
_convolution = Operator("causal_conv1d")


def _run(op: Operator, return_state: bool, layout: Layout = "BHND", **arguments: Any) -> Any:
    results = op(1 + check_switch(op.caller, "return_state", return_state), layout, **arguments)
    return tuple(results) if return_state else results[0]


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
    """Runs the recurrence of Gated DeltaNet, KDA, GLA, RetNet and Mamba-2.

    This is [`linear_attention`][AttentionGrid.linear_attention] for JAX arrays.

    Args:
        q: The queries, `[B, Hqk, N, D]`, where Hqk divides H.
        k: The keys, `[B, Hqk, N, D]`.
        v: The values, `[B, H, N, Dv]`.
        decay: The logarithm of the decay, `[B, H, N]`, or `[B, H, N, D]` for each key channel.
        beta: The step of the delta rule, `[B, H, N]`. Without it, each token only adds to the
            state.
        scale: The factor of the output, which is 1 / sqrt(D) by default.
        normalize_qk: Whether to scale q and k to unit length first.
        state: The state before the first token, `[sequences, H, D, Dv]`. It is 0 by default.
        return_state: Whether to return the state after the last token too.
        key_mask: Booleans `[B, N]`. A token that is False leaves the state as it is, and gives 0.
        offsets: Integers `[S + 1]` that cut each row into S sequences, each with its own state.
        layout: With "BNHD", q, k, v and the output are `[B, N, H, D]` and are used in place. The
            other arguments keep their heads first.

    Returns:
        The output `[B, H, N, Dv]`, or the pair of the output and the state.

    Examples:
        >>> import jax.numpy as jnp
        >>> x = jnp.ones((1, 2, 8, 4))
        >>> out, state = ag.jax.linear_attention(x, x, x, return_state=True)
        >>> out.shape, state.shape
        ((1, 2, 8, 4), (1, 2, 4, 4))
    """
    arguments = dict(locals())
    if getattr(decay, "ndim", 0) == 4:
        arguments["channel_decay"] = arguments.pop("decay")
    return _run(_linear, **arguments)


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
    """Convolves each channel over the current token and the W - 1 tokens before it.

    This is [`causal_conv1d`][AttentionGrid.causal_conv1d] for JAX arrays.

    Args:
        x: The input, `[B, N, C]`.
        weight: The taps, `[C, W]` with W up to 16. The last one is on the current token.
        bias: A number to add to each channel, `[C]`.
        activation: None or "silu".
        state: The tokens before the first, `[sequences, W - 1, C]`. They are 0 by default.
        return_state: Whether to return the last W - 1 tokens too, as the next call's `state`.
        key_mask: Booleans `[B, N]`. A token that is False is passed over, and gives 0.
        offsets: Integers `[S + 1]` that cut each row into S sequences, each with its own state.

    Returns:
        The output `[B, N, C]`, or the pair of the output and the state.

    Examples:
        >>> import jax.numpy as jnp
        >>> ag.jax.causal_conv1d(jnp.ones((1, 3, 1)), jnp.array([[10.0, 1.0]])).ravel().tolist()
        [1.0, 11.0, 11.0]
    """
    arguments = dict(locals())
    arguments["silu"] = is_silu("causal_conv1d", arguments.pop("activation"))
    return _run(_convolution, **arguments)

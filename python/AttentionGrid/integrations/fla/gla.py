"""Gated linear attention, which has no delta rule."""

from typing import Any

from torch import Tensor

from .call import Call, Result


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    return_intermediate_states: bool = False,
) -> Result:
    """GLA. The log decay `g` is [B, T, H, K]."""
    call = Call("chunk_gla", locals())
    return call.run(call.gate("g", per_channel=True))


def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """The log decay is `g` [B, T, H], or `g_gamma` [H] for all tokens, or 0."""
    call = Call("chunk_simple_gla", locals())
    if g_gamma is None:
        return call.run(call.gate("g"))
    if g is not None:
        call.refuse("g and g_gamma must be given one at a time, got both")
    return call.run(call.by_head("g_gamma", v.shape[2]).expand(v.shape[:3]))

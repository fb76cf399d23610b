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
    """Computes gated linear attention, which has a decay for each key channel.

    Args:
        q: The queries, `[B, T, H, K]`.
        k: The keys, `[B, T, H, K]`.
        v: The values, `[B, T, HV, V]`, where H divides HV.
        g: The logarithm of the decay of each key channel, `[B, T, HV, K]`.
        scale: As in
            [`chunk_gated_delta_rule`][AttentionGrid.integrations.fla.chunk_gated_delta_rule].
        initial_state: As in `chunk_gated_delta_rule`.
        output_final_state: As in `chunk_gated_delta_rule`.
        state_v_first: As in `chunk_gated_delta_rule`.
        cu_seqlens: As in `chunk_gated_delta_rule`.
        cu_seqlens_cpu: Repeats `cu_seqlens`, and is not read.
        return_intermediate_states: Must be False.

    Returns:
        The output `[B, T, HV, V]`, and the final state `[N, HV, K, V]` or None.

    Examples:
        >>> from AttentionGrid.integrations.fla import chunk_gla
        >>> q, k, v = torch.randn(3, 1, 10, 2, 8)
        >>> out, state = chunk_gla(q, k, v, -torch.rand(1, 10, 2, 8), output_final_state=True)
        >>> out.shape, state.shape
        (torch.Size([1, 10, 2, 8]), torch.Size([1, 2, 8, 8]))
    """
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
    """Computes linear attention with a decay for each head, as in RetNet and Mamba-2.

    Args:
        q: The queries, `[B, T, H, K]`.
        k: The keys, `[B, T, H, K]`.
        v: The values, `[B, T, HV, V]`, where H divides HV.
        g: The logarithm of the decay of each head, `[B, T, HV]`. None means no decay.
        g_gamma: One such logarithm for all the tokens, `[HV]`, in place of `g`.
        scale: As in
            [`chunk_gated_delta_rule`][AttentionGrid.integrations.fla.chunk_gated_delta_rule].
        initial_state: As in `chunk_gated_delta_rule`.
        output_final_state: As in `chunk_gated_delta_rule`.
        state_v_first: As in `chunk_gated_delta_rule`.
        cu_seqlens: As in `chunk_gated_delta_rule`.
        cu_seqlens_cpu: Repeats `cu_seqlens`, and is not read.
        **kwargs: Tuning options such as `chunk_size`, and `transpose_state_layout`, which is
            another name for `state_v_first`.

    Returns:
        The output `[B, T, HV, V]`, and the final state `[N, HV, K, V]` or None.

    Examples:
        >>> from AttentionGrid.integrations.fla import chunk_simple_gla
        >>> q, k, v = torch.randn(3, 1, 10, 2, 8)
        >>> out, state = chunk_simple_gla(q, k, v, -torch.rand(1, 10, 2), output_final_state=True)
        >>> out.shape, state.shape
        (torch.Size([1, 10, 2, 8]), torch.Size([1, 2, 8, 8]))
    """
    call = Call("chunk_simple_gla", locals())
    if g_gamma is None:
        return call.run(call.gate("g"))
    if g is not None:
        call.refuse("g and g_gamma must be given one at a time, got both")
    return call.run(call.by_head("g_gamma", v.shape[2]).expand(v.shape[:3]))

"""The delta rule, with a decay for each head or for each channel."""

from typing import Any

from torch import Tensor

from .call import Call, Result


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Result:
    """Computes the gated delta rule of Gated DeltaNet.

    [`linear_attention`][AttentionGrid.linear_attention] gives the recurrence.

    Args:
        q: The queries, `[B, T, H, K]`.
        k: The keys, `[B, T, H, K]`.
        v: The values, `[B, T, HV, V]`, where H divides HV.
        g: The logarithm of the decay of each head, `[B, T, HV]`.
        beta: The strength with which each token is written, `[B, T, HV]`.
        scale: The factor of the output. None means `K ** -0.5`.
        initial_state: The state before the first token, `[N, HV, K, V]` for N sequences. None means
            zeros.
        output_final_state: Whether to return the state after the last token.
        use_qk_l2norm_in_kernel: Whether to normalise q and k to unit length first.
        use_beta_sigmoid_in_kernel: Whether to apply a sigmoid to `beta` first.
        allow_neg_eigval: Whether to double that sigmoid. It needs `use_beta_sigmoid_in_kernel`.
        state_v_first: Whether both states are laid out as `[N, HV, V, K]`.
        cu_seqlens: `[N + 1]` offsets that pack N sequences into a batch of one row.
        cu_seqlens_cpu: Repeats `cu_seqlens`, and is not read.
        chunk_indices: Tunes the original kernels, and has no effect.
        cp_context: Must be None.
        return_intermediate_states: Must be False.
        disable_recompute: Tunes the original kernels, and has no effect.
        use_graph: Tunes the original kernels, and has no effect.
        max_num_seqs: Tunes the original kernels, and has no effect.
        **kwargs: Tuning options such as `chunk_size`, and `transpose_state_layout`, which is
            another name for `state_v_first`. It also takes `use_gate_in_kernel`, `A_log` and
            `dt_bias`, as `fused_recurrent_gated_delta_rule` does.

    Returns:
        The output `[B, T, HV, V]`, and the final state `[N, HV, K, V]` or None.

    Raises:
        NotImplementedError: If an option asks for something that these kernels lack.

    Examples:
        >>> from AttentionGrid.integrations.fla import chunk_gated_delta_rule
        >>> q, k, v = torch.randn(3, 1, 10, 2, 8)
        >>> g, beta = -torch.rand(1, 10, 2), torch.rand(1, 10, 2)
        >>> out, state = chunk_gated_delta_rule(q, k, v, g, beta=beta, output_final_state=True)
        >>> out.shape, state.shape
        (torch.Size([1, 10, 2, 8]), torch.Size([1, 2, 8, 8]))
    """
    call = Call("chunk_gated_delta_rule", locals(), ("use_gate_in_kernel", "A_log", "dt_bias"))
    return call.run(call.decay(per_channel=False), call.beta())


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """Computes the gated delta rule, with an optional decay for each key channel.

    It runs the same kernels as the chunked function, and has gradients too.

    Args:
        q: The queries, `[B, T, H, K]`.
        k: The keys, `[B, T, H, K]`.
        v: The values, `[B, T, HV, V]`, where H divides HV.
        g: The logarithm of the decay of each head, `[B, T, HV]`. None means no decay.
        gk: The logarithm of the decay of each key channel, `[B, T, HV, K]`. It is added to `g`.
        gv: Must be None.
        beta: The strength with which each token is written, `[B, T, HV]`. None means 1.
        scale: As in
            [`chunk_gated_delta_rule`][AttentionGrid.integrations.fla.chunk_gated_delta_rule].
        initial_state: As in `chunk_gated_delta_rule`.
        output_final_state: As in `chunk_gated_delta_rule`.
        use_qk_l2norm_in_kernel: As in `chunk_gated_delta_rule`.
        use_gate_in_kernel: Whether `g` is raw, so that the logarithm of the decay is
            `-exp(A_log) * softplus(g + dt_bias)`.
        A_log: The logarithm of the rate of each head, `[HV]`. It needs `use_gate_in_kernel`.
        dt_bias: The bias of `g`, `[HV]`. It needs `use_gate_in_kernel`.
        use_beta_sigmoid_in_kernel: As in `chunk_gated_delta_rule`.
        allow_neg_eigval: As in `chunk_gated_delta_rule`.
        state_v_first: As in `chunk_gated_delta_rule`.
        cu_seqlens: As in `chunk_gated_delta_rule`.
        **kwargs: Tuning options such as `chunk_size`, and `transpose_state_layout`, which is
            another name for `state_v_first`.

    Returns:
        The output `[B, T, HV, V]`, and the final state `[N, HV, K, V]` or None.

    Examples:
        >>> from AttentionGrid.integrations.fla import fused_recurrent_gated_delta_rule
        >>> q, k, v = torch.randn(3, 1, 10, 2, 8)
        >>> g, beta = -torch.rand(1, 10, 2), torch.rand(1, 10, 2)
        >>> out, state = fused_recurrent_gated_delta_rule(q, k, v, g, beta=beta)
        >>> out.shape, state
        (torch.Size([1, 10, 2, 8]), None)
    """
    call = Call("fused_recurrent_gated_delta_rule", locals())
    decay, by_channel = call.decay(per_channel=False), call.gate("gk", per_channel=True)
    if by_channel is not None:
        decay = by_channel if decay is None else by_channel + decay[..., None]
    return call.run(decay, call.beta())


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: Any = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Result:
    """Computes Kimi Delta Attention, the delta rule with a decay for each key channel.

    Args:
        q: The queries, `[B, T, H, K]`.
        k: The keys, `[B, T, H, K]`.
        v: The values, `[B, T, HV, V]`, where H divides HV.
        g: The logarithm of the decay of each key channel, `[B, T, HV, K]`.
        beta: The strength with which each token is written, `[B, T, HV]`.
        scale: As in
            [`chunk_gated_delta_rule`][AttentionGrid.integrations.fla.chunk_gated_delta_rule].
        initial_state: As in `chunk_gated_delta_rule`.
        output_final_state: As in `chunk_gated_delta_rule`.
        use_qk_l2norm_in_kernel: As in `chunk_gated_delta_rule`.
        use_gate_in_kernel: Whether `g` is raw, so that the logarithm of the decay is
            `-exp(A_log) * softplus(g + dt_bias)`.
        use_beta_sigmoid_in_kernel: As in `chunk_gated_delta_rule`.
        allow_neg_eigval: As in `chunk_gated_delta_rule`.
        safe_gate: Tunes the original kernels, and has no effect.
        lower_bound: With `use_gate_in_kernel`, makes that logarithm
            `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))` instead.
        disable_recompute: Tunes the original kernels, and has no effect.
        return_intermediate_states: Must be False.
        state_v_first: As in `chunk_gated_delta_rule`.
        cu_seqlens: As in `chunk_gated_delta_rule`.
        cu_seqlens_cpu: Repeats `cu_seqlens`, and is not read.
        cp_context: Must be None.
        use_graph: Tunes the original kernels, and has no effect.
        max_num_seqs: Tunes the original kernels, and has no effect.
        **kwargs: Tuning options such as `chunk_size`, and `transpose_state_layout`, which is
            another name for `state_v_first`. It also takes `A_log` and `dt_bias`, as
            `fused_recurrent_kda` does.

    Returns:
        The output `[B, T, HV, V]`, and the final state `[N, HV, K, V]` or None.

    Examples:
        >>> from AttentionGrid.integrations.fla import chunk_kda
        >>> q, k, v = torch.randn(3, 1, 10, 2, 8)
        >>> g, beta = -torch.rand(1, 10, 2, 8), torch.rand(1, 10, 2)
        >>> out, state = chunk_kda(q, k, v, g, beta=beta, output_final_state=True)
        >>> out.shape, state.shape
        (torch.Size([1, 10, 2, 8]), torch.Size([1, 2, 8, 8]))
    """
    call = Call("chunk_kda", locals(), ("A_log", "dt_bias"))
    return call.run(call.decay(per_channel=True), call.beta())


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """Computes the same as `chunk_kda`, on the same kernels, and has gradients too.

    Args:
        q: The queries, `[B, T, H, K]`.
        k: The keys, `[B, T, H, K]`.
        v: The values, `[B, T, HV, V]`, where H divides HV.
        g: The logarithm of the decay of each key channel, `[B, T, HV, K]`.
        beta: The strength with which each token is written, `[B, T, HV]`.
        A_log: The logarithm of the rate of each head, `[HV]`. It needs `use_gate_in_kernel`.
        dt_bias: The bias of `g`, with `HV * K` entries. It needs `use_gate_in_kernel`.
        scale: As in
            [`chunk_gated_delta_rule`][AttentionGrid.integrations.fla.chunk_gated_delta_rule].
        initial_state: As in `chunk_gated_delta_rule`.
        output_final_state: As in `chunk_gated_delta_rule`.
        use_qk_l2norm_in_kernel: As in `chunk_gated_delta_rule`.
        use_gate_in_kernel: Whether `g` is raw, so that the logarithm of the decay is
            `-exp(A_log) * softplus(g + dt_bias)`.
        use_beta_sigmoid_in_kernel: As in `chunk_gated_delta_rule`.
        allow_neg_eigval: As in `chunk_gated_delta_rule`.
        lower_bound: With `use_gate_in_kernel`, makes that logarithm
            `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))` instead.
        state_v_first: As in `chunk_gated_delta_rule`.
        cu_seqlens: As in `chunk_gated_delta_rule`.
        **kwargs: Tuning options such as `chunk_size`, and `transpose_state_layout`, which is
            another name for `state_v_first`.

    Returns:
        The output `[B, T, HV, V]`, and the final state `[N, HV, K, V]` or None.

    Examples:
        >>> from AttentionGrid.integrations.fla import fused_recurrent_kda
        >>> q, k, v = torch.randn(3, 1, 10, 2, 8)
        >>> g, beta = -torch.rand(1, 10, 2, 8), torch.rand(1, 10, 2)
        >>> out, state = fused_recurrent_kda(q, k, v, g, beta=beta, output_final_state=True)
        >>> out.shape, state.shape
        (torch.Size([1, 10, 2, 8]), torch.Size([1, 2, 8, 8]))
    """
    call = Call("fused_recurrent_kda", locals())
    return call.run(call.decay(per_channel=True), call.beta())

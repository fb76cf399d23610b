"""flash-attn's functions for sequences of one length."""

from collections.abc import Sequence

from torch import Tensor

from .conventions import Result, attend, band, check_axes, check_deterministic, logits


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Computes attention over a batch of sequences of one length.

    The last query sits at the last key, so query i has the position `i + Nk - Nq`. A query that
    sees no key gives 0.

    Args:
        q: The queries, `[B, Nq, H, D]`.
        k: The keys, `[B, Nk, Hkv, D]`, where Hkv divides H.
        v: The values, `[B, Nk, Hkv, D]`.
        dropout_p: The probability of dropping an attention weight.
        softmax_scale: The factor of the scores. None means `D ** -0.5`.
        causal: Whether each query sees only the keys up to its own position.
        window_size: How many keys a query sees before and after its own position. -1 is no bound.
        softcap: If positive, each score becomes `softcap * tanh(score / softcap)`.
        alibi_slopes: The slopes of ALiBi, `[H]` or `[B, H]`.
        deterministic: Whether the gradients must repeat bit for bit, as they always do on the CPU.
            On CUDA this needs `torch.use_deterministic_algorithms(True)`.
        return_attn_probs: Whether to return the log-sum-exp too. The probabilities are never
            returned.

    Returns:
        The output `[B, Nq, H, D]`. With `return_attn_probs`, a tuple of the output, the log-sum-exp
        `[B, H, Nq]` and None.

    Examples:
        >>> from AttentionGrid.integrations.flash_attn import flash_attn_func
        >>> q, k, v = torch.randn(3, 2, 10, 4, 16)
        >>> flash_attn_func(q, k, v, causal=True, window_size=(3, 0)).shape
        torch.Size([2, 10, 4, 16])
    """
    op = "flash_attn_func"
    check_axes(op, "B, N, H, D", q=q, k=k, v=v)
    check_deterministic(op, deterministic, q)
    pattern = band(op, causal, window_size)
    options = logits(softmax_scale, softcap, alibi_slopes)
    out, lse = attend(q, k, v, pattern, return_attn_probs, dropout=dropout_p, **options)
    return out.contiguous() if lse is None else (out.contiguous(), lse, None)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Computes attention from keys and values that are stacked in one tensor.

    Args:
        q: The queries, `[B, Nq, H, D]`.
        kv: The keys and the values, `[B, Nk, 2, Hkv, D]`.
        dropout_p: As in [`flash_attn_func`][AttentionGrid.integrations.flash_attn.flash_attn_func].
        softmax_scale: As in `flash_attn_func`.
        causal: As in `flash_attn_func`.
        window_size: As in `flash_attn_func`.
        softcap: As in `flash_attn_func`.
        alibi_slopes: As in `flash_attn_func`.
        deterministic: As in `flash_attn_func`.
        return_attn_probs: As in `flash_attn_func`.

    Returns:
        The output `[B, Nq, H, D]`. With `return_attn_probs`, a tuple of the output, the log-sum-exp
        `[B, H, Nq]` and None.

    Examples:
        >>> from AttentionGrid.integrations.flash_attn import flash_attn_kvpacked_func
        >>> q, kv = torch.randn(2, 5, 4, 16), torch.randn(2, 10, 2, 1, 16)
        >>> flash_attn_kvpacked_func(q, kv).shape
        torch.Size([2, 5, 4, 16])
    """
    check_axes("flash_attn_kvpacked_func", "B, N, 2, H, D", kv=kv)
    k, v = kv.unbind(2)
    return flash_attn_func(
        q,
        k,
        v,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Computes self-attention from queries, keys and values that are stacked in one tensor.

    Args:
        qkv: The queries, the keys and the values, `[B, N, 3, H, D]`.
        dropout_p: As in [`flash_attn_func`][AttentionGrid.integrations.flash_attn.flash_attn_func].
        softmax_scale: As in `flash_attn_func`.
        causal: As in `flash_attn_func`.
        window_size: As in `flash_attn_func`.
        softcap: As in `flash_attn_func`.
        alibi_slopes: As in `flash_attn_func`.
        deterministic: As in `flash_attn_func`.
        return_attn_probs: As in `flash_attn_func`.

    Returns:
        The output `[B, N, H, D]`. With `return_attn_probs`, a tuple of the output, the log-sum-exp
        `[B, H, N]` and None.

    Examples:
        >>> from AttentionGrid.integrations.flash_attn import flash_attn_qkvpacked_func
        >>> flash_attn_qkvpacked_func(torch.randn(2, 10, 3, 4, 16), causal=True).shape
        torch.Size([2, 10, 4, 16])
    """
    check_axes("flash_attn_qkvpacked_func", "B, N, 3, H, D", qkv=qkv)
    q, k, v = qkv.unbind(2)
    return flash_attn_func(
        q,
        k,
        v,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )

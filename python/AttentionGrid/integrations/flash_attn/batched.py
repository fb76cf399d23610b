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
    """Attention of q [B, Nq, H, D] over k and v [B, Nk, Hkv, D]. Query i sits at i + Nk - Nq.

    Args:
        window_size: how many keys a query sees before and after its own; -1 is no bound.
        softcap: 0 is none.
        alibi_slopes: [H] or [B, H].
        return_attn_probs: returns (output, log-sum-exp [B, H, Nq], None).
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
    """`flash_attn_func` for kv [B, Nk, 2, Hkv, D]."""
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
    """`flash_attn_func` for qkv [B, N, 3, H, D]."""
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

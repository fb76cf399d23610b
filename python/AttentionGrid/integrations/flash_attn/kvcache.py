"""flash-attn's step of decoding from a cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import patterns
from ...ops.paged import paged_attention
from ...ops.rotary import rotary_embedding
from .conventions import Result, band, check_axes, check_integers, logits

_OP = "flash_attn_with_kvcache"


def _read_angles(
    cos: Tensor | None, sin: Tensor | None, capacity: int, head_dim: int
) -> list[Tensor]:
    if cos is None or sin is None:
        raise ValueError(f"{_OP}: rotary_cos and rotary_sin must both be given, got one")
    check_axes(_OP, "positions, rotary_dim / 2", rotary_cos=cos, rotary_sin=sin)
    if cos.shape != sin.shape or len(cos) < capacity or 2 * cos.shape[1] > head_dim:
        raise ValueError(
            f"{_OP}: rotary_cos and rotary_sin must have one shape, with at least {capacity} rows "
            f"and at most {head_dim // 2} columns, got {list(cos.shape)} and {list(sin.shape)}"
        )
    return [cos, sin]


def _rotate(x: Tensor, angles: list[Tensor], positions: Tensor, interleaved: bool) -> Tensor:
    """Turns x [B, N, H, D] at positions [B, N or 1]. One out of range is the cache's to refuse."""
    rows = positions.clamp(0, len(angles[0]) - 1).expand(x.shape[:2])
    cos, sin = (y if y.dtype is x.dtype else y.float() for y in angles)
    x = rotary_embedding(x.transpose(1, 2), rows, interleaved=interleaved, tables=(cos, sin))
    return x.transpose(1, 2)


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Result:
    """Writes new keys and values into a cache, and attends to all that it holds.

    The cache changes in place, and `cache_seqlens` stays as it is. The result has no gradient.

    Args:
        q: The queries, `[B, Nq, H, D]`.
        k_cache: The cached keys, `[rows, capacity, Hkv, D]`, or with `block_table` pages
            `[P, S, Hkv, D]`.
        v_cache: The cached values, in the same layout.
        k: New keys `[B, n, Hkv, D]`, which are written from `cache_seqlens` on.
        v: New values, in the same layout.
        rotary_cos: Cosines `[positions, rotary_dim / 2]` for at least the capacity. They rotate `k`
            and `q` at their slots. Unless the call is causal or has a window, every query is
            rotated as the first is.
        rotary_sin: The sines, in the same shape.
        cache_seqlens: How many slots are filled before this call, left padding included: one
            integer or `[B]`. None means all of them.
        cache_batch_idx: The row of the cache that holds each sequence, `[B]`.
        cache_leftpad: The slot at which each sequence starts, `[B]`.
        block_table: The pages of each sequence, `[B, M]`.
        softmax_scale: As in
            [`flash_attn_func`][AttentionGrid.integrations.flash_attn.flash_attn_func].
        causal: As in `flash_attn_func`.
        window_size: As in `flash_attn_func`.
        softcap: As in `flash_attn_func`.
        rotary_interleaved: Whether neighbouring channels form the rotated pairs. Otherwise the two
            halves do.
        alibi_slopes: As in `flash_attn_func`.
        num_splits: Has no effect, since the split of the keys follows from the shapes.
        return_softmax_lse: Whether to return the log-sum-exp too.

    Returns:
        The output `[B, Nq, H, D]`. With `return_softmax_lse`, a tuple of the output and the
        log-sum-exp `[B, H, Nq]`.

    Examples:
        >>> from AttentionGrid.integrations.flash_attn import flash_attn_with_kvcache
        >>> k_cache, v_cache = torch.zeros(2, 1, 32, 4, 16)
        >>> q, k, v = torch.randn(3, 1, 1, 4, 16)
        >>> flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=5).shape
        torch.Size([1, 1, 4, 16])
        >>> torch.equal(k_cache[:, 5:6], k)
        True
    """
    new = {} if k is None and v is None else {"k": k, "v": v}
    check_axes(_OP, "B, N, H, D", q=q, k_cache=k_cache, v_cache=v_cache, **new)  # type: ignore[arg-type]
    if isinstance(cache_seqlens, int):
        cache_seqlens = torch.full((len(q),), cache_seqlens, device=q.device)
    per_sequence = {
        "cache_seqlens": cache_seqlens,
        "cache_batch_idx": cache_batch_idx,
        "cache_leftpad": cache_leftpad,
    }
    check_integers(_OP, str(len(q)), **{n: x for n, x in per_sequence.items() if x is not None})
    table, capacity = block_table, k_cache.shape[1]
    if block_table is not None:
        check_integers(_OP, "B, M", block_table=block_table)
        capacity *= block_table.shape[1]
        if cache_batch_idx is not None:
            raise ValueError(f"{_OP}: cache_batch_idx must be None with a block_table, got both")
    elif cache_batch_idx is not None:
        table = cache_batch_idx[:, None]  # Each row of the cache is one long page.

    lengths = cache_seqlens
    rotates = rotary_cos is not None or rotary_sin is not None
    if k is not None and v is not None:
        if cache_seqlens is None:
            raise ValueError(f"{_OP}: cache_seqlens must say where k and v go, got None")
        lengths = cache_seqlens + k.shape[1]
        if rotates:
            angles = _read_angles(rotary_cos, rotary_sin, capacity, min(q.shape[3], k.shape[3]))
            steps = torch.arange(max(q.shape[1], k.shape[1]), device=q.device)
            positions = cache_seqlens[:, None] + steps
            in_order = causal or max(window_size) >= 0
            q = _rotate(
                q, angles, positions[:, : q.shape[1] if in_order else 1], rotary_interleaved
            )
            k = _rotate(k, angles, positions[:, : k.shape[1]], rotary_interleaved)
        k, v = k.transpose(1, 2), v.transpose(1, 2)
    elif rotates:
        raise ValueError(f"{_OP}: rotary_cos and rotary_sin must come with k and v, got neither")

    pattern = band(_OP, causal, window_size)
    if cache_leftpad is not None:
        first = cache_leftpad[:, None, None].expand(-1, 1, q.shape[1])
        pattern &= patterns.intervals(first, torch.full_like(first, capacity))
    q, k_cache, v_cache = (x.transpose(1, 2) for x in (q, k_cache, v_cache))
    options = logits(softmax_scale, softcap, alibi_slopes)
    out, lse = paged_attention(
        q, k_cache, v_cache, table, lengths, pattern, new_k=k, new_v=v, **options
    )
    out = out.transpose(1, 2).contiguous()
    return (out, lse) if return_softmax_lse else out

"""Dynamic sparse attention among tokens that `compact` or `sort_bucketed_attention` has moved."""

from functools import partial

from torch import Tensor

from .. import patterns
from ..patterns import Pattern
from .attention import attention_op
from .checks import require_flags
from .dynamic_sparse import (
    EARLIER,
    LATER,
    attend_tokens,
    checked_labels,
    for_each_query_head,
    heads_first,
    per_head,
)
from .labels import as_ids, check_labels
from .merge import merge_attention
from .tokens import gather_op, gather_tokens, merge_positions

_NAMES = ("qk_sparse_attention_kernel", "hash_sparse_attention_kernel")
_ATTENTION = {name: attention_op.called(name, scale="sm_scale") for name in _NAMES}
_GATHER = {name: gather_op.called(name, x="each of q, k and v") for name in _NAMES}


def qk_sparse_attention_kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sm_scale: float | None = None,
    *,
    q_idx: Tensor | None = None,
    k_idx: Tensor | None = None,
    causal: bool = True,
    allow_self: bool = True,
) -> Tensor:
    """Computes attention among tokens that [`compact`][AttentionGrid.compact] has already moved.

    [`qk_sparse_attention`][AttentionGrid.qk_sparse_attention] does all the steps in one call.

    Args:
        q: The queries, `[B, Nq, H, D]`. Note that the tokens come before the heads.
        k: The keys, `[B, Nk, Hkv, D]`.
        v: The values, `[B, Nk, Hkv, Dv]`.
        sm_scale: The factor of q·k. The default is `1 / sqrt(D)`.
        q_idx: The original position of each query, `[B, Nq, H]`. A negative one marks padding.
        k_idx: That of each key, `[B, Nk, Hkv]`. Without both, no position hides a key, and `causal`
            and `allow_self` have nothing to act on.
        causal: Whether a query sees only the keys up to its original position.
        allow_self: Whether a query sees the key at its own position.

    Returns:
        The output `[B, Nq, H, Dv]`.

    Examples:
        >>> x, keep = torch.randn(1, 4, 1, 16), torch.tensor([1, 0, 1, 1]).view(1, 4, 1)
        >>> kept, index, counts = ag.compact(x, keep)
        >>> index = ag.pad_index(index, counts)
        >>> ag.qk_sparse_attention_kernel(kept, kept, kept, q_idx=index, k_idx=index).shape
        torch.Size([1, 3, 1, 16])
    """
    op = "qk_sparse_attention_kernel"
    return _reordered(op, q, k, v, q_idx, k_idx, None, sm_scale, causal, allow_self)


def hash_sparse_attention_kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sm_scale: float | None = None,
    *,
    q_idx: Tensor | None = None,
    k_idx: Tensor | None = None,
    q_hash: Tensor | None = None,
    k_hash: Tensor | None = None,
    causal: bool = True,
    allow_self: bool = True,
) -> Tensor:
    """Computes attention within buckets, among tokens that have already been sorted.

    [`sort_bucketed_attention`][AttentionGrid.sort_bucketed_attention] gives the tokens, their
    buckets and their positions. [`hash_sparse_attention`][AttentionGrid.hash_sparse_attention] does
    all the steps in one call.

    Args:
        q: The queries, `[B, Nq, H, D]`. Note that the tokens come before the heads.
        k: The keys, `[B, Nk, Hkv, D]`.
        v: The values, `[B, Nk, Hkv, Dv]`.
        sm_scale: The factor of q·k. The default is `1 / sqrt(D)`.
        q_idx: The original position of each query, `[B, Nq, H]`. A negative one marks padding.
        k_idx: That of each key, `[B, Nk, Hkv]`. Without both, no position hides a key, and `causal`
            and `allow_self` have nothing to act on.
        q_hash: The bucket of each query, `[B, Nq, H]`.
        k_hash: The bucket of each key, `[B, Nk, Hkv]`. Without both, all tokens share one bucket.
        causal: Whether a query sees only the keys up to its original position.
        allow_self: Whether a query sees the key at its own position.

    Returns:
        The output `[B, Nq, H, Dv]`.

    Examples:
        >>> x = torch.randn(1, 10, 2, 16)
        >>> x, buckets, index = ag.sort_bucketed_attention(x, ag.lsh_buckets(x, 4))
        >>> labels = {"q_idx": index, "k_idx": index, "q_hash": buckets, "k_hash": buckets}
        >>> ag.hash_sparse_attention_kernel(x, x, x, **labels).shape
        torch.Size([1, 10, 2, 16])
    """
    op = "hash_sparse_attention_kernel"
    ids = (
        None
        if q_hash is None and k_hash is None
        else checked_labels(op, as_ids, q, k, q_hash=q_hash, k_hash=k_hash)
    )
    return _reordered(op, q, k, v, q_idx, k_idx, ids, sm_scale, causal, allow_self)


def _reordered(
    op: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_idx: Tensor | None,
    k_idx: Tensor | None,
    ids: list[Tensor] | None,
    scale: float | None,
    causal: bool,
    allow_self: bool,
) -> Tensor:
    require_flags(op, causal=causal, allow_self=allow_self)
    attention = _ATTENTION[op]
    if q_idx is None and k_idx is None:
        return attend_tokens(
            attention, q, k, v, None if ids is None else patterns.buckets(*per_head(*ids)), scale
        )
    q_idx, k_idx = checked_labels(op, as_ids, q, k, q_idx=q_idx, k_idx=k_idx)
    check_labels(op, "k_idx", k_idx, "v", v)
    if not causal and allow_self:
        return attend_tokens(attention, q, k, v, _kept(q_idx, k_idx, ids), scale)
    k, v, k_idx = (for_each_query_head(x, q) for x in (k, v, k_idx))
    gather = partial(gather_tokens, op=_GATHER[op])

    def along_timeline(keys_first: bool, order: Pattern) -> tuple[Tensor, Tensor]:
        queries, keys, slots = merge_positions(q_idx, k_idx, keys_first)
        moved = None
        if ids is not None:
            q_ids, k_ids = (for_each_query_head(x, q)[..., None] for x in ids)
            moved = [gather(q_ids, queries)[..., 0], gather(k_ids, keys)[..., 0]]
        a, b, c = heads_first(op, *map(gather, (q, k, v), (queries, keys, keys)))
        pattern = _kept(queries, keys, moved) & order
        out, lse = attention(2, q=a, k=b, v=c, pattern=pattern, scale=scale)[:2]
        lse = gather(lse.transpose(1, 2)[..., None], slots)[..., 0]
        return gather(out.transpose(1, 2), slots).transpose(1, 2), lse.transpose(1, 2)

    out, lse = along_timeline(allow_self, EARLIER)
    if not causal:
        later_out, later_lse = along_timeline(True, LATER)
        out, _ = merge_attention([out, later_out], [lse, later_lse])
    return out.transpose(1, 2)


def _kept(q_idx: Tensor, k_idx: Tensor, ids: list[Tensor] | None) -> Pattern:
    """Neither index is negative, and the ids are equal."""
    pattern = patterns.keep(*per_head(q_idx >= 0, k_idx >= 0))
    return pattern if ids is None else pattern & patterns.buckets(*per_head(*ids))

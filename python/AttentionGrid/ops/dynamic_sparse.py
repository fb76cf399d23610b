"""Dynamic sparse attention (Pagliardini et al., arXiv 2306.01160).

Tokens are [B, N, H, D], and ids, flags and positions [B, N, H]. Attention is causal in the original
positions unless `causal=False`; `allow_self=False` also hides the key at the query's own position.
"""

from torch import Tensor

from .. import patterns
from ..patterns import Pattern
from .attention import attention
from .merge import merge_attention
from .tokens import as_flags, as_ids, check_labels, gather_tokens, merge_positions

_FAR = 2**31
_EARLIER = patterns.window(_FAR, -1)
_LATER = patterns.window(-1, _FAR)


def hash_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_bucket_idx: Tensor,
    k_bucket_idx: Tensor,
    sm_scale: float | None = None,
    *,
    causal: bool = True,
    allow_self: bool = True,
) -> Tensor:
    """Each query attends to the keys in its bucket, and gives 0 if there are none."""
    op = "hash_sparse_attention"
    ids = _ids(op, q, k, q_bucket_idx=q_bucket_idx, k_bucket_idx=k_bucket_idx)
    return _attend(q, k, v, patterns.buckets(*_per_head(*ids)), sm_scale, causal, allow_self)


def qk_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_keep: Tensor,
    k_keep: Tensor,
    sm_scale: float | None = None,
    *,
    causal: bool = True,
    allow_self: bool = True,
) -> Tensor:
    """The kept queries (1) attend to the kept keys, and the dropped ones (0) give 0."""
    op = "qk_sparse_attention"
    check_labels(op, "q_keep", q_keep, q)
    check_labels(op, "k_keep", k_keep, k)
    flags = _per_head(as_flags(op, "q_keep", q_keep), as_flags(op, "k_keep", k_keep))
    return _attend(q, k, v, patterns.keep(*flags), sm_scale, causal, allow_self)


def dynamic_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_idx: Tensor,
    k_idx: Tensor,
    sm_scale: float | None = None,
    sparsity_mode: str = "hash",
    *,
    causal: bool = True,
    allow_self: bool = True,
) -> Tensor:
    """`hash_sparse_attention` in the mode "hash", and `qk_sparse_attention` in the mode "qk"."""
    if sparsity_mode not in ("hash", "qk"):
        raise KeyError(
            f"dynamic_sparse_attention: sparsity_mode is {sparsity_mode!r}; expected 'hash' or 'qk'"
        )
    function = hash_sparse_attention if sparsity_mode == "hash" else qk_sparse_attention
    return function(q, k, v, q_idx, k_idx, sm_scale, causal=causal, allow_self=allow_self)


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
    """Attention among tokens that `compact` has already moved.

    `q_idx` and `k_idx` are their original positions, negative for padding. Without them every query
    sees every key.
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
    """`qk_sparse_attention_kernel` within the buckets `q_hash` and `k_hash`, if they are given, for
    tokens that `sort_bucketed_attention` has already moved."""
    op = "hash_sparse_attention_kernel"
    ids = (
        None if q_hash is None and k_hash is None else _ids(op, q, k, q_hash=q_hash, k_hash=k_hash)
    )
    return _reordered(op, q, k, v, q_idx, k_idx, ids, sm_scale, causal, allow_self)


def _ids(op: str, q: Tensor, k: Tensor, **labels: Tensor | None) -> list[Tensor]:
    """The checked labels of the queries and of the keys."""
    return [
        as_ids(op, name, check_labels(op, name, x, tokens))
        for (name, x), tokens in zip(labels.items(), (q, k), strict=True)
    ]


def _per_head(q_labels: Tensor, k_labels: Tensor) -> tuple[Tensor, Tensor]:
    """[B, H, N], as patterns take them."""
    return q_labels.transpose(1, 2), _for_each_query_head(k_labels, q_labels).transpose(1, 2)


def _for_each_query_head(x: Tensor, q: Tensor) -> Tensor:
    fewer = 0 < x.shape[2] < q.shape[2]
    return x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) if fewer else x


def _heads_first(*tokens: Tensor) -> list[Tensor]:
    for name, x in zip("qkv", tokens, strict=True):
        if x.ndim != 4:
            raise ValueError(
                f"dynamic_sparse_attention: {name} has shape {list(x.shape)}; expected [B, N, H, D]"
            )
    return [x.transpose(1, 2) for x in tokens]


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern | None,
    scale: float | None,
    causal: bool = False,
    allow_self: bool = True,
) -> Tensor:
    if pattern is not None and not allow_self:
        pattern = pattern & _EARLIER if causal else pattern & (_EARLIER | _LATER)
    q, k, v = _heads_first(q, k, v)
    return attention(q, k, v, pattern, causal=causal, scale=scale).transpose(1, 2)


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
    if q_idx is None and k_idx is None:
        return _attend(q, k, v, None if ids is None else patterns.buckets(*_per_head(*ids)), scale)
    q_idx, k_idx = _ids(op, q, k, q_idx=q_idx, k_idx=k_idx)
    check_labels(op, "k_idx", k_idx, v)
    if not causal and allow_self:
        return _attend(q, k, v, _kept(q_idx, k_idx, ids), scale)
    k, v, k_idx = (_for_each_query_head(x, q) for x in (k, v, k_idx))

    def along_timeline(keys_first: bool, order: Pattern) -> tuple[Tensor, Tensor]:
        queries, keys, slots = merge_positions(q_idx, k_idx, keys_first)
        moved = None
        if ids is not None:
            q_ids, k_ids = (_for_each_query_head(x, q)[..., None] for x in ids)
            moved = [gather_tokens(q_ids, queries)[..., 0], gather_tokens(k_ids, keys)[..., 0]]
        a, b, c = _heads_first(*map(gather_tokens, (q, k, v), (queries, keys, keys)))
        pattern = _kept(queries, keys, moved) & order
        out, lse = attention(a, b, c, pattern, scale=scale, return_lse=True)
        lse = gather_tokens(lse.transpose(1, 2)[..., None], slots)[..., 0]
        return gather_tokens(out.transpose(1, 2), slots).transpose(1, 2), lse.transpose(1, 2)

    out, lse = along_timeline(allow_self, _EARLIER)
    if not causal:
        later_out, later_lse = along_timeline(True, _LATER)
        out, _ = merge_attention([out, later_out], [lse, later_lse])
    return out.transpose(1, 2)


def _kept(q_idx: Tensor, k_idx: Tensor, ids: list[Tensor] | None) -> Pattern:
    """Neither index is negative, and the ids are equal."""
    pattern = patterns.keep(*_per_head(q_idx >= 0, k_idx >= 0))
    return pattern if ids is None else pattern & patterns.buckets(*_per_head(*ids))

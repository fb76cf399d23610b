"""Dynamic sparse attention (Pagliardini et al., arXiv 2306.01160).

Tokens are [B, N, H, D], and ids, flags and positions [B, N, H]. Attention is causal in the original
positions unless `causal=False`; `allow_self=False` also hides the key at the query's own position.
"""

from collections.abc import Callable

from torch import Tensor

from .. import patterns
from ..patterns import Pattern
from .attention import attention_op
from .checks import require_flags, require_tensors
from .labels import as_flags, as_ids, check_labels
from .operator import Operator

_FAR = 2**31
EARLIER = patterns.window(_FAR, -1)
LATER = patterns.window(-1, _FAR)

_hashed, _kept, _either = (
    attention_op.called(f"{kind}_sparse_attention", scale="sm_scale")
    for kind in ("hash", "qk", "dynamic")
)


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
    """Lets each query attend to the keys in its bucket.

    The tokens are sorted inside the call, so the cost is that of the visible pairs, and buckets may
    have any sizes. A query that sees no key gives 0.

    Args:
        q: The queries, `[B, Nq, H, D]`. Note that the tokens come before the heads.
        k: The keys, `[B, Nk, Hkv, D]`.
        v: The values, `[B, Nk, Hkv, Dv]`.
        q_bucket_idx: The bucket of each query, `[B, Nq, H]`, as whole numbers of any dtype.
            [`lsh_buckets`][AttentionGrid.lsh_buckets] makes such buckets.
        k_bucket_idx: The bucket of each key, `[B, Nk, Hkv]`.
        sm_scale: The factor of q·k. The default is `1 / sqrt(D)`.
        causal: Whether a query sees only the keys up to its original position.
        allow_self: Whether a query sees the key at its own position.

    Returns:
        The output `[B, Nq, H, Dv]`.

    Examples:
        >>> q, k, v = torch.randn(3, 1, 10, 2, 16)
        >>> buckets = ag.lsh_buckets(torch.stack([q, k]), 4)
        >>> ag.hash_sparse_attention(q, k, v, *buckets).shape
        torch.Size([1, 10, 2, 16])
    """
    pattern = _same_bucket(
        _hashed.caller, q, k, q_bucket_idx=q_bucket_idx, k_bucket_idx=k_bucket_idx
    )
    return attend_tokens(_hashed, q, k, v, pattern, sm_scale, causal, allow_self)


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
    """Lets the kept queries of each head attend to its kept keys.

    The cost is that of the kept pairs. A dropped query gives 0.

    Args:
        q: The queries, `[B, Nq, H, D]`. Note that the tokens come before the heads.
        k: The keys, `[B, Nk, Hkv, D]`.
        v: The values, `[B, Nk, Hkv, Dv]`.
        q_keep: 1 for a query that is kept and 0 for one that is dropped, `[B, Nq, H]` in any dtype.
        k_keep: The same for the keys, `[B, Nk, Hkv]`.
        sm_scale: The factor of q·k. The default is `1 / sqrt(D)`.
        causal: Whether a query sees only the keys up to its original position.
        allow_self: Whether a query sees the key at its own position.

    Returns:
        The output `[B, Nq, H, Dv]`.

    Examples:
        >>> q, k, v = torch.randn(3, 1, 10, 2, 16)
        >>> q_keep, k_keep = torch.rand(2, 1, 10, 2) < 0.5
        >>> ag.qk_sparse_attention(q, k, v, q_keep, k_keep).shape
        torch.Size([1, 10, 2, 16])
    """
    pattern = _both_kept(_kept.caller, q, k, q_keep=q_keep, k_keep=k_keep)
    return attend_tokens(_kept, q, k, v, pattern, sm_scale, causal, allow_self)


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
    """Computes either of the two kinds of dynamic sparse attention.

    Args:
        q: The queries, `[B, Nq, H, D]`. Note that the tokens come before the heads.
        k: The keys, `[B, Nk, Hkv, D]`.
        v: The values, `[B, Nk, Hkv, Dv]`.
        q_idx: The buckets or the keep flags of the queries, `[B, Nq, H]`.
        k_idx: Those of the keys, `[B, Nk, Hkv]`.
        sm_scale: The factor of q·k. The default is `1 / sqrt(D)`.
        sparsity_mode: `"hash"` for [`hash_sparse_attention`][AttentionGrid.hash_sparse_attention],
            or `"qk"` for [`qk_sparse_attention`][AttentionGrid.qk_sparse_attention].
        causal: Whether a query sees only the keys up to its original position.
        allow_self: Whether a query sees the key at its own position.

    Returns:
        The output `[B, Nq, H, Dv]`.

    Raises:
        KeyError: `sparsity_mode` is neither of the two.

    Examples:
        >>> q, k, v = torch.randn(3, 1, 10, 2, 16)
        >>> q_keep, k_keep = torch.rand(2, 1, 10, 2) < 0.5
        >>> ag.dynamic_sparse_attention(q, k, v, q_keep, k_keep, sparsity_mode="qk").shape
        torch.Size([1, 10, 2, 16])
    """
    if sparsity_mode not in ("hash", "qk"):
        raise KeyError(
            f"dynamic_sparse_attention: sparsity_mode is {sparsity_mode!r}; expected 'hash' or 'qk'"
        )
    rule = _same_bucket if sparsity_mode == "hash" else _both_kept
    pattern = rule(_either.caller, q, k, q_idx=q_idx, k_idx=k_idx)
    return attend_tokens(_either, q, k, v, pattern, sm_scale, causal, allow_self)


def _same_bucket(op: str, q: Tensor, k: Tensor, **ids: Tensor) -> Pattern:
    return patterns.buckets(*per_head(*checked_labels(op, as_ids, q, k, **ids)))


def _both_kept(op: str, q: Tensor, k: Tensor, **flags: Tensor) -> Pattern:
    return patterns.keep(*per_head(*checked_labels(op, as_flags, q, k, **flags)))


def checked_labels(
    op: str, convert: Callable[..., Tensor], q: Tensor, k: Tensor, **labels: Tensor | None
) -> list[Tensor]:
    """The checked labels of the queries and of the keys."""
    return [
        convert(op, name, check_labels(op, name, x, of, tokens))
        for (name, x), of, tokens in zip(labels.items(), "qk", (q, k), strict=True)
    ]


def per_head(q_labels: Tensor, k_labels: Tensor) -> tuple[Tensor, Tensor]:
    """[B, H, N], as patterns take them."""
    return q_labels.transpose(1, 2), for_each_query_head(k_labels, q_labels).transpose(1, 2)


def for_each_query_head(x: Tensor, q: Tensor) -> Tensor:
    grouped = x.shape[2] != 0 and x.shape[2] != q.shape[2] and q.shape[2] % x.shape[2] == 0
    return x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) if grouped else x


def heads_first(op: str, *tokens: Tensor) -> list[Tensor]:
    for name, x in zip("qkv", tokens, strict=True):
        require_tensors(op, **{name: x})
        if x.ndim != 4:
            raise ValueError(f"{op}: {name} has shape {list(x.shape)}; expected [B, N, H, D]")
    return [x.transpose(1, 2) for x in tokens]


def attend_tokens(
    op: Operator,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern | None,
    scale: float | None,
    causal: bool = False,
    allow_self: bool = True,
) -> Tensor:
    require_flags(op.caller, causal=causal, allow_self=allow_self)
    if pattern is not None and not allow_self:
        pattern = pattern & EARLIER if causal else pattern & (EARLIER | LATER)
    q, k, v = heads_first(op.caller, q, k, v)
    return op(q=q, k=k, v=v, pattern=pattern, causal=causal, scale=scale)[0].transpose(1, 2)

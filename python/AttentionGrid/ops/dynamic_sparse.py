"""Dynamic sparse attention (Pagliardini et al., arXiv 2306.01160).

Tokens are [B, N, H, D], and ids, flags and positions [B, N, H]. Attention is causal in the original
positions unless `causal=False`; `allow_self=False` also hides the key at the query's own position.
"""

from torch import Tensor

from .. import patterns
from ..patterns import Pattern
from .attention import attention
from .checks import in_own_words, require_flags, require_tensors
from .labels import as_flags, as_ids, check_labels

_FAR = 2**31
EARLIER = patterns.window(_FAR, -1)
LATER = patterns.window(-1, _FAR)


@in_own_words(scale="sm_scale")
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
    ids = checked_ids(op, q, k, q_bucket_idx=q_bucket_idx, k_bucket_idx=k_bucket_idx)
    return attend_tokens(q, k, v, patterns.buckets(*per_head(*ids)), sm_scale, causal, allow_self)


@in_own_words(scale="sm_scale")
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
    check_labels(op, "q_keep", q_keep, "q", q)
    check_labels(op, "k_keep", k_keep, "k", k)
    flags = per_head(as_flags(op, "q_keep", q_keep), as_flags(op, "k_keep", k_keep))
    return attend_tokens(q, k, v, patterns.keep(*flags), sm_scale, causal, allow_self)


@in_own_words(q_keep="q_idx", k_keep="k_idx", q_bucket_idx="q_idx", k_bucket_idx="k_idx")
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


def checked_ids(op: str, q: Tensor, k: Tensor, **labels: Tensor | None) -> list[Tensor]:
    """The checked labels of the queries and of the keys."""
    return [
        as_ids(op, name, check_labels(op, name, x, of, tokens))
        for (name, x), of, tokens in zip(labels.items(), "qk", (q, k), strict=True)
    ]


def per_head(q_labels: Tensor, k_labels: Tensor) -> tuple[Tensor, Tensor]:
    """[B, H, N], as patterns take them."""
    return q_labels.transpose(1, 2), for_each_query_head(k_labels, q_labels).transpose(1, 2)


def for_each_query_head(x: Tensor, q: Tensor) -> Tensor:
    grouped = x.shape[2] != 0 and x.shape[2] != q.shape[2] and q.shape[2] % x.shape[2] == 0
    return x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) if grouped else x


def heads_first(*tokens: Tensor) -> list[Tensor]:
    for name, x in zip("qkv", tokens, strict=True):
        require_tensors("dynamic_sparse_attention", **{name: x})
        if x.ndim != 4:
            raise ValueError(
                f"dynamic_sparse_attention: {name} has shape {list(x.shape)}; expected [B, N, H, D]"
            )
    return [x.transpose(1, 2) for x in tokens]


def attend_tokens(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern | None,
    scale: float | None,
    causal: bool = False,
    allow_self: bool = True,
) -> Tensor:
    require_flags("dynamic_sparse_attention", causal=causal, allow_self=allow_self)
    if pattern is not None and not allow_self:
        pattern = pattern & EARLIER if causal else pattern & (EARLIER | LATER)
    q, k, v = heads_first(q, k, v)
    return attention(q, k, v, pattern, causal=causal, scale=scale).transpose(1, 2)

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
    """Each query attends to the keys in its bucket, and gives 0 if there are none."""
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
    """The kept queries (1) attend to the kept keys, and the dropped ones (0) give 0."""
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
    """`hash_sparse_attention` in the mode "hash", and `qk_sparse_attention` in the mode "qk"."""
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

"""The indexer of top-k attention."""

from torch import Tensor

from .checks import require_optional_tensors, require_tensors
from .operator import Operator

_top_keys = Operator("top_keys", lowered=("q", "k"))


def top_keys(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    top_k: int,
    *,
    causal: bool = True,
    scale: float | None = None,
    key_mask: Tensor | None = None,
) -> Tensor:
    """Each query's best keys by the score sum_h weights * relu(scale * q.k), as in DeepSeek-V3.2.

    The scores are never stored, and there is no gradient.

    Args:
        q: [B, H, Nq, D]. Row r sits at position r + Nk - Nq.
        k: [B, Nk, D], shared by the heads.
        weights: [B, H, Nq].
        top_k: how many keys to keep; it may exceed Nk.
        causal: whether a query sees only the keys up to its position.
        scale: D ** -0.5 by default.
        key_mask: boolean [B, Nk]; False hides a key.

    Returns:
        int32 [B, Nq, top_k]: the best visible keys in rising order, and then -1. Ties go to the
        lower index, and a NaN counts as the highest score.

    Example:
        >>> indices = top_keys(index_q, index_k, weights, 2048)
        >>> attention(q, k, v, patterns.selected(indices[:, None]))
    """
    require_tensors("top_keys", q=q, k=k, weights=weights)
    require_optional_tensors("top_keys", key_mask=key_mask)
    (indices,) = _top_keys(
        q=q.detach(),
        k=k.detach(),
        weights=weights.detach(),
        key_mask=key_mask,
        top_k=top_k,
        causal=causal,
        scale=scale,
    )
    return indices

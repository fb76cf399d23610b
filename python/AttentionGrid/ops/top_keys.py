"""The indexer of top-k attention."""

from torch import Tensor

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
    """Chooses each query's best keys, as the indexer of DeepSeek-V3.2 does.

    A key's score is the sum over the heads of `weights * relu(scale * q·k)`. The scores are never
    stored all at once, and there is no gradient. `patterns.selected` turns the result into a
    pattern.

    Args:
        q: The indexer's queries, `[B, H, Nq, D]`. Row r sits at position `r + Nk - Nq`.
        k: Its keys, `[B, Nk, D]`, which the heads share.
        weights: The weight of each head for each query, `[B, H, Nq]`.
        top_k: How many keys to keep. It may exceed Nk.
        causal: Whether a query sees only the keys up to its position.
        scale: The factor of q·k. The default is `1 / sqrt(D)`.
        key_mask: Booleans `[B, Nk]`, in which False hides a key.

    Returns:
        The int32 indices `[B, Nq, top_k]`: the best visible keys in rising order, and then -1. Ties
        go to the lower index, and a NaN counts as the highest score.

    Examples:
        >>> q, k = torch.ones(1, 1, 3, 1), torch.tensor([[[2.0], [1.0], [3.0]]])
        >>> indices = ag.top_keys(q, k, torch.ones(1, 1, 3), top_k=2)
        >>> indices[0].tolist()
        [[0, -1], [0, 1], [0, 2]]
        >>> pattern = ag.patterns.selected(indices[:, None])
    """
    options = {"top_k": top_k, "causal": causal, "scale": scale}
    return _top_keys(q=q, k=k, weights=weights, key_mask=key_mask, **options)[0]

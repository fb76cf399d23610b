"""Hierarchical attention (H-Transformer-1D)."""

from torch import Tensor

from .operator import Operator

_hierarchical = Operator("hierarchical_attention", lowered=("q", "k", "v"))


def hierarchical_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_size: int = 16,
    *,
    causal: bool = False,
    key_mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Computes attention that reads near tokens exactly, and far ones as ever coarser means.

    A query reads `2 * block_size` tokens exactly and `block_size` pooled keys at each further
    level, under one softmax. Each level pools runs of twice as many tokens as the one before.

    Args:
        q: The queries, `[B, H, N, D]`. In the causal form they may be only the last tokens.
        k: The keys, `[B, Hkv, N, D]`, with N up to 2²⁴.
        v: The values, `[B, Hkv, N, Dv]`.
        block_size: Up to twice this many tokens, the result is that of full attention.
        causal: Whether to hide later tokens. The causal form does not pool the queries.
        key_mask: Booleans `[B, N]` that are False for padding, whose rows of the result are 0. Runs
            count from each sequence's first valid token.
        scale: The factor of q·k. The default is `1 / sqrt(D)`.

    Returns:
        The output `[B, H, N, Dv]`, with a row for each query.

    Examples:
        >>> q, k, v = torch.randn(3, 1, 2, 100, 16)
        >>> ag.hierarchical_attention(q, k, v, block_size=8, causal=True).shape
        torch.Size([1, 2, 100, 16])
    """
    options = {"block_size": block_size, "causal": causal, "scale": scale}
    return _hierarchical(q=q, k=k, v=v, key_mask=key_mask, **options)[0]

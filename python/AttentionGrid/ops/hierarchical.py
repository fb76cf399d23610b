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
    """Attention that reads 2 * block_size tokens exactly, and block_size pooled keys per level.

    Args:
        q: [B, H, N, D]. In the causal form it may hold only the last tokens.
        k: [B, Hkv, N, D].
        v: [B, Hkv, N, Dv].
        block_size: up to twice this many tokens, the result is that of full attention.
        causal: hides later tokens, and does not pool the queries.
        key_mask: boolean [B, N], False for padding, whose rows of the result are 0.
        scale: 1 / sqrt(D) by default.
    """
    options = {"block_size": block_size, "causal": causal, "scale": scale}
    return _hierarchical(q=q, k=k, v=v, key_mask=key_mask, **options)[0]

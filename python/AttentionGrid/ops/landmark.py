"""Landmark attention (Mohtashami and Jaggi, arXiv 2305.16300)."""

from torch import Tensor

from .operator import Operator

_landmark = Operator("landmark_attention", lowered=("q", "k", "v")).called(
    "fused_landmark_attention", scale="sm_scale"
)


def fused_landmark_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_mem: Tensor | None,
    sm_scale: float | None = None,
    block_size: int = 64,
    *,
    key_mask: Tensor | None = None,
    top_k: int | None = None,
) -> Tensor:
    """Computes causal attention in which an earlier block of keys is reached through its landmark.

    A landmark is a token that closes a block. Query i sits at position `i + Nk - Nq`, and takes one
    softmax over the ordinary keys of its own block up to there and the landmarks of earlier,
    non-empty blocks. A key of an earlier block gets the weight of its landmark times its softmax
    within that block. The values of landmarks have no effect.

    Args:
        q: The queries, `[B, H, Nq, D]`.
        k: The keys, `[B, Hkv, Nk, D]`. Query head h reads the KV head `h // (H / Hkv)`.
        v: The values, `[B, Hkv, Nk, Dv]`.
        is_mem: Booleans `[Nk]` or `[B, Nk]` that are True for landmarks, in any arrangement. They
            may stay on the CPU. None makes the last of every `block_size` keys a landmark.
        sm_scale: The factor of q·k. The default is `1 / sqrt(D)`.
        block_size: The length of a block with its landmark, when `is_mem` is None.
        key_mask: Booleans `[Nk]` or `[B, Nk]`. A key that is False counts as removed.
        top_k: If given, each query and head reads only this many earlier blocks: those whose
            landmarks have the highest logits. The choice has no gradient.

    Returns:
        The output `[B, H, Nq, Dv]`, in the memory order of q.

    Examples:
        >>> q, k, v = torch.randn(3, 1, 2, 32, 16)
        >>> ag.fused_landmark_attention(q, k, v, None, block_size=8, top_k=2).shape
        torch.Size([1, 2, 32, 16])
    """
    if isinstance(is_mem, Tensor) and is_mem.is_cpu and isinstance(q, Tensor):
        is_mem = is_mem.to(q.device)
    options = {"scale": sm_scale, "block_size": block_size, "top_k": top_k}
    return _landmark(q=q, k=k, v=v, is_mem=is_mem, key_mask=key_mask, **options)[0]


class FusedLandmarkAttention:
    """Landmark attention with regular blocks, which is called like an autograd function.

    Examples:
        >>> q, (k, v) = torch.randn(1, 2, 8, 16), torch.randn(2, 1, 2, 32, 16)
        >>> ag.FusedLandmarkAttention.apply(q, k, v, 3, None, 8).shape
        torch.Size([1, 2, 8, 16])
    """

    @staticmethod
    def apply(
        q: Tensor, k: Tensor, v: Tensor, n_prefix_q: int, sm_scale: float | None, block_size: int
    ) -> Tensor:
        """Calls [`fused_landmark_attention`][AttentionGrid.fused_landmark_attention] with regular
        blocks.

        Args:
            q: The queries, `[B, H, Nq, D]`.
            k: The keys, `[B, Hkv, Nk, D]`.
            v: The values, `[B, Hkv, Nk, Dv]`.
            n_prefix_q: The number of whole blocks of keys before the first query. It must equal
                `(Nk - Nq) / block_size`.
            sm_scale: The factor of q·k, or None for `1 / sqrt(D)`.
            block_size: The length of a block, whose last key is its landmark.

        Returns:
            The output `[B, H, Nq, Dv]`.
        """
        if q.ndim == k.ndim == 4 and n_prefix_q * block_size != k.shape[2] - q.shape[2]:
            raise ValueError(
                f"FusedLandmarkAttention: n_prefix_q is {n_prefix_q}; expected (Nk - Nq) / "
                f"block_size = ({k.shape[2]} - {q.shape[2]}) / {block_size}"
            )
        return fused_landmark_attention(q, k, v, None, sm_scale, block_size)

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
    """Causal attention in which an earlier block of keys is reached through its landmark.

    A landmark closes a block. Query i sits at position i + Nk - Nq, and takes one softmax over the
    ordinary keys of its own block up to there and the landmarks of earlier, non-empty blocks. A key
    of an earlier block gets the weight of its landmark times its softmax within that block. The
    values of landmarks have no effect.

    Args:
        q: [B, H, Nq, D].
        k: [B, Hkv, Nk, D]; head h reads KV head h // (H / Hkv).
        v: [B, Hkv, Nk, Dv].
        is_mem: boolean [Nk] or [B, Nk], True for landmarks, in any pattern. None makes the last of
            every `block_size` keys a landmark. It may stay on the CPU.
        sm_scale: multiplies q·k; 1 / sqrt(D) by default.
        block_size: the length of a block with its landmark, when `is_mem` is None.
        key_mask: boolean [Nk] or [B, Nk]; keys where it is False count as removed.
        top_k: each query and head reads only this many earlier blocks, those whose landmarks have
            the highest logits.

    Returns:
        [B, H, Nq, Dv], in the memory order of q.
    """
    if isinstance(is_mem, Tensor) and is_mem.is_cpu and isinstance(q, Tensor):
        is_mem = is_mem.to(q.device)
    options = {"scale": sm_scale, "block_size": block_size, "top_k": top_k}
    return _landmark(q=q, k=k, v=v, is_mem=is_mem, key_mask=key_mask, **options)[0]


class FusedLandmarkAttention:
    """Regular landmarks, under the calling convention of an autograd function."""

    @staticmethod
    def apply(
        q: Tensor, k: Tensor, v: Tensor, n_prefix_q: int, sm_scale: float | None, block_size: int
    ) -> Tensor:
        """`n_prefix_q` is the number of whole blocks of keys before the first query."""
        if q.ndim == k.ndim == 4 and n_prefix_q * block_size != k.shape[2] - q.shape[2]:
            raise ValueError(
                f"FusedLandmarkAttention: n_prefix_q is {n_prefix_q}; expected (Nk - Nq) / "
                f"block_size = ({k.shape[2]} - {q.shape[2]}) / {block_size}"
            )
        return fused_landmark_attention(q, k, v, None, sm_scale, block_size)

"""Landmark attention, one sequence and one block at a time."""

import torch
from torch import Tensor

from .softmax import for_each_head, softmax_over


def _weights(
    logits: Tensor, ranking: Tensor, is_mem: Tensor, valid: Tensor, top_k: int | None
) -> Tensor:
    """[H, Nq, Nk] from the logits of one sequence. `ranking` orders the landmarks for `top_k`."""
    nq, nk = logits.shape[1:]
    j = torch.arange(nk, device=logits.device)
    position = torch.arange(nk - nq, nk, device=logits.device)[:, None]
    landmarks, tokens = is_mem & valid, ~is_mem & valid
    block = (landmarks & (j < j[:, None])).sum(1)
    own = tokens & (block == (landmarks & (j < position)).sum(1, keepdim=True)) & (j <= position)
    members = tokens & (block == block[:, None])
    past = (landmarks & members.any(1) & (j < position)).expand_as(logits)
    if top_k is not None:
        order = ranking.masked_fill(~past, -torch.inf).argsort(dim=-1, descending=True, stable=True)
        past = past & (order.argsort(-1) < top_k)

    outer = softmax_over(logits, own | past)
    weights = outer * own
    for landmark in landmarks.nonzero()[:, 0].tolist():
        weights = weights + outer[..., landmark, None] * softmax_over(logits, members[landmark])
    return weights


def landmark_attention(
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
    (batch, _, _, head_dim), nk = q.shape, k.shape[2]
    valid = q.new_ones(nk, dtype=torch.bool) if key_mask is None else key_mask
    valid = valid.expand(batch, nk)
    is_mem = (valid.cumsum(1) % block_size == 0 if is_mem is None else is_mem).expand(batch, nk)
    k, v = for_each_head(k, q), for_each_head(v, q)
    scale = head_dim**-0.5 if sm_scale is None else sm_scale
    logits = q @ k.mT * scale
    # Rounding must not change the choice of blocks.
    ranking = q.double() @ k.double().mT * scale
    rows = [_weights(logits[b], ranking[b], is_mem[b], valid[b], top_k) for b in range(batch)]
    return torch.stack(rows) @ v

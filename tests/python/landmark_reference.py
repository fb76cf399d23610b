"""Landmark attention as its formula reads, one sequence and one block at a time."""

import torch


def softmax_over(logits, visible):
    empty = ~visible.any(-1, keepdim=True)
    return logits.masked_fill(~visible, -torch.inf).masked_fill(empty, 0).softmax(-1) * ~empty


def sequence_weights(logits, ranking, is_mem, valid, top_k):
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


def landmark_attention(q, k, v, is_mem, sm_scale=None, block_size=64, *, key_mask=None, top_k=None):
    (batch, heads, _, width), nk = q.shape, k.shape[2]
    valid = q.new_ones(nk, dtype=torch.bool) if key_mask is None else key_mask
    valid = valid.expand(batch, nk)
    is_mem = (valid.cumsum(1) % block_size == 0 if is_mem is None else is_mem).expand(batch, nk)
    k, v = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
    scale = width**-0.5 if sm_scale is None else sm_scale
    # Rounding must not change the choice of blocks.
    ranking = q.double() @ k.double().mT * scale
    sequences = zip(q @ k.mT * scale, ranking, is_mem, valid, strict=True)
    return torch.stack([sequence_weights(*x, top_k) for x in sequences]) @ v

"""Hierarchical attention, pair by pair."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .softmax import for_each_head


def _logits(q: Tensor, k: Tensor, valid: Tensor, block_size: int, causal: bool) -> Tensor:
    """Unscaled, of [H, N, D] tensors that start at a valid token."""
    tokens = torch.arange(len(valid), device=q.device)
    apart = (tokens[:, None] // block_size) ^ (tokens // block_size)
    levels = apart.clamp(min=1).double().log2().floor()
    logits = q.new_zeros(())
    for level in range(int(levels.max()) + 1):
        run = ((tokens[:, None] >> level == tokens >> level) & valid).to(q.dtype)
        mean = run / run.sum(1, keepdim=True).clamp(min=1)
        logits = logits + (q if causal else mean @ q) @ (mean @ k).mT * (levels == level)
    return logits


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
    queries, length = q.shape[2], k.shape[2]
    scale = q.shape[3] ** -0.5 if scale is None else scale
    qkv = pad(q, (0, 0, length - queries, 0)), for_each_head(k, q), for_each_head(v, q)
    out = []
    for b in range(len(q)):
        valid = q.new_ones(length, dtype=torch.bool) if key_mask is None else key_mask[b]
        first = int(valid.int().argmax())
        valid = valid[first:]
        rows, keys, values = (x[b, :, first:].where(valid[:, None], 0) for x in qkv)
        logits = _logits(rows, keys, valid, block_size, causal) * scale
        visible = valid.expand_as(logits).tril() if causal else valid
        mixed = logits.masked_fill(~visible, -torch.inf).softmax(-1) @ values * valid[:, None]
        out.append(pad(mixed, (0, 0, first, 0)))
    return torch.stack(out)[:, :, length - queries :]

"""Softmax attention with every option, on [B, H, N, D]."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def softmax_over(logits: Tensor, visible: Tensor, axis: int = -1) -> Tensor:
    """Zero where nothing is visible, with a gradient of zero."""
    empty = ~visible.any(axis, keepdim=True)
    return logits.masked_fill(~visible, -torch.inf).masked_fill(empty, 0).softmax(axis) * ~empty


def for_each_head(x: Tensor, q: Tensor) -> Tensor:
    """K or V with each KV head repeated for the heads of `q` that read it."""
    return x.repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def weights(
    q: Tensor,
    k: Tensor,
    *,
    causal: bool = False,
    top_left: bool = False,
    scale: float | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    relative_bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    kv_lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The probabilities [B, H, Nq, Nk] and the log-sum-exp.

    An integer mask counts how many times each pair enters the softmax.
    """
    (batch, heads, nq, head_dim), nk = q.shape, k.shape[2]
    lengths = torch.full((batch,), nk, device=q.device) if kv_lengths is None else kv_lengths
    lengths = lengths.view(batch, 1, 1, 1)
    j = torch.arange(nk, device=q.device)
    position = torch.arange(nq, device=q.device)[:, None] + (0 if top_left else 1) * (lengths - nq)

    count = (j < lengths).expand(batch, heads, nq, nk).long()
    if causal:
        count = count * (j <= position)
    if mask is not None:
        count = count * mask
    if bias is not None:
        count = count * (bias != -torch.inf)

    logits = q @ for_each_head(k, q).mT * (max(head_dim, 1) ** -0.5 if scale is None else scale)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    if bias is not None:
        logits = logits + bias.to(q.dtype)
    if relative_bias is not None:
        radius = relative_bias.shape[1] // 2
        entry = radius + (j - position).clamp(-radius, radius)
        logits = logits + relative_bias.to(q.dtype)[:, entry[:, 0]].transpose(0, 1)
    if alibi_slopes is not None:
        penalty = alibi_slopes.double()[..., None, None] * (position - j).abs()
        logits = logits - penalty.to(q.dtype)
    logits = torch.where(count > 0, logits + count.to(q.dtype).log(), -torch.inf)

    sink = q.new_full((heads,), -torch.inf) if sinks is None else sinks.to(q.dtype)
    logits = torch.cat([logits, sink.view(1, heads, 1, 1).expand(batch, heads, nq, 1)], dim=-1)
    empty = (logits == -torch.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    probabilities = logits.softmax(-1).masked_fill(empty, 0)[..., :nk]
    return probabilities, logits.logsumexp(-1).masked_fill(empty[..., 0], -torch.inf)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: bool = False,
    gains: Tensor | None = None,
    **options: Any,
) -> Any:
    """With the options of `weights`. `gains` multiplies the probabilities, as dropout does."""
    probabilities, lse = weights(q, k, **options)
    if gains is not None:
        probabilities = probabilities * gains.to(q.dtype)
    out = probabilities @ for_each_head(v, q)
    return (out, lse) if return_lse else out


def merge_attention(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    parts = torch.stack(list(lses)).to(outputs[0].dtype)
    return (parts.softmax(0)[..., None] * torch.stack(list(outputs))).sum(0), parts.logsumexp(0)

"""CoLT5's soft top-k."""

import torch
from torch import Tensor


def _row(scores: Tensor, k: float, epsilon: float) -> Tensor:
    """Bisection finds which weights are 1, and the rest is a softmax."""
    if k >= len(scores):
        return 1 + 0 * scores
    exact = scores.detach().double()
    low, high = -float(exact.max()) - 50 * epsilon, -float(exact.min())
    for _ in range(70):
        shift = (low + high) / 2
        below = ((exact + shift).clamp(max=0) / epsilon).exp().sum() < k
        low, high = (shift, high) if below else (low, shift)
    full = exact + low >= 0
    rest = (scores / epsilon).masked_fill(full, -torch.inf).softmax(0) * (k - full.sum())
    return rest.masked_fill(full, 1)


def soft_top_k(
    scores: Tensor, k: float, *, epsilon: float = 1.0, mask: Tensor | None = None
) -> Tensor:
    mask = torch.ones_like(scores, dtype=torch.bool) if mask is None else mask.expand_as(scores)
    rows = scores[mask].split(mask.sum(-1).flatten().tolist())
    weights = torch.cat([_row(row, k, epsilon) for row in rows])
    return torch.zeros_like(scores).masked_scatter(mask, weights)

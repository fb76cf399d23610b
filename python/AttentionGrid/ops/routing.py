"""The differentiable choice of tokens that CoLT5 makes."""

import math
from typing import NamedTuple

from torch import Tensor

from .checks import require_optional_tensors, require_tensors
from .operator import Operator

_soft_top_k, _route = Operator("soft_top_k"), Operator("route")


def soft_top_k(
    scores: Tensor, k: float, *, epsilon: float = 1.0, mask: Tensor | None = None
) -> Tensor:
    """Weights in [0, 1] along the last axis that add up to k, with their exact gradient.

    Weight i is exp(min(score_i + a, 0) / epsilon), for the one number a that gives that sum.

    Args:
        scores: [..., N]. A score of -inf counts as masked.
        k: at least 0, and clamped to the number of unmasked scores.
        epsilon: the smaller, the nearer the weights are to 0 and 1.
        mask: boolean, broadcast to `scores`; the weight is 0 where it is False.
    """
    require_tensors("soft_top_k", scores=scores)
    require_optional_tensors("soft_top_k", mask=mask)
    if scores.ndim == 0:
        raise ValueError(f"soft_top_k: scores must be a tensor [..., N], got {scores!r}")
    rows = (math.prod(scores.shape[:-1]), scores.shape[-1])
    if mask is not None:
        sizes = zip(mask.shape[::-1], scores.shape[::-1], strict=False)
        if mask.ndim > scores.ndim or any(own not in (1, size) for own, size in sizes):
            raise ValueError(
                f"soft_top_k: mask must broadcast to {list(scores.shape)}, got {list(mask.shape)}"
            )
        mask = mask.expand(scores.shape).reshape(rows)
    (weights,) = _soft_top_k(scores=scores.reshape(rows), mask=mask, k=k, epsilon=epsilon)
    return weights.view(scores.shape)


class Routes(NamedTuple):
    weights: Tensor
    """[B, R, take]: the soft top-k weights of the chosen tokens."""
    indices: Tensor
    """[B, R, take], best first; -1, with weight 0, where there are too few tokens."""
    runs: Tensor
    """[B, queries]: which of the R choices each of the last tokens has."""


def route(
    scores: Tensor, k: int, take: int, mask: Tensor | None = None, run: int = 0, queries: int = 0
) -> Routes:
    """Chooses the `take` best of scores [B, N]: once, or for each `run` among those before it."""
    return Routes(*_route(3, scores=scores, mask=mask, k=k, take=take, run=run, queries=queries))

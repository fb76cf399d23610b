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
    """Returns weights between 0 and 1 that add up to k along the last axis, as CoLT5's router does.

    Weight i is `exp(min(score[i] + a, 0) / epsilon)`, for the one number a that gives that sum. It
    is found exactly, by sorting, and the gradient is exact too.

    Args:
        scores: The scores, `[..., N]`. A score of -inf counts as masked.
        k: The sum of the weights. It is at least 0, and is clamped to the number of unmasked
            scores.
        epsilon: The temperature. The smaller it is, the nearer the weights are to 0 and 1.
        mask: Booleans that broadcast to `scores`. The weight is 0 where they are False.

    Returns:
        The weights, with the shape of `scores`.

    Examples:
        >>> ag.soft_top_k(torch.tensor([9.0, 0.0, 0.0]), k=2)
        tensor([1.0000, 0.5000, 0.5000])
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

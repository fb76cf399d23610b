"""Top-k attention: DeepSeek's indexer without its scores, and a selection without its mask."""

from dataclasses import dataclass, replace
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ....ops.deferral import reason_to_defer
from ....ops.reporting import count_passed_over
from ....ops.top_keys import top_keys
from ..masks import is_ours


@dataclass(frozen=True)
class Selection:
    """Stands for the mask that shows each query the keys `indices` [B, Nq, K], and no others."""

    indices: Tensor


def mask_of_selection(own: Any, config: Any, topk_indices: Tensor, **sizes: Any) -> Any:
    return Selection(topk_indices) if is_ours(config) else own(config, topk_indices, **sizes)


@dataclass(frozen=True)
class Scores:
    """Stands for an indexer's scores, and collects their factors. Any other use of it raises."""

    q: Tensor  # [B, Nq, H, D]
    k: Tensor  # [B, Nk, D]
    scale: float = 1.0
    is_rectified: bool = False
    weights: Tensor | None = None  # [B, Nq, H]

    def __mul__(self, factor: float) -> "Scores":
        return NotImplemented if self.is_rectified else replace(self, scale=self.scale * factor)

    def squeeze(self, dim: int) -> "Scores":
        return self


def _matmul(left: Tensor, right: Tensor | Scores) -> Tensor | Scores:
    if not isinstance(right, Scores):
        if (reason := reason_to_defer(left)) is not None:
            count_passed_over(reason)
            return left @ right
        return Scores(left, right.squeeze(1).mT)
    if not right.is_rectified or right.weights is not None:
        raise NotImplementedError("attentiongrid: the indexer's score is not DeepSeek's")
    return replace(right, weights=left.squeeze(2))


def _relu(scores: Tensor | Scores) -> Tensor | Scores:
    return replace(scores, is_rectified=True) if isinstance(scores, Scores) else scores.relu()


def _select_tokens(scores: Scores, attention_mask: Tensor, budget: int) -> Tensor:
    """The slots [B, Nq, budget] of the best keys, then -1.

    The mask [B, 1 + slots] counts the tokens up to each slot, and so says where the indexer keeps
    that slot's key. It ends with the queries, and starts with a negative number for each spare slot
    of a static cache. A packed row has a mask of one axis, whose count jumps between documents.
    """
    assert scores.weights is not None
    counts = torch.atleast_2d(attention_mask)
    places, steps = counts[:, 1:] - 1, counts.diff(dim=1)
    is_token = (steps > 0) & (places >= 0)
    rows = torch.arange(len(counts), device=counts.device)[:, None]
    q, k = scores.q.transpose(1, 2), scores.k[rows, places.clamp(min=0)]
    weights, nq = scores.weights.mT, q.shape[2]
    if attention_mask.ndim == 2:
        found = top_keys(q, k, weights, budget, scale=scores.scale, key_mask=is_token)
        found = found.masked_fill_(~is_token[:, -nq:, None], -1)
        return found.add_(counts[0, 0]).clamp_(min=-1)

    k, pieces = k[:, -nq:], []
    starts = (steps[0, -nq:] > 1).nonzero()[:, 0].tolist()
    for start, end in pairwise(sorted({0, *starts, nq})):
        part = slice(start, end)
        found = top_keys(q[:, :, part], k[:, part], weights[..., part], budget, scale=scores.scale)
        pieces.append(found.where(found < 0, found + start))
    return torch.cat(pieces, 1)


def indexer_names(own_selection: Any) -> dict[str, Any]:
    """The globals under which an indexer's `forward` ends in `top_keys`."""

    def select(scores: Tensor | Scores, mask: Tensor, budget: int, **kwargs: Any) -> Any:
        if isinstance(scores, Scores):
            return _select_tokens(scores, mask, budget)
        return own_selection(scores, mask, budget, **kwargs)

    return {
        "torch": SimpleNamespace(**vars(torch) | {"matmul": _matmul}),
        "F": SimpleNamespace(**vars(F) | {"relu": _relu}),
        "select_indexer_tokens": select,
    }

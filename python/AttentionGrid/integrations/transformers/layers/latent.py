"""Latent attention, whose form is chosen once the queries are known."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ....layers.absorbing import absorb_queries, by_head, is_cheaper_absorbed, matrix_of
from ....ops.internals import is_observed
from ....ops.reporting import count_passed_over
from ..masks import is_ours

_GATHER_COST = 1.5  # The time of a product with gathered rows, over that of a dense one.


@dataclass(frozen=True)
class Latents:
    """Stands for the keys, and for the values, that `expand` would make."""

    layer: Any
    expand: Callable[..., tuple[Tensor, Tensor]]
    latent: Tensor  # [B, 1, Nk, rank]
    shared: Tensor  # [B, 1, Nk, rotary_dim]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the keys. A layer reads their number from it."""
        batch, _, length, rotary_dim = self.shared.shape
        return batch, self.layer.num_heads, length, self.layer.qk_nope_head_dim + rotary_dim

    def attend(
        self, query: Tensor, attend: Callable[..., tuple[Tensor, Any]], indices: Tensor | None
    ) -> tuple[Tensor, Any]:
        """`attend(q, k, v)` in the cheaper form. `indices` [..., K] select keys for each query."""
        layer, (_, _, nk, rank) = self.layer, self.latent.shape
        dims = [layer.qk_nope_head_dim, layer.v_head_dim]
        nq, width = query.shape[2], sum(dims)
        # Expanded heads share no keys, so they run dense under the selection. Absorbed ones gather
        # the same rows, which are wider.
        gathered = math.inf if indices is None else _GATHER_COST * indices.shape[-1] * 2 * rank
        if gathered < (nk - nq / 2) * width or is_cheaper_absorbed(nq, nk, rank, width):
            if (weight := matrix_of(layer.kv_b_proj)) is not None:
                key_weight, value_weight = weight.view(query.shape[1], -1, rank).split(dims, 1)
                rows = _side_by_side(self.latent, self.shared)
                out, weights = attend(absorb_queries(query, key_weight), rows, rows[..., :rank])
                out = by_head(out.transpose(1, 2), value_weight.mT)
                return out.transpose(1, 2).contiguous(), weights
            count_passed_over("latents expanded: kv_b_proj is quantised, hooked or wrapped")
        return attend(query, *self.expand(layer, self.latent, self.shared))


def deferring(own: Any) -> Callable[..., Any]:
    """A layer's `expand_kv`, which leaves the work to our attention function."""

    @wraps(own)
    def expand_kv(layer: Any, latent: Tensor, shared: Tensor) -> Any:
        if not is_ours(layer.config):
            return own(layer, latent, shared)
        return (Latents(layer, own, latent, shared),) * 2

    return expand_kv


def _side_by_side(left: Tensor, right: Tensor) -> Tensor:
    """Joined on the last axis, with no copy if a cache keeps them so."""
    width = left.shape[3]
    if right.shape[3] == 0:
        return left
    if (
        not (is_observed() or left.requires_grad or right.requires_grad)
        and (left.dtype, left.stride(), left.stride(3)) == (right.dtype, right.stride(), 1)
        and left.untyped_storage().data_ptr() == right.untyped_storage().data_ptr()
        and left.storage_offset() + width == right.storage_offset()
    ):
        return left.as_strided((*left.shape[:3], width + right.shape[3]), left.stride())
    return torch.cat([left, right], 3)

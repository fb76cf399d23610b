"""Landmark attention as a layer."""

from typing import Any, Unpack

import torch
from torch import Tensor, nn

from ..checks import check_count
from ..ops.landmark import fused_landmark_attention
from ..ops.tensors import accumulator_dtype
from .base import ProjectedAttention, ProjectionOptions
from .cache import KVCache
from .checks import check_cache, check_flags, check_sequences, check_tensor
from .weave import Weave


class LandmarkCache(KVCache):
    """Also holds the sum of each sequence's open block. `limit` counts tokens, not landmarks."""

    def __init__(self, limit: int | None = None) -> None:
        super().__init__()
        self.limit = None if limit is None else check_count(self, "capacity", limit)

    def clear(self) -> None:
        super().clear()
        self.open_sum: Tensor | None = None
        self.tokens = 0

    def select(self, sequences: Tensor) -> None:
        super().select(sequences)
        if self.open_sum is not None:
            self.open_sum = self.open_sum[sequences]

    def check_room(self, x: Tensor) -> None:
        """Raises unless the tokens `x` can follow those that are here."""
        if self.limit is not None and self.tokens + x.shape[1] > self.limit:
            raise ValueError(
                f"LandmarkCache: got {x.shape[1]} more tokens after {self.tokens}; "
                f"expected at most capacity={self.limit} in all"
            )
        if self.open_sum is not None and len(x) != len(self.open_sum):
            raise ValueError(
                f"LandmarkCache: got {len(x)} sequences; expected {len(self.open_sum)}, as before"
            )


class LandmarkAttention(ProjectedAttention):
    """Causal attention that reaches each earlier block of tokens through its landmark.

    Args:
        d_model: the width C of a token.
        num_heads: the number of query heads.
        block_size: the length of a block with its landmark.
        top_k: each query and head reads only this many earlier blocks, those whose landmarks it
            scores highest. It may be changed at any time, such as between training and inference.
        causal: must be True.
        dropout: the probability of dropping an element of the heads' outputs in training.
        bias: whether the projections have a bias.
    """

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        block_size: int = 64,
        top_k: int | None = None,
        *,
        causal: bool = True,
        dropout: float = 0.0,
        bias: bool = True,
        **options: Unpack[ProjectionOptions],
    ) -> None:
        super().__init__(d_model, num_heads, True, dropout, bias, **options)
        if not causal:
            raise ValueError("LandmarkAttention: causal is False; expected True, its only form")
        self.block_size = check_count(self, "block_size", block_size, least=2)
        self.top_k = None if top_k is None else check_count(self, "top_k", top_k)
        self.landmark = nn.Parameter(torch.randn(d_model) * 0.02)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        is_mem: Tensor | None = None,
        cache: LandmarkCache | None = None,
    ) -> Tensor:
        """
        Args:
            x: [B, N, C].
            mask: boolean [B, N], False for padding.
            is_mem: boolean [N] or [B, N], True for the tokens of `x` that are landmarks. Without it
                the layer inserts one after every `block_size - 1` tokens, their mean plus the
                parameter `landmark`, and leaves it out of the result.
            cache: from `new_cache`; it is updated in place.
        """
        check_sequences(self, x, mask, self.d_model)
        check_cache(self, cache, LandmarkCache)
        if cache is not None:
            cache.check_room(x)
        if is_mem is None:
            y = self._with_own_landmarks(x, mask, cache)
        else:
            check_tensor(self, "is_mem", is_mem)
            is_mem = is_mem.expand(len(x), -1) if is_mem.ndim == 1 else is_mem
            check_flags(self, "is_mem", is_mem, x.shape[0], x.shape[1])
            y = self.mix(*self.project(x, mask, cache), mask, cache, is_mem=is_mem[:, None])
        if cache is not None:
            cache.tokens += x.shape[1]
        return y

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, is_mem: Tensor | None = None
    ) -> Tensor:
        is_mem = None if is_mem is None else is_mem[:, 0]
        heads = fused_landmark_attention(
            q, k, v, is_mem, None, self.block_size, key_mask=key_mask, top_k=self.top_k
        )
        return nn.functional.dropout(heads, self.dropout, self.training)

    def new_cache(self, capacity: int | None = None) -> Any:
        return LandmarkCache(capacity)

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, block_size={self.block_size}, top_k={self.top_k}"

    def _with_own_landmarks(
        self, x: Tensor, mask: Tensor | None, cache: LandmarkCache | None
    ) -> Tensor:
        opened = 0 if cache is None else cache.next_position % self.block_size
        weave = Weave(x, mask, self.block_size, opened, tight=cache is not None)
        blocks = weave.blocks(x)
        sums = blocks.sum(2, dtype=accumulator_dtype(x.dtype))
        if cache is not None and cache.open_sum is not None:
            sums[:, 0] += cache.open_sum
        woven = weave.join(blocks, (sums / weave.period + self.landmark).to(x.dtype))
        y = super().forward(woven, weave.mask, cache=cache)
        if cache is not None:
            cache.open_sum = sums[weave.sequences, weave.closed][:, 0]
        return weave.strip(y)

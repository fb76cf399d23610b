"""Landmark attention as a layer."""

from typing import Any, Unpack

import torch
from torch import Tensor, nn

from ..checks import check_count
from ..ops.landmark import fused_landmark_attention
from ..ops.tensors import accumulator_dtype
from ..patterns import Pattern
from .base import ProjectedAttention, ProjectionOptions
from .cache import Cache, KVCache
from .checks import check_flags, check_sequences, check_tensor
from .landmark_layout import LandmarkLayout


class _KeysWithGaps(KVCache):
    """Landmark attention skips padding by itself, so a step never moves the earlier tokens."""

    _closes_gaps = False


class LandmarkCache(Cache):
    """The keys and values, landmarks included, and the sum of each sequence's open block."""

    def clear(self) -> None:
        super().clear()
        self.open_sum: Tensor | None = None


class LandmarkAttention(ProjectedAttention):
    """Causal attention that reaches each earlier block of tokens through its landmark.

    Without `top_k` it costs what dense attention costs. With `top_k`, a cached step reads the
    chosen blocks and one landmark for every earlier block. Landmarks take up rotary positions, and
    the layer has no ALiBi.

    Args:
        d_model: The width `C` of a token.
        num_heads: The number `H` of query heads.
        block_size: The length of a block with its landmark.
        top_k: If given, each query and head reads only this many earlier blocks, those whose
            landmarks it scores highest. You may change the attribute at any time, such as between
            training and inference.
        causal: It must be True.
        dropout: The probability of dropping an element of the heads' outputs in training.
        bias: Whether the projections have a bias.
        **options: `num_kv_heads`, `head_dim` and `rotary`, as in
            [`ProjectedAttention`][AttentionGrid.ProjectedAttention].

    Examples:
        >>> ag.LandmarkAttention(16, 2, block_size=4, top_k=2)(torch.randn(2, 20, 16)).shape
        torch.Size([2, 20, 16])
    """

    _ignores_gaps = True
    _cache_kind = LandmarkCache
    _shown = ("num_heads", "block_size", "top_k")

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

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        mask: Tensor | None = None,
        is_mem: Tensor | None = None,
        cache: LandmarkCache | None = None,
        *,
        pattern: Pattern | None = None,
    ) -> Tensor:
        """Mixes the tokens of each sequence.

        Args:
            x: The tokens, `[B, N, C]`.
            mask: Booleans `[B, N]`, False for padding.
            is_mem: Booleans `[N]` or `[B, N]`, True for the tokens of `x` that are landmarks.
                Without it, the layer inserts a landmark after every `block_size - 1` tokens and
                leaves it out of the result. That landmark is their mean plus the parameter
                `landmark`.
            cache: A cache from `new_cache`, which is updated in place.
            pattern: Packed documents, each of which gives what it gives alone.

        Returns:
            The output, `[B, N, C]`, whose padded rows are 0.
        """
        check_sequences(self, x, mask, self.d_model)
        if is_mem is None:
            return self._run(x, mask, pattern, cache)
        check_tensor(self, "is_mem", is_mem)
        is_mem = is_mem.expand(len(x), -1) if is_mem.ndim == 1 else is_mem
        check_flags(self, "is_mem", is_mem, x.shape[0], x.shape[1])
        return self._run(x, mask, pattern, cache, is_mem=is_mem)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, is_mem: Tensor | None = None
    ) -> Tensor:
        is_mem = None if is_mem is None else is_mem[:, 0]
        heads = fused_landmark_attention(
            q, k, v, is_mem, None, self.block_size, key_mask=key_mask, top_k=self.top_k
        )
        return nn.functional.dropout(heads, self.dropout, self.training)

    def new_cache(self, capacity: int | None = None) -> Cache:
        return LandmarkCache([_KeysWithGaps()], capacity)

    def _mix(self, x: Tensor, mask: Tensor | None, cache: Any, **per_token: Any) -> Tensor:
        keys = None
        if cache is not None:
            cache.check_room(*x.shape[:2])
            cache.advance(len(x), x.shape[1], mask, x.device)
            keys = cache.part(0)
        if "is_mem" in per_token:
            return super()._mix(x, mask, keys, **per_token)

        opened = 0 if keys is None else keys.next_position % self.block_size
        layout = LandmarkLayout(x, mask, self.block_size, opened, tight=cache is not None)
        blocks = layout.blocks(x)
        sums = blocks.sum(2, dtype=accumulator_dtype(x.dtype))
        if cache is not None:
            if cache.open_sum is not None:
                sums[:, 0] += cache.open_sum
            cache.open_sum = sums[layout.sequences, layout.closed][:, 0]
        joined = layout.join(blocks, (sums / layout.period + self.landmark).to(x.dtype))
        return layout.strip(super()._mix(joined, layout.mask, keys))

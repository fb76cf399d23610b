"""Landmark attention as a layer, and the insertion of landmarks into sequences."""

from typing import Any, Unpack

import torch
from torch import Tensor, nn

from ..ops.landmark import fused_landmark_attention
from ..ops.tensors import accumulator_dtype
from .base import ProjectedAttention, ProjectionOptions, without_padding
from .cache import KVCache
from .checks import check_count, check_flags, check_tokens


class _Weave:
    """Puts a landmark after every `block_size - 1` tokens of [B, N, C], and takes them out again.

    Padding does not count, and moves to the front.

    Args:
        opened: how many tokens of the first block came earlier; a number, or one for each sequence.
        tight: reads the lengths back from the device, to leave no slot that every sequence pads.
    """

    def __init__(
        self,
        x: Tensor,
        mask: Tensor | None,
        block_size: int,
        opened: Tensor | int = 0,
        tight: bool = False,
    ) -> None:
        batch, length = x.shape[:2]
        self.period, self.length = block_size - 1, length
        self.sequences = torch.arange(batch, device=x.device)[:, None]
        self.mask: Tensor | None = None
        self.closed: Tensor | int
        if mask is None and isinstance(opened, int):
            self.opened, self.closed = opened, (opened + length) // self.period
            self.block_count = self.closed + 1
            self.ranks = torch.arange(opened, opened + length, device=x.device)
            self.places = self.ranks + self.ranks // self.period - opened
            return

        valid = x.new_ones(batch, length, dtype=torch.bool) if mask is None else mask
        before = opened if isinstance(opened, int) else opened[:, None]
        count = valid.sum(1, keepdim=True)
        self.closed = (before + count) // self.period
        self.block_count = length // self.period + 2
        used = count + self.closed
        slots = int(used.max()) if tight and batch else length + length // self.period
        # A woven sequence is the stretch of the whole blocks that ends with the last token.
        shift = before + used - slots
        places = torch.arange(slots, device=x.device)
        self.mask, self.sources = places >= slots - used, (places + shift).clamp(min=0)
        ranks = valid.cumsum(1) - 1 + before
        self.ranks = ranks.where(valid, self.block_count * self.period)
        self.places = (ranks + ranks // self.period - shift).where(valid, slots)

    def blocks(self, x: Tensor) -> Tensor:
        """[B, blocks, block_size - 1, C], with zeros where `x` has no token."""
        size = self.block_count * self.period
        if self.mask is None:
            x = nn.functional.pad(x, (0, 0, self.opened, size - self.opened - self.length))
        else:
            spare = x.new_zeros(len(x), size + 1, x.shape[2])
            x = spare.index_put((self.sequences, self.ranks), x)[:, :size]
        return x.unflatten(1, (self.block_count, self.period))

    def join(self, blocks: Tensor, landmarks: Tensor) -> Tensor:
        """The woven sequence, given `landmarks` [B, blocks, C]."""
        whole = torch.cat([blocks, landmarks[:, :, None]], dim=2).flatten(1, 2)
        if self.mask is None:
            return whole[:, self.opened : self.opened + self.length + self.closed]
        return whole[self.sequences, self.sources]

    def strip(self, woven: Tensor) -> Tensor:
        """The rows of the tokens, and zeros for padding."""
        if self.mask is None:
            return woven.index_select(1, self.places)
        return nn.functional.pad(woven, (0, 0, 0, 1))[self.sequences, self.places]


def insert_landmarks(
    ids: Tensor, landmark_id: int, block_size: int = 64, mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Inserts `landmark_id` after every `block_size - 1` tokens, for a model that embeds it.

    Args:
        ids: integers [B, N].
        landmark_id: an id that the vocabulary keeps for landmarks.
        block_size: the length of a block with its landmark.
        mask: boolean [B, N], False for padding, which does not count. It moves to the front and
            gets the id 0.

    Returns:
        (ids, is_mem, mask), each [B, N + N // (block_size - 1)]; no mask gives None.
    """
    op = "insert_landmarks"
    if ids.ndim != 2 or ids.is_floating_point():
        raise ValueError(
            f"{op}: ids is {ids.dtype} of shape {list(ids.shape)}; expected integers [B, N]"
        )
    if mask is not None and (mask.dtype, mask.shape) != (torch.bool, ids.shape):
        raise ValueError(
            f"{op}: mask is {mask.dtype} of shape {list(mask.shape)}; "
            f"expected torch.bool of shape {list(ids.shape)}"
        )
    if block_size < 2:
        raise ValueError(f"{op}: block_size is {block_size}; expected at least 2")
    weave = _Weave(ids, mask, block_size)
    # The second channel marks the landmarks.
    blocks = weave.blocks(torch.stack([ids, torch.zeros_like(ids)], dim=2))
    landmarks = ids.new_tensor([landmark_id, 1]).expand(*blocks.shape[:2], 2)
    woven = without_padding(weave.join(blocks, landmarks), weave.mask)
    return woven[..., 0].contiguous(), woven[..., 1] != 0, weave.mask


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
        bias: bool = True,
        **options: Unpack[ProjectionOptions],
    ) -> None:
        super().__init__(d_model, num_heads, True, 0.0, bias, **options)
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
        check_tokens(self, "x", x, self.d_model)
        check_flags(self, "mask", mask, x.shape[0], x.shape[1])
        if cache is not None:
            cache.check_room(x)
        if is_mem is None:
            y = self._with_own_landmarks(x, mask, cache)
        else:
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
        return fused_landmark_attention(
            q, k, v, is_mem, None, self.block_size, key_mask=key_mask, top_k=self.top_k
        )

    def new_cache(self, capacity: int | None = None) -> Any:
        return LandmarkCache(capacity)

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, block_size={self.block_size}, top_k={self.top_k}"

    def _with_own_landmarks(
        self, x: Tensor, mask: Tensor | None, cache: LandmarkCache | None
    ) -> Tensor:
        opened = 0 if cache is None else cache.next_position % self.block_size
        weave = _Weave(x, mask, self.block_size, opened, tight=cache is not None)
        blocks = weave.blocks(x)
        sums = blocks.sum(2, dtype=accumulator_dtype(x.dtype))
        if cache is not None and cache.open_sum is not None:
            sums[:, 0] += cache.open_sum
        woven = weave.join(blocks, (sums / weave.period + self.landmark).to(x.dtype))
        y = super().forward(woven, weave.mask, cache=cache)
        if cache is not None:
            cache.open_sum = sums[weave.sequences, weave.closed][:, 0]
        return weave.strip(y)

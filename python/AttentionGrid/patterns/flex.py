"""Patterns from FlexAttention."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .pattern import Pattern
from .rules import blocks, from_mask

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn.attention.flex_attention import BlockMask


def _layout(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """Flags [B, H, rows, columns] for the blocks that each row lists."""
    import torch

    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    layout = indices.new_zeros((*counts.shape, columns + 1), dtype=torch.bool)
    layout.scatter_(-1, torch.where(is_listed, indices, columns).long(), True)
    return layout[(None,) * (4 - layout.ndim)][..., :columns]


def from_block_mask(flex_block_mask: BlockMask) -> Pattern:
    """As FlexAttention reads it: full blocks, and the pairs of partial ones that `mask_mod` allows.

    With a `mask_mod`, which runs on the partial blocks only, the result holds a byte for each pair.
    """
    import torch
    from torch.nn.attention.flex_attention import BlockMask, create_mask, noop_mask

    source: Any = flex_block_mask
    if not isinstance(flex_block_mask, BlockMask):
        raise TypeError(
            f"from_block_mask: flex_block_mask must be a BlockMask, got {type(source).__name__}"
        )
    (nq, nk), (height, width) = source.seq_lengths, source.BLOCK_SIZE
    columns = -(-nk // width)
    partial = _layout(source.kv_num_blocks, source.kv_indices, columns)
    full = torch.zeros_like(partial)
    if source.full_kv_num_blocks is not None:
        full = _layout(source.full_kv_num_blocks, source.full_kv_indices, columns)
    if source.mask_mod is noop_mask and nq == nk and height == width:
        return blocks(partial | full, width)

    dense = full[:, :, :, None, :, None].repeat(1, 1, 1, height, 1, width)
    b, h, row, column = partial.nonzero(as_tuple=True)

    def in_block(block: Tensor, _: Tensor, i: Tensor, j: Tensor) -> Tensor:
        query = (row[block] * height + i).clamp(max=nq - 1)
        key = (column[block] * width + j).clamp(max=nk - 1)
        return source.mask_mod(b[block], h[block], query, key)

    if len(b) > 0:
        cells = create_mask(in_block, len(b), 1, height, width, dense.device)
        dense[b, h, row, :, column, :] = cells[:, 0]
    return from_mask(dense.flatten(4).flatten(2, 3)[:, :, :nq, :nk])

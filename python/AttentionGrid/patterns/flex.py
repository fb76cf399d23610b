"""Patterns from FlexAttention."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from .pattern import Pattern, whole_number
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


def _varies(mask_mod: Any, axis: int) -> bool:
    """Whether `mask_mod` reads b (axis 0) or h (axis 1), and has an answer for a second one."""
    import torch
    from torch.overrides import TorchFunctionMode
    from torch.utils._pytree import tree_leaves

    indices = list(torch.eye(4, dtype=torch.int64, device="cpu")[axis])
    readers = []

    class Watch(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            # `and_masks` starts from `b.new_ones(())`, which takes only its device.
            is_blind = re.fullmatch(r"new_\w+|\w+_like|__get__", func.__name__)
            if not is_blind and any(x is indices[axis] for x in tree_leaves((args, kwargs))):
                readers.append(func)
            return func(*args, **(kwargs or {}))

    try:
        with Watch():
            mask_mod(*indices)
    except IndexError:  # Its tables hold one sequence or head.
        return False
    return bool(readers)


def _size(name: str, given: int | None, source: Any, layout: Tensor) -> int:
    """How many sequences or heads `mask_mod` must be asked about."""
    axis = ("batch", "heads").index(name)
    held = layout.shape[axis]
    if given is None:
        if held == 1 and _varies(source.mask_mod, axis):
            raise ValueError(
                f"from_block_mask: mask_mod reads {name[0]}, but the mask was made with "
                f"{name[0].upper()} = None or 1; pass the queries' size as {name}="
            )
        return held
    if whole_number(f"from_block_mask: {name}", given) < 1 or held not in (1, given):
        raise ValueError(
            f"from_block_mask: {name} must be positive and fit the mask's {held}, got {given}"
        )
    return given


def from_block_mask(
    flex_block_mask: BlockMask, *, batch: int | None = None, heads: int | None = None
) -> Pattern:
    """Shows the pairs that a `BlockMask` of FlexAttention shows.

    These are its full blocks, and the pairs of its partial blocks that `mask_mod` allows. The
    pattern holds a byte for each pair, unless the mask is square, with square blocks and no
    `mask_mod`. Build it once, outside `torch.compile`.

    Args:
        flex_block_mask: The mask.
        batch: The batch size of the queries. A mask that was made with `B=None` does not record it,
            so it is needed if `mask_mod` reads b.
        heads: The number of query heads, which is likewise needed if `mask_mod` reads h.

    Returns:
        The pattern.

    Examples:
        >>> from torch.nn.attention.flex_attention import create_block_mask
        >>> mask = create_block_mask(lambda b, h, i, j: j <= i, None, None, 4, 4, device="cpu")
        >>> ag.patterns.from_block_mask(mask).density(4, 4)
        0.625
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
    sizes = _size("batch", batch, source, partial), _size("heads", heads, source, partial)
    partial, full = (x.expand(*sizes, -1, -1) for x in (partial, full))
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

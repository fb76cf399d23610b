"""Reads the masks and positions of a block. `owner` is the layer that an error names."""

import torch
from torch import Tensor

from ...layers.checks import refusal


def read_mask(
    owner: object, mask: Tensor | None, x: Tensor, past: int, slots: int | None
) -> Tensor | None:
    """Boolean [B, 1, 1 or N, N or past + N]. `slots` is the size of the cache, if there is one."""
    if mask is None:
        return None
    batch, length, _ = x.shape
    keys = (length,) if slots is None else (length, past + length, slots)
    shape = (mask.shape[0], 1, 1, mask.shape[1]) if mask.ndim == 2 else mask.shape
    sizes = ((batch, 1), (1,), (1, length), keys)
    if len(shape) != 4 or any(n not in fits for n, fits in zip(shape, sizes, strict=True)):
        expected = f"[{batch}, K] or [{batch}, 1, 1 or {length}, K] with K in {sorted({*keys})}"
        raise refusal(owner, "attention_mask", f"of shape {list(mask.shape)}", expected)
    if mask.device != x.device:
        raise refusal(owner, "attention_mask", f"on {mask.device}", str(x.device))
    mask = mask.reshape(shape)[..., : past + length]
    return (mask if mask.dtype is torch.bool else mask > 0).expand(batch, -1, -1, -1)


def read_positions(owner: object, ids: Tensor | None, x: Tensor, past: int) -> Tensor:
    """Integers [1 or B, N]."""
    batch, length, _ = x.shape
    if ids is None:
        return torch.arange(past, past + length, device=x.device)[None]
    fits = ids.ndim == 2 and ids.shape[0] in (1, batch) and ids.shape[1] == length
    if not (fits and ids.dtype in (torch.int32, torch.int64)):
        raise refusal(owner, "position_ids", ids, f"integers of shape [1 or {batch}, {length}]")
    return ids

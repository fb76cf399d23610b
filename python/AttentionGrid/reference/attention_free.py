"""The Attention Free Transformer: one softmax over the keys for each query and channel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .softmax import softmax_over


def dense_band(band: Tensor, length: int) -> Tensor:
    """[..., T or 1, 2s - 1] as [..., T, T]."""
    radius = band.shape[-1] // 2
    t = torch.arange(length, device=band.device)
    offsets = t - t[:, None]
    rows = t[:, None] if band.shape[-2] == length else torch.zeros_like(offsets)
    entries = band[..., rows, (offsets + radius).clamp(0, 2 * radius)]
    return entries.where(offsets.abs() <= radius, 0)


def _dense_kernel(kernel: Tensor, image: Sequence[int], causal: bool) -> Tensor:
    """[H, taps] or [H, taps, taps] as [T, T, H], for tokens on a grid of the sizes `image`."""
    grids = torch.meshgrid(*(torch.arange(n, device=kernel.device) for n in image), indexing="ij")
    taps, inside = [], kernel.new_ones((), dtype=torch.bool)
    for grid, size in zip(grids, kernel.shape[1:], strict=True):
        tap = grid.flatten() - grid.flatten()[:, None] + (size - 1 if causal else size // 2)
        inside = inside & (tap >= 0) & (tap < size)
        taps.append(tap.clamp(0, size - 1))
    return kernel.movedim(0, -1)[tuple(taps)].where(inside[..., None], 0)


def aft(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    bias: Tensor | None = None,
    band: Tensor | None = None,
    kernel: Tensor | None = None,
    causal: bool = False,
    key_mask: Tensor | None = None,
) -> Tensor:
    """With a `kernel` it is `aft_conv`, on [B, T, C] or [B, Y, X, C]."""
    shape = q.shape
    q, k, v = (x.flatten(1, -2) for x in (q, k, v))
    length = q.shape[1]
    w = q.new_zeros(length, length, 1)
    if kernel is not None:
        w = _dense_kernel(kernel, shape[1:-1], causal)
    elif band is not None:
        w = dense_band(band, length)[..., None]
    elif bias is not None:
        w = bias[..., None]
    visible = w != -torch.inf
    if causal:
        visible = visible & torch.ones_like(w[..., 0], dtype=torch.bool).tril()[..., None]
    if key_mask is not None:
        visible = visible & key_mask.flatten(1)[:, None, :, None]
    shares = softmax_over(k[:, None] + w.to(k.dtype), visible, axis=-2)
    values = v.unflatten(2, (k.shape[2], -1))
    return (q.sigmoid() * torch.einsum("btjh,bjhd->bthd", shares, values).flatten(2)).reshape(shape)

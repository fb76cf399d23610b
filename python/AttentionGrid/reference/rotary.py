"""Rotary position embedding, on [B, H, N, D]."""

import torch
from torch import Tensor


def rotary_embedding(
    x: Tensor,
    positions: Tensor | int = 0,
    rotary_dim: int | None = None,
    base: float = 10000.0,
    interleaved: bool = False,
) -> Tensor:
    """The angles are always exact; the products are in the dtype of x."""
    if isinstance(positions, int):
        positions = positions + torch.arange(x.shape[2], device=x.device)
    dim = x.shape[3] if rotary_dim is None else rotary_dim
    frequencies = base ** -(torch.arange(0, dim, 2, device=x.device).double() / dim)
    angles = torch.atleast_2d(positions)[:, None, :, None] * frequencies
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    half = dim // 2
    a, b = (x[..., 0:dim:2], x[..., 1:dim:2]) if interleaved else (x[..., :half], x[..., half:dim])
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2)
    return torch.cat([turned.flatten(-2), x[..., dim:]], -1)

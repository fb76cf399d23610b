"""What int8 rows of keys and values stand for."""

import torch
from torch import Tensor


def _scaled(units: Tensor, rows: Tensor) -> Tensor:
    return units.double() * rows[..., -4:].clone(memory_format=torch.contiguous_format).view(
        torch.float32
    )


def dequantize_kv(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """In float64. A row has codes, in a key a factor of four bits for each four, and a scale."""
    width = k.shape[3] // 9 * 8
    packed = k[..., width:-4].long()
    factors = torch.stack([packed & 15, packed >> 4 & 15], -1).flatten(-2)
    return _scaled(k[..., :width] * factors.repeat_interleave(4, -1), k), _scaled(v[..., :-4], v)

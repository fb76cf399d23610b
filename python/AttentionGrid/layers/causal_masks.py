"""Recognises the usual causal mask of a short sequence, in less time than one operator takes."""

from functools import lru_cache
from typing import Any

import numpy
import torch
from torch import Tensor

from .padding import is_readable

_DTYPES = (torch.bool, torch.float32)
_LONGEST = 512


def is_small_triangle(mask: Tensor, above: bool | float, below: bool | float) -> bool:
    """Whether `mask`, [N, N] or [N, N, 1], is known to hold `above` above its diagonal and `below`
    everywhere else."""
    if not (is_readable(mask) and type(mask) is Tensor and mask.dtype in _DTYPES):
        return False
    size, columns, *_ = mask.shape
    if size > _LONGEST or columns != size or mask.numel() != size * size:
        return False
    values = mask.numpy(force=True)
    return values.tobytes() == _triangle(size, values.dtype, above, below)


@lru_cache(8)
def _triangle(size: int, dtype: Any, above: bool | float, below: bool | float) -> bytes:
    return numpy.where(numpy.tri(size, dtype=bool), below, above).astype(dtype).tobytes()

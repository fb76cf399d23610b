"""The machine's limits, as calls that are timed beside the contenders."""

from functools import cache, partial
from typing import NamedTuple

import torch

from AttentionGrid import _native
from AttentionGrid.reference import dtype_name

from .timing import Call

# More than the last-level cache of a CPU or a GPU, so that the data comes from memory.
UNCACHED_BYTES = 1 << 29


class Limit(NamedTuple):
    """A call that does `work` operations or bytes as fast as they can be done."""

    call: Call
    work: float


def arithmetic(device: str, dtype: torch.dtype) -> Limit:
    """Multiply-adds on torch's threads, or a large cuBLAS product."""
    if device == "cuda":
        size = 8192
        a, b, product = (torch.randn(size, size, dtype=dtype, device=device) for _ in range(3))
        return Limit(partial(torch.mm, a, b.T, out=product), 2.0 * size**3)
    loop = partial(_native.probe_multiply_add, dtype_name(dtype), 1 << 23)
    return Limit(loop, loop())


@cache
def _ones(count: int) -> torch.Tensor:
    return torch.ones(count)


def bandwidth(device: str) -> Limit:
    """A read on torch's threads, or a device copy, counted in both directions."""
    if device == "cuda":
        source = torch.randn(UNCACHED_BYTES // 2, device=device)
        return Limit(partial(torch.empty_like(source).copy_, source), 2.0 * source.nbytes)
    data = _ones(UNCACHED_BYTES // 4)
    return Limit(partial(_native.probe_read, data), data.nbytes)

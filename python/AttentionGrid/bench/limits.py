"""The machine's limits, as calls that are timed beside the contenders."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from AttentionGrid import _native
from AttentionGrid.bench.case import Limit

# More than the last-level cache of a CPU or a GPU, so that the data comes from memory.
UNCACHED_BYTES = 1 << 29


def _side_by_side(tasks: Sequence[Callable[[], float]]) -> Limit:
    """Runs each task on a thread of its own. A task returns the work that it did."""
    pool = ThreadPoolExecutor(len(tasks))

    def call() -> float:
        others = [pool.submit(task) for task in tasks[1:]]
        return tasks[0]() + sum(other.result() for other in others)

    return Limit(call, call(), own_threads=True)


def arithmetic(device: str, dtype: torch.dtype) -> Limit:
    """Multiply-adds on as many threads as torch uses, or a large cuBLAS product."""
    if device == "cuda":
        size = 8192
        a, b, product = (torch.randn(size, size, dtype=dtype, device=device) for _ in range(3))
        return Limit(partial(torch.mm, a, b.T, out=product), 2.0 * size**3)
    loop = partial(_native.probe_multiply_add, str(dtype).removeprefix("torch."), 1 << 23)
    return _side_by_side([loop] * torch.get_num_threads())


def bandwidth(device: str) -> Limit:
    """A read on as many threads as torch uses, or a device copy, counted in both directions."""
    if device == "cuda":
        source = torch.randn(UNCACHED_BYTES // 2, device=device)
        return Limit(partial(torch.empty_like(source).copy_, source), 2.0 * source.nbytes)

    threads = torch.get_num_threads()
    passes = 1 + threads // 4  # So that starting many threads stays a small part of the time.

    def read(part: Tensor) -> float:
        for _ in range(passes):
            _native.probe_read(part)
        return passes * part.nbytes

    parts = torch.ones(UNCACHED_BYTES // 4).chunk(threads)
    return _side_by_side([partial(read, part) for part in parts])

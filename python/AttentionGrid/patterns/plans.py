"""The plans that are kept between calls."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from .. import _native
from .pattern import whole_number


class PlanCacheInfo(NamedTuple):
    """A pattern has a plan for each branch. Bands, such as `causal` and `window`, need none."""

    built: int
    """Plans built so far in this process, kept or not."""
    reused: int
    """Times that a kept plan has served."""
    plans: int
    """Plans kept now."""
    bytes: int
    """Their memory, with the copies of their tensors."""
    max_bytes: int


def plan_cache_info() -> PlanCacheInfo:
    """How many plans were built and reused, and what is kept now.

    Example:
        >>> before = patterns.plan_cache_info()
        >>> attention(q, k, v, patterns.documents(ids)).sum().backward()
        >>> patterns.plan_cache_info().built - before.built
        1
    """
    return PlanCacheInfo(*_native.plan_cache_info())


def set_plan_cache_limit(max_bytes: int) -> None:
    """Bounds the memory of kept plans, which is 64 MiB at first. 0 frees all and keeps no more.

    Example:
        >>> patterns.set_plan_cache_limit(256 * 2**20)
    """
    if not 0 <= whole_number("set_plan_cache_limit: max_bytes", max_bytes) <= sys.maxsize:
        raise ValueError(
            f"set_plan_cache_limit: max_bytes must be between 0 and {sys.maxsize}, got {max_bytes}"
        )
    _native.set_plan_cache_limit(int(max_bytes))


@contextmanager
def one_step() -> Iterator[None]:
    """No plan that this thread builds is freed with its tensors until the block ends."""
    _native.begin_step()
    try:
        yield
    finally:
        _native.end_step()

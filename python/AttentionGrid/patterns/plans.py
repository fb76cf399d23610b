"""The plans that are kept between calls."""

import sys
from typing import NamedTuple

from .. import _native
from .pattern import whole_number


class PlanCacheInfo(NamedTuple):
    """The result of `plan_cache_info`."""

    built: int
    reused: int
    plans: int
    bytes: int
    max_bytes: int


def plan_cache_info() -> PlanCacheInfo:
    """Tells how many plans were built and reused, and what is kept now.

    A pattern has a plan for each branch. Bands, such as `causal` and `window`, need none.

    Returns:
        A named tuple. `built` counts the plans that this process has built, kept or not, and
        `reused` the times that a kept one has served. `plans` is the number that are kept now,
        `bytes` their memory with the copies of their tensors, and `max_bytes` its limit.

    Examples:
        >>> x = torch.randn(4, 1, 1024, 8, requires_grad=True)
        >>> pattern = ag.patterns.documents(torch.randint(8, (4, 1024)))
        >>> before = ag.patterns.plan_cache_info()
        >>> ag.attention(x, x, x, pattern).sum().backward()
        >>> ag.patterns.plan_cache_info().built - before.built
        1
    """
    return PlanCacheInfo(*_native.plan_cache_info())


def set_plan_cache_limit(max_bytes: int) -> None:
    """Bounds the memory of the plans that are kept between calls.

    Args:
        max_bytes: The limit, which is 64 MiB at first. 0 frees all plans and keeps no more.

    Examples:
        >>> ag.patterns.set_plan_cache_limit(64 * 2**20)
        >>> ag.patterns.plan_cache_info().max_bytes
        67108864
    """
    if not 0 <= whole_number("set_plan_cache_limit: max_bytes", max_bytes) <= sys.maxsize:
        raise ValueError(
            f"set_plan_cache_limit: max_bytes must be between 0 and {sys.maxsize}, got {max_bytes}"
        )
    _native.set_plan_cache_limit(int(max_bytes))

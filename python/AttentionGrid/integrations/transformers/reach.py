"""How far back a pattern lets a causal query see."""

import math
from typing import Any, NamedTuple

from ...patterns import Pattern
from ...patterns.pattern import fold


class Reach(NamedTuple):
    """A query sees itself, the `window` tokens before it and the first `sinks` tokens."""

    window: int
    sinks: int = 0


_ALL = (math.inf, 0)


def reach_of(pattern: Pattern) -> Reach | None:
    """None unless the pattern is, on a causal layer, exactly a window or one with a prefix."""
    found = fold(pattern, _of_rule, _joined)
    return Reach(*found) if found is not None and 0 <= found[0] < math.inf else None


def _of_rule(kind: str, numbers: tuple[int, int], tensors: tuple[Any, ...]) -> Any:
    if kind == "window" and min(numbers) >= 0:
        return numbers[0], 0
    if kind == "prefix" and not tensors:
        return -1, max(numbers[0], 0)
    return _ALL if kind == "causal" else None


def _joined(a: Any, b: Any, kind: str) -> Any:
    if a is None or b is None:
        return None
    if kind == "either":
        return max(a[0], b[0]), max(a[1], b[1])
    if math.inf in (a[0], b[0]) or a[1] == b[1]:
        return min(a, b)
    return None

"""Counts of the calls that our kernels ran, and of those that were left to PyTorch."""

from collections import Counter
from threading import Lock
from typing import Self

from .internals import is_in_compiler

OPEN: list["Report"] = []
"""A caller tests this before it counts, so that counting is free while it is empty."""
_LOCK = Lock()


class Report:
    """What ran in any thread while the report was open.

    Attributes:
        calls: how often each op of ours ran. A backward pass counts as `NAME_backward`.
        passed_over: how many attention calls were left to PyTorch, for each reason.
    """

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self.passed_over: Counter[str] = Counter()

    def __enter__(self) -> Self:
        with _LOCK:
            OPEN.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        with _LOCK:
            OPEN.remove(self)

    def __repr__(self) -> str:
        lines = [f"{n} on AttentionGrid: {op}" for op, n in self.calls.most_common()]
        lines += [f"{n} left to PyTorch: {why}" for why, n in self.passed_over.most_common()]
        return "\n".join(lines) or "no attention calls"


def report() -> Report:
    """Returns a context manager that counts what runs on our kernels, and what is left to PyTorch.

    It counts the calls of all threads while it is open.

    Returns:
        The report. Its counter `calls` says how often each op ran, with a backward pass as
        `NAME_backward`. Its counter `passed_over` says how many attention calls were left to
        PyTorch, for each reason. Printing the report lists both.

    Examples:
        >>> q = torch.randn(1, 2, 10, 16)
        >>> with ag.report() as ran:
        ...     out = ag.attention(q, q, q)
        >>> ran
        1 on AttentionGrid: attention
    """
    return Report()


def count_call(op: str) -> None:
    with _LOCK:
        for each in OPEN:
            each.calls[op] += 1


def is_counting() -> bool:
    """False for code that is being compiled, which must not depend on what is open."""
    return not is_in_compiler() and bool(OPEN)


def count_passed_over(reason: str, calls: int = 1) -> None:
    if calls and is_counting():
        with _LOCK:
            for each in OPEN:
                each.passed_over[reason] += calls

"""Times several calls in turn, so that a machine whose speed drifts slows them all alike."""

import math
import statistics
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import torch

from AttentionGrid import _native

from .case import Case

Call = Callable[[], Any]
Clock = Callable[[Call, int], float]

# After a parallel region torch's idle threads spin for some milliseconds, on the cores that another
# runtime's pool is about to need.
SPIN_SECONDS = 0.025


class InTurns:
    """A call that goes round several, each on a copy of the inputs."""

    def __init__(self, calls: Iterable[Call]) -> None:
        self._turns = cycle(list(calls))

    def __call__(self) -> Any:
        return next(self._turns)()


@dataclass(frozen=True)
class InCpp:
    """A call of which only our ops count, run as a C++ program runs them: in a loop in C++, with
    the library's own threads, into results that exist."""

    call: Call

    def __call__(self) -> Any:
        return _native.time_ops(self.call, 1)[0]

    def seconds(self, repeats: int) -> float:
        calls, each = (repeats, 1) if isinstance(self.call, InTurns) else (1, repeats)
        return sum(_native.time_ops(self.call, each)[1] for _ in range(calls))


@dataclass(frozen=True)
class Within:
    """A call in a context that a program enters once, so that entering it is not timed."""

    call: Call
    context: Callable[[], AbstractContextManager[Any]]

    def __call__(self) -> Any:
        with self.context():
            return self.call()

    def seconds(self, repeats: int) -> float:
        with self.context():
            self.call()  # The first call after the switch fills the dispatcher's caches.
            return cpu_clock(self.call, repeats)


def cpu_clock(call: Call, repeats: int) -> float:
    if isinstance(call, InCpp | Within):
        return call.seconds(repeats)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return time.perf_counter() - start


def cuda_clock(call: Call, repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


@dataclass(frozen=True)
class Pace:
    """A short call is repeated to fill `turn` seconds. Rounds end after `budget` seconds."""

    clock: Clock
    turn: float
    budget: float
    most_rounds: int

    @staticmethod
    def of(case: Case, quick: bool) -> "Pace":
        if case.device == "cuda":
            return Pace(cuda_clock, turn=0.01, budget=0.5, most_rounds=4 if quick else 8)
        if case.swept:
            return Pace(cpu_clock, turn=0.0075, budget=0.4, most_rounds=9)
        return Pace(cpu_clock, turn=0.03, budget=1.5 if quick else 5, most_rounds=15)


def time_in_turn(
    calls: Mapping[str, Call], pace: Pace, own_threads: Collection[str] = ()
) -> dict[str, list[float]]:
    """The seconds that each call took in each round. The calls have been run before."""

    def take_turn(name: str, repeats: int) -> float:
        if name in own_threads:
            time.sleep(SPIN_SECONDS)
        if repeats > 1:
            calls[name]()  # Wakes the threads, or keeps the GPU busy while the clock starts.
        return pace.clock(calls[name], repeats) / repeats

    first = {name: take_turn(name, 1) for name in calls}
    if sum(first.values()) > pace.budget:
        return {name: [seconds] for name, seconds in first.items()}

    repeats = {name: math.ceil(pace.turn / max(seconds, 1e-6)) for name, seconds in first.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order = list(calls)
    spent = 0.0
    for finished in range(pace.most_rounds):
        if finished >= 3 and spent > pace.budget:
            break
        for name in order:
            samples[name].append(take_turn(name, repeats[name]))
            spent += samples[name][-1] * repeats[name]
        order.reverse()  # No call always inherits the heat and the caches of the same other one.
    return samples


def median_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """The median over rounds of the ratio within a round."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))

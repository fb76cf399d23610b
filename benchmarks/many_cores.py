"""How busy would the tasks of each row of the benchmark keep many processors?

The ops divide their work for that many workers, and one thread runs and times every task. Each task
then goes to the worker that is free first, and all workers wait at the end of a parallel loop and
during the work between loops. This counts neither Python nor PyTorch's own ops, and it knows
nothing of memory bandwidth, of waking threads or of tasks that wait for each other. It is thus an
upper bound.
"""

import argparse
import heapq
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from AttentionGrid import _native
from AttentionGrid.bench import runner

LEAST_BUSY = 0.6
SHORTEST = 2e-3  # Seconds of processor time, which is 1 ms on two cores.


@dataclass(frozen=True)
class Loop:
    """A parallel loop, with the seconds of each task."""

    workers: int
    tasks: Sequence[float]

    @property
    def duration(self) -> float:
        ends = [0.0] * self.workers
        for task in self.tasks:
            heapq.heapreplace(ends, ends[0] + task)
        return max(ends)


@dataclass(frozen=True)
class Census:
    """The work of one call: its loops, and the seconds outside them."""

    workers: int
    serial: float
    loops: Sequence[Loop]

    @staticmethod
    def take(call: Callable[[], object], workers: int, rounds: int = 2) -> "Census":
        """Keeps the least time of each task, after one call that fills the caches."""
        call()
        runs = [_native.time_tasks(call, workers) for _ in range(rounds)]
        serial = min(seconds - sum(sum(x) for _, x in loops) for seconds, loops in runs)
        loops = [
            Loop(same[0][0], [min(x) for x in zip(*(tasks for _, tasks in same), strict=False)])
            for same in zip(*(loops for _, loops in runs), strict=False)
        ]
        return Census(workers, serial, loops)

    @property
    def work(self) -> float:
        return self.serial + sum(sum(loop.tasks) for loop in self.loops)

    @property
    def busy(self) -> float:
        return self.work / self.workers / (self.serial + sum(x.duration for x in self.loops))

    def __str__(self) -> str:
        """Names the three loops that take longest."""
        longest = sorted(self.loops, key=lambda loop: -loop.duration)[:3]
        parts = [f"{x.duration * 1e6:.0f} us in {len(x.tasks)} tasks" for x in longest]
        return f"{self.work * 1e3:.1f} ms of work; serial {self.serial * 1e6:.0f} us, " + (
            ", ".join(parts) + f" ({len(self.loops)} loops)"
        )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for flag in ("--mechanism", "--dtype", "--match"):
        parser.add_argument(flag, nargs="+", default=[], help="as in attentiongrid bench")
    parser.add_argument("--workers", type=int, default=64, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=11)
    given = parser.parse_args()
    if given.workers < 1:
        parser.error(f"--workers is {given.workers}; expected at least 1")
    try:
        filters = runner.Filters(False, given.mechanism, given.dtype, given.match)
        cases = runner.fixed_cases("cpu", given.seed, filters)
    except ValueError as error:
        parser.error(str(error))

    shares = []
    # The isolated rows measure memory, and take many seconds for each call.
    for case in (case for case in cases if not case.isolated):
        torch.manual_seed(given.seed)
        census = Census.take(case.prepare(case, **case.options).ours, given.workers)
        if census.work >= SHORTEST:
            shares.append(census.busy)
            print(f"{census.busy:4.0%}  {case.name}: {census}", flush=True)
    idle = sum(share < LEAST_BUSY for share in shares)
    print(f"{idle} of {len(shares)} rows keep {given.workers} workers under {LEAST_BUSY:.0%} busy")
    return int(idle > 0)


if __name__ == "__main__":
    sys.exit(main())

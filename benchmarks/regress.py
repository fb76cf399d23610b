"""Is any row of the benchmark more than 3% slower here than in another checkout?

Two interpreters take turns at our side of each row. Both run this tree's benchmark, each on its own
library. The exit status is 1 if a row is slower or fails.
"""

import argparse
import importlib.util
import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import AttentionGrid

# Before anything imports them, these two packages are taken from this tree.
for name in ("reference", "bench") if "--serve" in sys.argv else ():
    source = Path(__file__).resolve().parents[1] / "python/AttentionGrid" / name / "__init__.py"
    spec = importlib.util.spec_from_file_location(f"AttentionGrid.{name}", source)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

from AttentionGrid.bench import runner, timing  # noqa: E402
from AttentionGrid.bench.compare import explain  # noqa: E402

SLOWEST = 1.03


def _remote_clock(call: Callable[..., float], repeats: int) -> float:
    return call(repeats)


# A row that seems slower at a glance is timed again for longer, and the second result counts.
GLANCE = timing.Pace(_remote_clock, turn=0.01, budget=0.3, most_rounds=4)
CLOSE_LOOK = timing.Pace(_remote_clock, turn=0.02, budget=3, most_rounds=12)


def serve(seed: int) -> None:
    """Answers a row's name by preparing it, and a number with the seconds of so many calls."""
    answers, sys.stdout = sys.stdout, sys.stderr
    print("timing", Path(AttentionGrid.__file__).parent)
    cases = {case.name: case for case in runner.fixed_cases("cpu", seed, runner.Filters())}
    for request in map(json.loads, sys.stdin):
        try:
            if isinstance(request, str):
                torch.manual_seed(seed)
                case, request = cases[request], 1  # The first call is not one of the timed ones.
                ours = case.prepare(case, **case.options).ours
            answer: float | str = timing.cpu_clock(ours, request)
        except Exception as error:
            answer = explain(error)
        print(json.dumps(answer), file=answers, flush=True)


def ask(servers: list[Any], request: str | int = 1) -> float:
    for server in servers:
        print(json.dumps(request), file=server.stdin, flush=True)
    answers = [server.stdout.readline() for server in servers]
    if not all(answers):
        sys.exit("regress.py: an interpreter has ended")
    for answer, error in zip(map(json.loads, answers), (RuntimeError, LookupError), strict=False):
        if isinstance(answer, str):
            raise error(answer)
    return answer


def compare(servers: list[Any], name: str) -> tuple[float, str]:
    """The median of this checkout's time over the other's, and a line about it."""
    ask(servers, name)
    calls = {"here": partial(ask, servers[:1]), "there": partial(ask, servers[1:])}
    for pace in (GLANCE, CLOSE_LOOK):
        here, there = timing.time_in_turn(calls, pace, own_threads=calls).values()
        if (ratio := timing.median_ratio(here, there)) <= SLOWEST:
            break
    times = " against ".join(f"{statistics.median(x) * 1e3:.4g} ms" for x in (here, there))
    return ratio, f"{ratio:6.3f}  {name}: {times}, {len(here)} rounds"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the interpreter that has the other checkout installed")
    for flag in ("--mechanism", "--dtype", "--match"):
        parser.add_argument(flag, nargs="+", default=[], help="as in attentiongrid bench")
    parser.add_argument("--seed", type=int, default=11)
    given = parser.parse_args()
    try:
        filters = runner.Filters(False, given.mechanism, given.dtype, given.match)
        cases = runner.fixed_cases("cpu", given.seed, filters)
    except ValueError as error:
        parser.error(str(error))
    # The isolated rows measure memory, and take many seconds for each call.
    if not (names := [case.name for case in cases if not case.isolated]):
        parser.error("no timed row passes the filters")

    start = partial(subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    arguments, results = [__file__, "--serve", str(given.seed)], []
    with start([given.python, *arguments]) as there, start([sys.executable, *arguments]) as here:
        for name in names:
            try:
                results.append(compare([here, there], name))
            except LookupError as error:  # An older library lacks what the row times.
                print(f"leaving out {name}, which fails there: {error}", file=sys.stderr)
                continue
            except RuntimeError as error:
                results.append((float("inf"), f"failed  {name}: {error}"))
            print(results[-1][1], file=sys.stderr)
    print(*(line for _, line in sorted(results, reverse=True)), sep="\n")
    slower = sum(ratio > SLOWEST for ratio, _ in results)
    print(f"{slower} of {len(results)} rows failed or are over {SLOWEST - 1:.0%} slower")
    return int(slower > 0)


if __name__ == "__main__":
    if "--serve" in sys.argv:
        serve(int(sys.argv[2]))
    else:
        sys.exit(main())

"""The options and the report."""

import argparse
import contextlib
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import torch

from AttentionGrid import available_isas, built_with_cuda

from .case import Family
from .isolation import THREADS, Row, run_family
from .other_cases import hierarchical
from .softmax_cases import decode, dense, large, options, paged, sparse, strides

ATTENTION: list[Family] = [dense, sparse, options, strides, large, decode, paged, hierarchical]
FAMILIES: list[Family] = ATTENTION + [
    family
    for path in sorted(Path(__file__).parent.glob("*_cases.py"))
    for family in getattr(import_module(f".{path.stem}", __package__), "FAMILIES", ())
]
MOST_PROCESSES = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = [family.__name__ for family in FAMILIES]
    parser.description = (
        "Runs every kernel that this machine can against float64. The exit status is 1 if one is "
        "wrong, raises, crashes or hangs."
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="default: cpu")
    parser.add_argument("--family", nargs="+", choices=names, default=names, help="only these")
    parser.add_argument("--kernels", nargs="+", help="only these ISAs, or portable or hopper")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for a case; default: 60")
    parser.add_argument("--json", action="store_true", help="print JSON, and the table to stderr")


def _kernel_sets(device: str) -> list[str]:
    if device == "cpu":
        return available_isas()
    if not built_with_cuda():
        raise ValueError("--device cuda needs a build with the CUDA kernels")
    if not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU, and torch sees none")
    return ["portable", "hopper"] if torch.cuda.get_device_capability() == (9, 0) else ["portable"]


def _chosen(arguments: argparse.Namespace) -> list[tuple[Family, str]]:
    if not 0 < arguments.timeout <= 86_400:
        raise ValueError(f"--timeout must be above 0 and at most a day, got {arguments.timeout:g}")
    present = _kernel_sets(arguments.device)
    if absent := set(arguments.kernels or []) - set(present):
        raise ValueError(f"cannot run {', '.join(sorted(absent))} here, only {', '.join(present)}")
    chosen = [
        (family, kernels)
        for family in FAMILIES
        for kernels in present
        if family.__name__ in arguments.family
        and kernels in (arguments.kernels or present)
        and (kernels != "hopper" or family in ATTENTION)
    ]
    if not chosen:
        raise ValueError("the Hopper kernels serve none of these families")
    return chosen


def _table(rows: list[Row]) -> str:
    cells = {(row.family, row.kernels): row.status for row in rows}
    columns = list(dict.fromkeys(row.kernels for row in rows))
    lines = [["", *columns]]
    for family in dict.fromkeys(row.family for row in rows):
        lines.append([family, *(cells.get((family, kernels), "-") for kernels in columns)])
    return "\n".join(" ".join(f"{cell:<13}" for cell in line).rstrip() for line in lines)


def run(arguments: argparse.Namespace) -> int:
    try:
        chosen = _chosen(arguments)
    except ValueError as error:
        print(f"attentiongrid check: {error}", file=sys.stderr)
        return 2

    def check(job: tuple[Family, str]) -> Row:
        row = run_family(job[0], arguments.device, job[1], arguments.timeout)
        lines = [f"{row.family} on {row.kernels}: {row.status}", *row.failures]
        print("\n  ".join(lines) + "\n", end="", file=sys.stderr)
        return row

    processes = min(-(-(os.cpu_count() or 1) // THREADS), MOST_PROCESSES)
    rows = []
    with ThreadPoolExecutor(processes) as pool, contextlib.suppress(KeyboardInterrupt):
        for row in pool.map(check, chosen):  # Ctrl-C keeps the rows that are done.
            rows.append(row)
    failures = [f"{row.family} on {row.kernels}: {text}" for row in rows for text in row.failures]
    count = f"{sum(row.passed for row in rows)} cases passed, {len(failures)} failed"
    if interrupted := len(rows) < len(chosen):
        count += f"; interrupted after {len(rows)} of {len(chosen)} cells"
    print(_table(rows), "", *failures, count, sep="\n", file=sys.stderr if arguments.json else None)
    if arguments.json:
        report = {"device": arguments.device, "complete": not interrupted}
        print(json.dumps(report | {"rows": [asdict(row) for row in rows]}, indent=2))
    return 130 if interrupted else int(bool(failures))

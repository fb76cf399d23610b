"""Rows as a line of progress, as a table and as JSON."""

import json
import math
import sys
from collections import Counter
from dataclasses import asdict
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from .case import DTYPE_NAMES
from .compare import Measurement
from .runner import Row
from .scaling import Point


def _scaled(value: float, units: list[str]) -> str:
    """Three significant digits, in the fitting one of units that grow by thousands."""
    value = float(f"{value:.3g}")
    step = min(max(int(math.log10(value) // 3), 0), len(units) - 1)
    return f"{value / 1000**step:g} {units[step]}"


def duration(seconds: float | None) -> str:
    return "" if seconds is None else _scaled(seconds * 1e6, ["us", "ms", "s"])


def _rate(rate: float, unit: str) -> str:
    return _scaled(rate / 1e9, [f"G{unit}/s", f"T{unit}/s"])


def _other_figures(result: Measurement) -> list[str]:
    shares = {name: x for name, x in result.shares.items() if name not in result.limit_rates}
    parts = [f"{share:.0%} of the {name}" for name, share in shares.items()]
    for name, seconds in result.attention_seconds.items():
        parts.append(f"{name} spends {duration(seconds)} in attention")
    parts += [f"{x:.1f}x less memory than {name}" for name, x in result.memory_ratios.items()]
    return parts if result.memory is None else [*parts, f"adds {result.memory:.2f}x qkv"]


def line(row: Row) -> str:
    """A row with all of its peers, to be printed as soon as it is measured."""
    result = row.measurement
    if result.seconds is None:
        return f"{row.case.name}: failed: {result.failure}"

    def pace(seconds: float) -> str:
        return _rate(result.work / seconds, result.unit) if result.work else duration(seconds)

    parts = [duration(result.seconds) + (f", {pace(result.seconds)}" if result.work else "")]
    for name, rate in result.limit_rates.items():
        parts.append(f"{result.shares[name]:.0%} of {name} ({_rate(rate, result.unit)})")
    for name, seconds in result.peer_seconds.items():
        parts.append(f"{result.ratios[name]:.2f}x {name} ({pace(seconds)})")
    parts += [f"no {name}" for name in result.missing]
    parts += [*_other_figures(result), f"error {result.error:.0e}", row.status]
    return f"{row.case.name}: {'; '.join(parts)}"


def table(rows: list[Row], wide: bool) -> Table:
    """A narrow table leaves out our rate, the peer's time and the figures that few rows have."""
    figures = ["Ours", *["Rate"] * wide, "Peer", "Ratio", "Peak", "Error", "Status"]
    grid = Table(
        Column("Work", overflow="fold"),
        *(Column(title, justify="right", no_wrap=True) for title in figures),
        *[Column("Other figures", overflow="fold")] * wide,
        box=box.SIMPLE_HEAD,
        padding=(0, int(wide), 0, 0),
        show_edge=False,
    )
    for row in rows:
        result, peer = row.measurement, row.measurement.best_peer
        rate = result.work / result.seconds if result.seconds else 0
        grid.add_row(
            row.case.name,
            duration(result.seconds),
            *[_rate(rate, result.unit) if rate else ""] * wide,
            f"{peer} {duration(result.peer_seconds[peer])}" if peer and wide else peer,
            f"{result.ratios[peer]:.2f}x" if peer else "",
            f"{result.shares['peak']:.0%}" if "peak" in result.shares else "",
            "" if result.error is None else f"{result.error:.0e}",
            Text(row.status, "green" if row.status == "ok" else "bold red"),
            *[", ".join(_other_figures(result))] * wide,
        )
    return grid


def notes(rows: list[Row]) -> list[str]:
    """What failed, which peers were missing and why, and the count of each status."""
    lines = [f"{case.name} failed: {result.failure}" for case, result in rows if result.failure]
    missing = Counter(item for row in rows for item in row.measurement.missing.items())
    lines += [
        f"Peer {name} is missing from {count} of {len(rows)} rows: {reason}"
        for (name, reason), count in missing.items()
    ]
    statuses = Counter(row.status for row in rows)
    return [*lines, ", ".join(f"{count} {status}" for status, count in statuses.items())]


def curve(name: str, points: list[Point]) -> str:
    figures = (f"N{p.length} {duration(p.seconds)} {p.peak_bytes / 2**20:.0f} MiB" for p in points)
    return f"{name}: {'; '.join(figures)}"


def record(row: Row) -> dict[str, Any]:
    result = row.measurement
    finite = result.error is not None and math.isfinite(result.error)
    return {
        "name": row.case.name,
        "mechanism": row.case.mechanism,
        "dtype": DTYPE_NAMES[row.case.dtype],
        "status": row.status,
        **asdict(result),
        "error": result.error if finite else None,  # JSON has no infinity.
        "best_peer": result.best_peer,
    }


def show(rows: list[Row], run: dict[str, Any], as_json: bool) -> None:
    """Prints the results on stdout. `run` describes the machine and the seed."""
    if as_json:
        print(json.dumps({**run, "rows": [record(row) for row in rows]}, indent=2))
    else:
        console = Console(highlight=False, markup=False, width=None if sys.stdout.isatty() else 240)
        console.print("", table(rows, wide=console.width >= 140), "", *notes(rows), sep="\n")

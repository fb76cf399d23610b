"""Rows as a line of progress, as a table and as JSON."""

import math
from collections import Counter
from dataclasses import asdict
from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from AttentionGrid.bench.case import DTYPE_NAMES
from AttentionGrid.bench.runner import Row, Verdict
from AttentionGrid.bench.scaling import Point

STYLES = {Verdict.MET: "green", Verdict.UNKNOWN: "yellow", Verdict.MISSED: "red"}


def _scaled(value: float, units: list[str]) -> str:
    """Three significant digits, in the fitting one of units that grow by thousands."""
    value = float(f"{value:.3g}")
    step = min(max(int(math.log10(value) // 3), 0), len(units) - 1)
    return f"{value / 1000**step:g} {units[step]}"


def _duration(seconds: float | None) -> str:
    return "" if seconds is None else _scaled(seconds * 1e6, ["us", "ms", "s"])


def _rate(rate: float, unit: str) -> str:
    return _scaled(rate / 1e9, [f"G{unit}/s", f"T{unit}/s"])


def _verdict(row: Row) -> str:
    return row.verdict.name.lower()


def line(row: Row) -> str:
    """A row with all of its peers, to be printed as soon as it is measured."""
    result = row.measurement
    if result.seconds is None:
        return f"{row.case.name}: failed: {row.failure}"

    def pace(seconds: float) -> str:
        return _rate(result.work / seconds, result.unit) if result.work else _duration(seconds)

    parts = [_duration(result.seconds) + (f", {pace(result.seconds)}" if result.work else "")]
    for name, rate in result.limit_rates.items():
        parts.append(f"{result.shares[name]:.0%} of {name} ({_rate(rate, result.unit)})")
    for name, seconds in result.peer_seconds.items():
        parts.append(f"{result.ratios[name]:.2f}x {name} ({pace(seconds)})")
    parts += [f"no {name}" for name in result.missing]
    for name, seconds in result.attention_seconds.items():
        parts.append(f"{name} spends {_duration(seconds)} in attention")
    if result.memory is not None:
        parts.append(f"adds {result.memory:.2f}x qkv")
    return f"{row.case.name}: {'; '.join(parts)}; error {result.error:.0e}; {_verdict(row)}"


def table(rows: list[Row], wide: bool) -> Table:
    """A narrow table leaves out our rate and the peer's time, and stacks a row's targets."""
    figures = ["Ours", *(["Rate"] if wide else []), "Peer", "Ratio", "Peak", "Error"]
    grid = Table(
        Column("Work", overflow="fold"),
        *(Column(title, justify="right", no_wrap=True) for title in figures),
        Column("Target (reached)", overflow="fold"),
        Column("Verdict", no_wrap=True),
        box=box.SIMPLE_HEAD,
        padding=(0, int(wide), 0, 0),
        show_edge=False,
    )
    for row in rows:
        result, peer = row.measurement, row.measurement.best_peer
        rate = (
            _rate(result.work / result.seconds, result.unit)
            if result.seconds and result.work
            else ""
        )
        grid.add_row(
            row.case.name,
            _duration(result.seconds),
            *([rate] if wide else []),
            f"{peer} {_duration(result.peer_seconds[peer])}" if peer and wide else peer,
            f"{result.ratios[peer]:.2f}x" if peer else "",
            f"{result.shares['peak']:.0%}" if "peak" in result.shares else "",
            "" if result.error is None else f"{result.error:.0e}",
            (", " if wide else "\n").join(target.describe(result) for target in row.case.targets),
            Text(_verdict(row), STYLES.get(row.verdict, "bold red")),
        )
    return grid


def notes(rows: list[Row]) -> list[str]:
    """What failed, which peers were missing and why, and the count of each verdict."""
    lines = [f"{row.case.name} failed: {row.failure}" for row in rows if row.failure]
    missing = Counter(item for row in rows for item in row.measurement.missing.items())
    lines += [
        f"Peer {name} is missing from {count} of {len(rows)} rows: {reason}"
        for (name, reason), count in missing.items()
    ]
    verdicts = Counter(_verdict(row) for row in rows)
    return [*lines, ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())]


def curve(name: str, points: list[Point]) -> str:
    figures = (f"N{p.length} {_duration(p.seconds)} {p.peak_bytes / 2**20:.0f} MiB" for p in points)
    return f"{name}: {'; '.join(figures)}"


def record(row: Row) -> dict[str, Any]:
    result = row.measurement
    finite = result.error is not None and math.isfinite(result.error)
    return {
        "name": row.case.name,
        "mechanism": row.case.mechanism,
        "dtype": DTYPE_NAMES[row.case.dtype],
        "verdict": _verdict(row),
        "failure": row.failure,
        **asdict(result),
        "error": result.error if finite else None,  # JSON has no infinity.
        "best_peer": result.best_peer,
        "targets": [
            {"target": target.describe(result), "met": target.met(result)}
            for target in row.case.targets
        ],
    }

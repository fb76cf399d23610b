"""`make targets`: runs `attentiongrid bench` with these options, and judges each row."""

import json
import sys
from collections import Counter
from typing import Any

from AttentionGrid import cli
from AttentionGrid.bench import report
from AttentionGrid.bench.runner import Row
from targets import KEEPS_UP, targets_of

# From worst to best. A target is unknown when its peer is missing.
VERDICTS = ("failed", "wrong", "behind", "missed", "unknown", "met")


def verdict(row: Row) -> str:
    if row.status != "ok":
        return row.status
    outcomes = {target: target.met(row.measurement) for target in targets_of(row.case)}
    if False in outcomes.values():
        return "behind" if outcomes.get(KEEPS_UP) is False else "missed"
    return "unknown" if None in outcomes.values() else "met"


def record(row: Row) -> dict[str, Any]:
    result, targets = row.measurement, targets_of(row.case)
    reached = [{"target": each.describe(result), "met": each.met(result)} for each in targets]
    return report.record(row) | {"verdict": verdict(row), "targets": reached}


def show(rows: list[Row], run: dict[str, Any], as_json: bool) -> None:
    records = sorted(map(record, rows), key=lambda each: VERDICTS.index(each["verdict"]))
    if as_json:
        print(json.dumps({**run, "rows": records}, indent=2))
        return
    report.show(rows, run, as_json)
    print()
    for each in records:
        reached = ", ".join(target["target"] for target in each["targets"])
        print(f"{each['verdict']:<8}{each['name']}: {reached}")
    counts = Counter(each["verdict"] for each in records)
    print(", ".join(f"{count} {name}" for name, count in counts.items()))


if __name__ == "__main__":
    sys.exit(cli.main(["bench", *sys.argv[1:]], show))

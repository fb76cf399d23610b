"""Prints the rows that `attentiongrid bench --save FILE` has kept as Markdown tables."""

import argparse
import json
import math
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

Record = dict[str, Any]

# A mechanism that is not named here goes under the last heading.
SECTIONS = {
    "Dense attention": "dense causal narrow",
    "Dropout, bias, short and tiny calls": "dropout bias shared-bias short tiny",
    "Decoding": "decode int8 layout latent-decode",
    "Patterns and sparse mechanisms": "window documents global blocks local hash qk-drop dilated "
    "longnet landmark hierarchical colt5 neighborhood selected top-keys",
    "Linear attention and AFT": "gated-delta kda mamba2 conv1d delta-layer aft-local aft-simple "
    "aft-full aft-conv",
    "Whole models": "gpt2 smollm2 swap youtu-layer qwen3.5-layer",
    "Memory and very long sequences": "memory million",
    "Other functions and interfaces": "",
}
PEERS = {
    "sdpa": "SDPA",
    "onnx": "ONNX Runtime",
    "flex": "FlexAttention",
    "pytorch": "plain PyTorch",
}


def ratio(row: Record) -> float:
    """To the best peer. A row that failed or was wrong is the worst of all."""
    return row["ratios"].get(row["best_peer"], math.inf) if row["status"] == "ok" else 0


def _cells(row: Record) -> list[str]:
    if row["status"] != "ok":
        return [row["name"], "", "", row["failure"] or "wrong", ""]
    scale, unit = next(
        x
        for x in ((1, "s"), (1e3, "ms"), (1e6, "µs"), (1e9, "ns"))
        if row["seconds"] * x[0] >= 0.9995
    )
    figures = [f"{x:.2f}× {PEERS.get(name, name)}" for name, x in row["ratios"].items()]
    shares = dict(row["shares"])
    peak = f"{shares.pop('peak'):.0%}" if "peak" in shares else ""
    figures += [
        f"{x:.0%} of the {name}{' rate' * (name in row['limit_rates'])}"
        for name, x in shares.items()
    ]
    figures += [f"{x:.2f}× less memory than {name}" for name, x in row["memory_ratios"].items()]
    if row["memory"] is not None:
        figures.append(f"adds {row['memory']:.2f}× the size of q, k and v")
    time = f"{row['seconds'] * scale:.3g} {unit}"
    return [row["name"], time, peak, ", ".join(figures), f"{row['error']:.0e}"]


def table(rows: Iterable[Record]) -> Iterator[str]:
    yield "| Work | Time | Share of peak | Speed over each peer | Error |"
    yield "|---|--:|--:|---|--:|"
    yield from (f"| {' | '.join(_cells(row))} |" for row in rows)


def sections(rows: list[Record]) -> Iterator[str]:
    headings = {name: title for title, names in SECTIONS.items() for name in names.split()}
    for title in SECTIONS:
        if own := [x for x in rows if headings.get(x["mechanism"], [*SECTIONS][-1]) == title]:
            yield from (f"## {title}", "", *table(own), "")


def worst(rows: list[Record], count: int) -> Iterator[str]:
    ratios = [x for x in map(ratio, rows) if x < math.inf]
    median = statistics.median(ratios or [math.nan])
    yield (
        f"Of {len(ratios)} rows with a peer, {sum(x >= 0.95 for x in ratios)} are ahead of the "
        f"best one or within 5% of it. The median is {median:.2f}×.\n"
    )
    lowest = sorted(rows, key=ratio)[:count]
    yield from table(x | {"name": f"{x['name']} (seed {x['seed']})"} for x in lowest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "files", nargs="+", type=Path, help="a row that recurs counts as last saved"
    )
    parser.add_argument("--worst", type=int, metavar="COUNT", help="only the lowest ratios")
    given = parser.parse_args()
    try:
        saved = [json.loads(line) for x in given.files for line in x.read_text().splitlines()]
        rows = list({(row["seed"], row["name"]): row for row in saved}.values())
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"expected files that `attentiongrid bench --save` wrote: {error!r}")
    print(*(worst(rows, given.worst) if given.worst else sections(rows)), sep="\n")


if __name__ == "__main__":
    main()

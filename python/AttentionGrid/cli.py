"""The `attentiongrid` command."""

import argparse
import contextlib
import json
import platform
import random
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from AttentionGrid import __version__, available_isas, built_with_cuda, check, current_isa
from AttentionGrid.bench import demo, peers, report, runner, scaling, sweep
from AttentionGrid.bench.case import DTYPES, Case
from AttentionGrid.bench.compare import Settings

# Prints the rows, given a description of the run and whether JSON is wanted.
Show = Callable[[list[runner.Row], dict[str, Any], bool], None]

SWEEP_CASES = 100


def describe_machine() -> dict[str, str | int]:
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return {
        "AttentionGrid": __version__,
        "torch": str(torch.__version__),
        "platform": f"{platform.system()} {platform.machine()}",
        "ISA": current_isa(),
        "available ISAs": ", ".join(available_isas()),
        "threads": torch.get_num_threads(),
        "CUDA kernels": "built" if built_with_cuda() else "not built",
        "GPUs": ", ".join(gpus) or "none",
    }


def _count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 100_000):
        raise argparse.ArgumentTypeError(f"got {text!r}; expected a number from 1 to 100000")
    return int(text)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 3600:
            return float(text)
    raise argparse.ArgumentTypeError(f"got {text!r}; expected a number above 0, up to 3600")


def _hardware() -> str:
    return f"{current_isa()}, {torch.get_num_threads()} threads"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="attentiongrid", description="Fast attention kernels.")
    commands = parser.add_subparsers(dest="command", required=True)
    info = commands.add_parser("info", help="show the instruction set, the threads and CUDA")
    commands.add_parser("demo", help="show in a minute what this machine gains over PyTorch")
    check.add_arguments(commands.add_parser("check", help="test every kernel against float64"))
    bench = commands.add_parser(
        "bench",
        help="time the kernels beside their peers",
        description="Times our kernels, their peers and the machine's peak in turn, and checks "
        "each result against float64. The exit status is 1 if a row fails or is wrong.",
    )
    for command in (info, bench):
        command.add_argument("--json", action="store_true", help="print JSON")

    def add_list(flag: str, meaning: str, choices: Sequence[str] | None = None) -> None:
        bench.add_argument(
            flag, nargs="+", action="extend", default=[], choices=choices, help=meaning
        )

    bench.add_argument("--quick", action="store_true", help="fewer rows and rounds; no compiling")
    bench.add_argument("--seconds", type=_seconds, help="how long to time each row, roughly")
    bench.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="default: cpu")
    add_list("--mechanism", "only these mechanisms: the first word of a row's name")
    add_list("--dtype", "only these dtypes", list(DTYPES))
    add_list("--match", "only rows whose name contains each word of a MATCH, like 'causal train'")
    add_list("--without", "leave out these peers; flex and compiled are slow to start", peers.NAMES)
    add_list("--also", "add FlexAttention to the dense rows on CUDA", ["flex"])
    bench.add_argument("--seed", type=int, help="fixes the random shapes and inputs")
    bench.add_argument(
        "--save", type=Path, metavar="FILE", help="append each row to FILE as a line of JSON"
    )
    bench.add_argument("--list", action="store_true", help="name the rows and run nothing")
    bench.add_argument(
        "--sweep",
        nargs="?",
        const=SWEEP_CASES,
        type=_count,
        metavar="COUNT",
        help=f"time random cases, {SWEEP_CASES} by default, in place of the fixed rows",
    )
    add_list("--interface", "with --sweep: only these interfaces", list(sweep.INTERFACES))
    add_list("--case", "with --sweep and --seed: only the cases with these numbers or names")
    bench.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw time and memory against length, and no more"
    )
    return parser


def _info(arguments: argparse.Namespace) -> int:
    facts = describe_machine()
    if arguments.json:
        print(json.dumps(facts, indent=2))
    else:
        print("\n".join(f"{name:<16}{value}" for name, value in facts.items()))
    return 0


def _chosen_cases(arguments: argparse.Namespace, seed: int) -> list[Case]:
    if (arguments.interface or arguments.case) and not arguments.sweep:
        raise ValueError("--interface and --case need --sweep")
    if arguments.sweep and arguments.device != "cpu":
        raise ValueError("--sweep draws cases for the CPU only")
    if arguments.also and arguments.device != "cuda":
        raise ValueError("--also needs --device cuda")
    if arguments.save and arguments.list:
        raise ValueError("--list runs nothing that --save could keep")
    if arguments.case:
        if arguments.seed is None:
            raise ValueError("--case needs the --seed of the run that showed it")
        if arguments.mechanism or arguments.dtype or arguments.match or arguments.interface:
            raise ValueError("--case takes no filter")
        return [sweep.find(name, seed) for name in arguments.case]
    if arguments.device == "cuda" and not arguments.list:
        if not built_with_cuda():
            raise ValueError("--device cuda needs a build with the CUDA kernels")
        if not torch.cuda.is_available():
            raise ValueError("--device cuda needs a GPU, and torch sees none")
    filters = runner.Filters(
        arguments.quick, arguments.mechanism, arguments.dtype, arguments.match, arguments.interface
    )
    if arguments.sweep:
        chosen = sweep.cases(seed, arguments.sweep, filters)
    else:
        chosen = runner.fixed_cases(arguments.device, seed, filters)
    if chosen:
        return chosen
    raise ValueError("no row passes all the filters; --list without them names the rows")


def _measure(
    cases: list[Case], settings: Settings, save: Callable[[runner.Row], None]
) -> list[runner.Row]:
    """Prints each row to stderr as it finishes. Ctrl-C keeps the rows that are done."""
    console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    # Redrawn between rows only: a thread that refreshed it would compete with what is timed.
    progress = Progress(
        *columns,
        TextColumn("{task.description}"),
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    )
    rows = []
    with progress, contextlib.suppress(KeyboardInterrupt):
        task = progress.add_task("", total=len(cases))
        for done, case in enumerate(cases):
            progress.update(task, description=case.name, completed=done, refresh=True)
            rows.append(runner.run(case, settings))
            console.print(report.line(rows[-1]), style="dim")
            save(rows[-1])
    return rows


def _refuse(error: Exception) -> int:
    print(f"attentiongrid bench: {error}", file=sys.stderr)
    return 2


def _plot(arguments: argparse.Namespace) -> int:
    try:
        if vars(arguments) | {"plot": None} != vars(_parser().parse_args(["bench"])):
            raise ValueError("--plot takes no other option")
        scaling.check_destination(arguments.plot)
    except ValueError as error:
        return _refuse(error)
    curves = {}
    for name in scaling.STEPS:
        curves[name] = scaling.measure(name)
        print(report.curve(name, curves[name]), flush=True)
    try:
        scaling.draw(curves, _hardware(), arguments.plot)
    except OSError as error:
        return _refuse(error)
    return 0


def _bench(arguments: argparse.Namespace, show: Show) -> int:
    seed = random.randrange(10**6) if arguments.seed is None else arguments.seed
    try:
        cases = _chosen_cases(arguments, seed)
        if arguments.save:
            arguments.save.open("a").close()
    except (ValueError, OSError) as error:
        return _refuse(error)
    if arguments.list:
        names = [case.name for case in cases]
        print(json.dumps(names, indent=2) if arguments.json else "\n".join(names))
        return 0

    facts = describe_machine()
    hardware = torch.cuda.get_device_name() if arguments.device == "cuda" else _hardware()
    print(f"{len(cases)} rows on {hardware}; torch {facts['torch']}; seed {seed}", file=sys.stderr)
    also, without = frozenset(arguments.also), frozenset(arguments.without)
    run = {"machine": facts, "device": arguments.device, "seed": seed}

    def save(row: runner.Row) -> None:
        if arguments.save:
            with arguments.save.open("a") as file:
                print(json.dumps(report.record(row) | run), file=file)

    rows = _measure(cases, Settings(seed, arguments.quick, arguments.seconds, also, without), save)
    rows.sort(key=runner.Row.rank)
    show(rows, run, arguments.json)
    if len(rows) < len(cases):
        return 130
    return int(any(row.status != "ok" for row in rows))


def main(argv: Sequence[str] | None = None, show: Show = report.show) -> int:
    arguments = _parser().parse_args(argv)
    if arguments.command == "info":
        return _info(arguments)
    if arguments.command == "demo":
        with contextlib.suppress(KeyboardInterrupt):
            return demo.run(f"{_hardware()}, torch {torch.__version__}")
        return 130
    if arguments.command == "check":
        return check.run(arguments)
    return _bench(arguments, show) if arguments.plot is None else _plot(arguments)

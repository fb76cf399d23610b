"""The scripts in benchmarks/: the verdicts, and the comparison with another checkout."""

import json
import math
import re
import subprocess
import sys

import pytest
import torch

import AttentionGrid as ag
import many_cores
import regress
import tables
import verdicts
from AttentionGrid import cli
from AttentionGrid.bench import runner, sweep
from AttentionGrid.bench.case import Case, Shape
from AttentionGrid.bench.compare import Measurement
from targets import KEEPS_UP, LINEAR_MEMORY, less_memory, share, speedup, targets_of


@pytest.mark.parametrize(
    ("targets", "measured", "verdict"),
    [
        ([speedup(2)], {"ratios": {"a": 3, "b": 1.9}}, "missed"),
        ([speedup(2, "a")], {"ratios": {"a": 3, "b": 1.9}}, "met"),
        ([speedup(2, "c")], {"ratios": {"a": 3}}, "unknown"),
        ([speedup(2, ceiling=0.85)], {"ratios": {"a": 1}, "shares": {"peak": 0.86}}, "met"),
        ([speedup(2, ceiling=0.85)], {"ratios": {"a": 1}, "shares": {"peak": 0.84}}, "missed"),
        ([speedup(2)], {"ratios": {"a": 1}, "shares": {"peak": 1}}, "missed"),
        ([share(0.6, "dense")], {"shares": {"peak": 0.5, "dense": 0.7}}, "met"),
        ([share(0.6)], {"shares": {"peak": 0.5, "dense": 0.7}}, "missed"),
        ([LINEAR_MEMORY], {"memory": 2.9}, "met"),
        ([LINEAR_MEMORY], {"memory": 3}, "missed"),
        ([less_memory(4, "eager")], {"memory_ratios": {"eager": 3.9}}, "missed"),
        ([KEEPS_UP, speedup(2)], {"ratios": {"a": 0.94}}, "behind"),
        ([KEEPS_UP, speedup(2)], {"ratios": {"a": 0.96, "ours in torch": 0.1}}, "missed"),
        ([speedup(2)], {"ratios": {"a": 3}, "error": 1e-3}, "wrong"),
        ([speedup(2)], {"ratios": {"a": 3}, "error": math.nan}, "wrong"),
        ([speedup(2)], {"error": None}, "failed"),
    ],
)
def test_verdicts(monkeypatch, targets, measured, verdict):
    monkeypatch.setattr(verdicts, "targets_of", lambda _: targets)
    row = runner.Row(Case("dense", None, torch.float32), Measurement(**{"error": 0, **measured}))
    assert verdicts.verdict(row) == verdict


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_every_fixed_row_has_a_target(kind):
    assert [
        x.name for x in runner.fixed_cases(kind, 0, runner.Filters()) if not targets_of(x)
    ] == []


def test_every_case_of_the_sweep_must_keep_up():
    assert all(KEEPS_UP in targets_of(case) for case in sweep.cases(0, 500, runner.Filters()))


def test_only_the_script_shows_targets(monkeypatch, capsys):
    def measure(case):
        return Measurement(0, 1, peer_seconds={"sdpa": 1.5}, ratios={"sdpa": 1.5})

    cases = [Case(name, measure, torch.float32, Shape(8, 8, 8, 8)) for name in ("tiny", "short")]
    monkeypatch.setattr(runner, "fixed_cases", lambda *_: cases)
    for flags in ([], ["--json"]):
        assert cli.main(["bench", *flags]) == 0
        assert not re.search(r"(?i)target|verdict|missed|\bmet\b", "".join(capsys.readouterr()))
    assert cli.main(["bench", "--json"], verdicts.show) == 0
    assert [row["verdict"] for row in json.loads(capsys.readouterr().out)["rows"]] == [
        "missed",
        "met",
    ]
    assert cli.main(["bench"], verdicts.show) == 0
    assert "missed  short fp32 forward B8 H8 N8 D8: 2x sdpa (1.50)" in capsys.readouterr().out


def test_saved_rows_become_tables_with_the_worst_first(monkeypatch, capsys, tmp_path):
    def measure(case):
        ratio = case.shape.length / 2
        return Measurement(0, 0.0025, peer_seconds={"sdpa": 0.0025 * ratio}, ratios={"sdpa": ratio})

    def printed(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["tables.py", saved, *arguments])
        tables.main()
        return capsys.readouterr().out

    cases = [Case("dense", measure, torch.float32, Shape(1, 1, n, 8)) for n in (6, 1, 4)]
    monkeypatch.setattr(runner, "fixed_cases", lambda *_: cases)
    saved = str(tmp_path / "rows.jsonl")
    for _ in range(2):
        cli.main(["bench", "--seed", "1", "--save", saved])
    assert printed().count("| dense fp32 forward B1 H1 N6 D8 | 2.5 ms |  | 3.00× SDPA |") == 1
    worst = printed("--worst", "2")
    assert "Of 3 rows with a peer, 2 are ahead" in worst
    assert re.findall(r"([\d.]+)× SDPA", worst) == ["0.50", "2.00"]


@pytest.mark.parametrize(("seconds", "rounds"), [(1.02e-3, 4), (1.05e-3, 12)])
def test_a_row_that_seems_slower_gets_a_close_look(monkeypatch, seconds, rounds):
    monkeypatch.setattr(regress.timing, "SPIN_SECONDS", 0)
    monkeypatch.setattr(regress, "ask", lambda servers, n=1: n == "row" or servers[0] * n)
    ratio, line = regress.compare([seconds, 1e-3], "row")
    assert ratio == pytest.approx(seconds / 1e-3)
    assert line.endswith(f"against 1 ms, {rounds} rounds")


def test_two_interpreters_time_a_row():
    command = [sys.executable, regress.__file__, sys.executable, "--match", "tiny forward"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert re.match(r" *[\d.]+  tiny fp32 forward .* rounds\n[01] of 1 rows", done.stdout), (
        done.stderr
    )


def test_tasks_go_to_the_worker_that_is_free_first():
    census = many_cores.Census(2, 1.0, [many_cores.Loop(2, [3, 1, 1, 2]), many_cores.Loop(1, [2])])
    assert census.work == 10
    assert census.busy == pytest.approx(10 / (2 * (1 + 4 + 2)))


def test_the_census_divides_the_work_for_its_workers_and_changes_no_result():
    q, k, v = torch.randn(3, 1, 4, 256, 64)
    results = []
    census = many_cores.Census.take(lambda: results.append(ag.linear_attention(q, k, v)), 8)
    loop = census.loops[-1]
    assert (loop.workers, len(loop.tasks)) == (8, 8)
    assert min(loop.tasks) > 0
    assert 0 < census.serial < census.work
    assert torch.equal(results[0], results[-1])

"""The sweep: what it draws, how a case is found again, and each mechanism's trial when small."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import AttentionGrid
from AttentionGrid import _native
from AttentionGrid.bench import compare, limits, processes, runner, softmax, timing
from AttentionGrid.bench import sweep as draws
from AttentionGrid.bench.case import Case, Shape
from AttentionGrid.bench.compare import Measurement, Settings
from AttentionGrid.bench.runner import Filters
from AttentionGrid.bench.sampler import LONGEST
from AttentionGrid.bench.workload import Workload, laid_out
from AttentionGrid.cli import main


@pytest.fixture
def sweep(capsys):
    def run(*arguments):
        return main(["bench", "--sweep", *arguments]), *capsys.readouterr()

    return run


@pytest.fixture
def names(sweep):
    return lambda *arguments: json.loads(sweep(*arguments, "--list", "--json")[1])


@pytest.fixture
def small(monkeypatch):
    """Small cases that run in this process, with no timing to speak of."""
    monkeypatch.setattr(draws, "BUDGET", 5e7)
    monkeypatch.setattr(draws, "AVX2_SHARE", 0)
    monkeypatch.setattr(limits, "UNCACHED_BYTES", 1 << 16)
    monkeypatch.setattr(limits, "arithmetic", lambda *_: limits.bandwidth("cpu"))
    once = timing.Pace(timing.cpu_clock, turn=0, budget=0, most_rounds=1)
    monkeypatch.setattr(compare, "time_in_turn", lambda calls, *_: timing.time_in_turn(calls, once))


def test_a_seed_fixes_the_cases_and_filters_keep_them(names):
    everything = names("400", "--seed", "1")
    assert everything[:50] == names("50", "--seed", "1") != names("50", "--seed", "2")
    wanted = [x for x in everything if x.startswith("causal bf16") and " function #" in x]
    filters = ("--mechanism", "causal", "--dtype", "bf16", "--interface", "function")
    assert names(str(len(wanted)), "--seed", "1", *filters) == wanted


def test_the_cases_cover_what_is_promised():
    cases = draws.cases(seed=0, count=3000, filters=Filters())
    text = "\n".join(case.name for case in cases)
    assert {case.mechanism for case in cases} == {swept.mechanism for swept, _ in draws.sources()}
    assert {case.name.split()[-2] for case in cases} == {way for _, way in draws.sources()}
    words = ["fp32", "bf16", "fp16", "train", "forward", "1-thread", "token-major", "fused"]
    words += [
        "transposed",
        "N1",
        "N257",
        f"N{LONGEST}",
        "D33",
        "B1 H1",
        "Q2",
        "Q32",
        "int8",
        "high",
    ]
    words += ["avx2"] * ("avx2" in AttentionGrid.available_isas())
    assert [word for word in words if f" {word} " not in text] == []
    assert max(map(int, re.findall(r" N(\d+)", text))) == LONGEST
    assert 0 < sum(not case.quick for case in cases) < len(cases) / 10


def test_cases_that_compile_can_be_skipped(names):
    assert any(" compiled #" in name for name in names("300", "--seed", "1"))
    assert not any(" compiled #" in name for name in names("300", "--seed", "1", "--quick"))


def test_a_case_is_found_by_its_number_or_its_name(names, monkeypatch):
    drawn = names("20", "--seed", "5")
    assert names("--seed", "5", "--case", "7", "#9", drawn[11]) == [drawn[6], drawn[8], drawn[11]]
    reordered = draws.sources()[::-1]
    monkeypatch.setattr(draws, "sources", lambda: reordered)
    assert names("--seed", "5", "--case", *drawn) == drawn


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--case", "3"], "--case needs the --seed"),
        (["--seed", "1", "--case", "dense fp32 #3"], "seed 1 has no case 'dense fp32 #3'"),
        (["--seed", "1", "--case", "3", "--dtype", "bf16"], "--case takes no filter"),
        (["--mechanism", "dens"], "no mechanism 'dens' here"),
        (["--mechanism", "colt5", "--interface", "cpp"], "no row passes"),
        (["--device", "cuda"], "for the CPU only"),
    ],
)
def test_impossible_requests_are_explained(sweep, monkeypatch, arguments, message):
    monkeypatch.setattr(draws, "PATIENCE", 500)
    status, out, err = sweep(*arguments)
    assert (status, out) == (2, "")
    assert message in err


# The interfaces that add nothing to the trial but their own means of timing have tests below.
SOURCES = [each for each in draws.sources() if each[1] not in ("cpp", "compiled")]


@pytest.mark.parametrize("source", SOURCES, ids=lambda s: f"{s[0].mechanism}-{s[1]}")
def test_each_mechanism_and_its_peers_are_right(small, source):
    drawn = (draws.draw(source, 3, number) for number in range(100))
    case = next(case for case in drawn if case.quick and case.dtype is torch.float32)
    row = runner.run(case, Settings())
    assert row.measurement.failure is None
    assert row.status == "ok", row
    missing = row.measurement.missing.values()
    assert all(reason.startswith(("ModuleNotFound", "ImportError")) for reason in missing), missing
    assert row.measurement.ratios or missing


def test_a_run_prints_the_worst_ratio_first(small, sweep):
    filters = ("--mechanism", "causal", "--interface", "cpp", "--dtype", "bf16")
    status, out, _ = sweep("3", "--seed", "1", "--json", *filters)
    rows = json.loads(out)["rows"]
    ratios = [row["ratios"][row["best_peer"]] for row in rows]
    assert (status, len(rows), ratios) == (0, 3, sorted(ratios))
    assert all(row["ratios"].keys() == {"sdpa", "sdpa in fp32"} for row in rows)


def test_a_compiled_case_compiles_both_sides(small, monkeypatch):
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, **kw: compile_(f, backend=backend, **kw))
    (case,) = draws.cases(1, 1, Filters(mechanisms=["causal"], interfaces=["compiled"]))
    assert runner.run(case, Settings()).status == "ok"
    assert ["attentiongrid" in code for code in graphs] == [True, False]


def test_the_cpp_clock_repeats_ops_and_leaves_python_out():
    work = Workload.random(Case("dense", None, torch.float32, Shape(1, 2, 64, 16), train=True))
    step, calls = work.step(AttentionGrid.attention), []
    result, seconds = _native.time_ops(lambda: calls.append(1) or step(), 5)
    assert all(map(torch.equal, result, step()))
    assert (len(calls), seconds > 0) == (1, True)
    assert _native.time_ops(lambda: sum(range(1000)), 5) == (499500, 0)
    with pytest.raises(ZeroDivisionError):
        _native.time_ops(lambda: 1 / 0, 1)
    with pytest.raises(ValueError, match="repeats must be positive"):
        _native.time_ops(step, 0)


@pytest.mark.parametrize("one_thread", [False, True])
def test_a_one_thread_case_has_one_thread_and_gives_the_others_back(one_thread):
    def count(case):
        return Measurement(rounds=torch.get_num_threads())

    with processes.threads(2):
        row = runner.run(Case("x", count, torch.float32, one_thread=one_thread), Settings())
        assert (row.measurement.rounds, torch.get_num_threads()) == (2 - one_thread, 2)


def _instruction_sets(case):
    def refuse():
        raise AssertionError("ONNX Runtime cannot be held to AVX2")

    def error(isas):
        return float(isas != ("avx2", "AVX2"))

    def isas():
        return AttentionGrid.current_isa(), torch.backends.cpu.get_cpu_capability()

    return compare.Trial(isas, [compare.Peer("onnx", refuse)], error)


@pytest.mark.skipif("avx2" not in AttentionGrid.available_isas(), reason="needs AVX2")
def test_the_child_holds_us_and_torch_to_avx2(monkeypatch):
    monkeypatch.setenv("ATTENTIONGRID_ISA", "baseline")
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    assert not processes.runs_avx2()
    case = Case("x", _instruction_sets, torch.float32, number=1, avx2=True)
    result = runner.run(case, Settings()).measurement
    assert (result.error, result.missing) == (0, {"onnx": "left out on request"})
    assert os.environ["ATTENTIONGRID_ISA"] == "baseline"


def test_the_child_ends_when_its_parent_is_killed():
    """The run ends only once every process that holds its stdout has."""
    code = "import os; from AttentionGrid.bench.processes import held_to_avx2 as run\n"
    code += "run(os.getpid); os.kill(os.getpid(), 9)"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=300).returncode
        == -9
    )


@pytest.mark.parametrize(
    ("layout", "strides"),
    [("token-major", (60, 5, 15, 1)), ("fused", (180, 5, 45, 1)), ("transposed", (60, 20, 1, 4))],
)
def test_layouts_keep_the_values(layout, strides):
    x = torch.randn(2, 3, 4, 5)
    assert torch.equal(laid_out(x, layout), x)
    assert laid_out(x, layout).stride() == strides


def test_sampled_rows_count_the_pairs_nearly(monkeypatch):
    work = Workload.random(Case("dense", None, torch.float32, Shape(1, 4, 2048, 1)))
    work = replace(work, visible=lambda b, h, i, j: (j <= i) & (i % 8 == h))
    exact = softmax.flops(work)
    monkeypatch.setattr(softmax, "MOST_SCORES", 0)
    assert softmax.flops(work) == pytest.approx(exact, rel=0.05)

"""`attentiongrid check`: that the kernels pass it, and that it finds each kind of fault."""

import json
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import AttentionGrid
import check_faults
from AttentionGrid.check import command
from AttentionGrid.check.case import Draw
from AttentionGrid.check.isolation import Row, run_family
from AttentionGrid.cli import main

ISAS = AttentionGrid.available_isas()


def test_the_kernels_pass(capsys):
    status = main(["check", "--kernels", ISAS[0], "--json"])
    report = json.loads(capsys.readouterr().out)
    assert [text for row in report["rows"] for text in row["failures"]] == []
    assert (status, report["complete"]) == (0, True)
    assert {row["family"] for row in report["rows"]} == {x.__name__ for x in command.FAMILIES}
    assert all(row["passed"] > 0 for row in report["rows"])


def test_every_op_has_a_case():
    reached = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            reached.add(op.name())
            return op(*args, **kwargs or {})

    for name in dir(AttentionGrid):  # Registers the ops.
        getattr(AttentionGrid, name)
    for family in command.FAMILIES:
        for case in family(Draw("cpu", torch.float32)):
            with Recorder():
                case.results(case.function, False)
    ops = {x for x in torch._C._dispatch_get_all_op_names() if x.startswith("attentiongrid::")}
    assert len(ops) > 15
    assert {x for x in ops - reached if not x.endswith("_backward")} == set()


@pytest.mark.parametrize(
    ("family", "status", "passed", "reason"),
    [
        ("wrong_result", "wrong", 5, "faulty, bfloat16: result 0 in inference mode: error"),
        ("wrong_gradient", "wrong", 5, "faulty, bfloat16: gradient of x in training mode"),
        ("wrong_inference", "wrong", 5, "faulty, bfloat16: result 0 in inference mode"),
        ("unwritten", "wrong", 5, "faulty, bfloat16: result 0 in deterministic mode: error inf"),
        ("unrepeatable", "wrong", 5, "faulty, bfloat16: result 0 differs between repeats"),
        ("single_precision", "wrong", 3, "faulty, float64: result 0"),
        ("raises", "error", 2, "faulty, bfloat16: ZeroDivisionError"),
        ("crashes", "crashed", 2, "faulty, bfloat16: Killed"),
        ("hangs", "hung", 2, "faulty, bfloat16: no answer in 3 s"),
    ],
)
def test_a_fault_is_found_and_named(family, status, passed, reason):
    row = run_family(getattr(check_faults, family), "cpu", ISAS[0], 3 if status == "hung" else 60)
    assert (row.status, row.passed, len(row.failures)) == (status, passed, 1)
    assert row.failures[0].startswith(reason)


def test_the_table_has_each_instruction_set_and_goes_on_after_a_crash(monkeypatch, capsys):
    monkeypatch.setattr(command, "FAMILIES", [check_faults.crashes, check_faults.only_on_baseline])
    assert main(["check"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert [line.split() for line in lines[:3]] == [
        ISAS,
        ["crashes", *["crashed"] * len(ISAS)],
        ["only_on_baseline", *("wrong" if isa == "baseline" else "ok" for isa in ISAS)],
    ]
    assert lines[-1].endswith(f"{len(ISAS) + 4} failed")


@pytest.mark.parametrize(("capability", "hopper"), [((8, 0), False), ((9, 0), True)])
def test_a_gpu_runs_the_kernels_that_it_can(monkeypatch, capsys, capability, hopper):
    monkeypatch.setattr(command, "built_with_cuda", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(command, "run_family", lambda x, _, kernels, __: Row(x.__name__, kernels))
    assert main(["check", "--device", "cuda", "--family", "large", "aft", "--json"]) == 0
    cells = [(x["family"], x["kernels"]) for x in json.loads(capsys.readouterr().out)["rows"]]
    assert cells == [("large", "portable"), *[("large", "hopper")] * hopper, ("aft", "portable")]


def test_an_interrupt_keeps_the_finished_rows(monkeypatch, capsys):
    def run(family, device, kernels, timeout):
        if family.__name__ != "dense":
            raise KeyboardInterrupt
        return Row("dense", kernels)

    monkeypatch.setattr(command, "run_family", run)
    assert main(["check", "--json"]) == 130
    report = json.loads(capsys.readouterr().out)
    assert (report["complete"], len(report["rows"])) == (False, len(ISAS))


def test_what_the_fork_server_imports_leaves_cuda_alone():
    """A process cannot use CUDA if the one that forked it has asked the driver anything."""
    program = (
        "import torch; torch.cuda.is_available = torch.cuda.device_count = torch.cuda.init = None\n"
        "import AttentionGrid.cli, torch.fx.experimental.symbolic_shapes"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "cuda"], "--device cuda needs"),
        (["--kernels", "hopper"], "cannot run hopper here, only"),
        (["--timeout", "0"], "--timeout must be above 0"),
        (["--timeout", "nan"], "--timeout must be above 0"),
    ],
)
def test_impossible_requests_are_explained(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["check", *arguments]) == 2
    assert message in capsys.readouterr().err

"""The `attentiongrid` command, and each family of its benchmark on a small shape."""

import json
import re
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

import AttentionGrid
from AttentionGrid.bench import demo, families, limits, runner, sweep
from AttentionGrid.bench.case import Case, Shape
from AttentionGrid.bench.compare import Measurement, Settings
from AttentionGrid.bench.families import (
    decode,
    dense,
    hierarchical,
    layers,
    memory,
    options,
    reordered,
    structured,
)
from AttentionGrid.bench.runner import TOLERANCES
from AttentionGrid.cli import main
from manual import ROOT


@pytest.fixture
def command(capsys):
    def run(*arguments):
        return main(arguments), *capsys.readouterr()

    return run


def test_info(command):
    status, out, _ = command("info", "--json")
    facts = json.loads(out)
    assert status == 0
    assert facts["ISA"] == AttentionGrid.current_isa()
    assert facts["threads"] == torch.get_num_threads()
    assert facts["ISA"] in command("info")[1]


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_the_seed_fixes_the_shapes(command, kind):
    def names(seed):
        return command("bench", "--list", "--device", kind, "--seed", seed)[1]

    assert names("1") == names("1") != names("2")


def test_rows_keep_the_names_that_earlier_results_have(command):
    names = command("bench", "--list", "--seed", "11")[1].splitlines()
    assert len(set(names)) == len(names)
    assert set(names) >= {
        "dense fp32 forward B1 H3 N1247 D80",
        "bias fp32 train B1 H2 N2067 D64",
        "dropout fp32 train B1 H2 N2535 D64",
        "short fp32 forward B11 H12 N164 D64",
        "decode bf16 forward B1 H32/4 N9593 D128",
        "blocks bf16 forward B1 H2 N7936 D64",
        "hash bf16 train B1 H4 N6144 D64",
        "qk-drop bf16 train B1 H4 N4096 D128",
        "hierarchical bf16 causal train B2 H4 N4096 D64",
    }


def test_the_family_in_the_manual_is_found_by_its_place(command, monkeypatch, tmp_path):
    page = (ROOT / "docs/benchmark.md").read_text()
    (tmp_path / "softcap.py").write_text(page.split("```python\n")[1].split("```")[0])
    monkeypatch.setattr(families, "__path__", [str(tmp_path)])
    monkeypatch.setattr(sweep, "sources", sweep.sources.__wrapped__)
    monkeypatch.setattr(sweep, "BUDGET", 5e7)
    assert command("bench", "--list")[1].startswith("softcap fp32 forward B1 ")
    status, out, _ = command("bench", "--sweep", "1", "--quick", "--seed", "1", "--json")
    assert (status, json.loads(out)["rows"][0]["mechanism"]) == (0, "softcap")


def test_filters_narrow_the_rows_and_keep_their_shapes(command):
    def names(*filters):
        return json.loads(command("bench", "--list", "--json", "--seed", "1", *filters)[1])

    everything = names()
    assert set(names("--quick")) < set(everything)
    assert names("--mechanism", "causal", "--dtype", "bf16") == [
        name for name in everything if name.startswith("causal bf16")
    ]
    assert sorted(names("--match", "tiny train", "memory")) == [
        "memory fp32 train B1 H1 N65536 D64",
        "tiny fp32 train B1 H2 N16 D32",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--mechanism", "dens"], "no mechanism 'dens' here; choose from aft-conv, "),
        (["--match", "no such row"], "no row passes"),
        (["--device", "cuda"], "--device cuda needs"),
        (["--also", "flex"], "--also needs --device cuda"),
        (["--list", "--save", "rows.jsonl"], "--list runs nothing"),
        (["--save", "no/such/folder/rows.jsonl"], "No such file or directory"),
    ],
)
def test_impossible_requests_are_explained(command, monkeypatch, arguments, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, out, err = command("bench", *arguments)
    assert (status, out) == (2, "")
    assert message in err


def test_a_real_row_says_which_peer_is_missing(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    status, out, err = command("bench", "--quick", "--mechanism", "tiny", "--json")
    (row,) = json.loads(out)["rows"]
    assert status == 0
    assert row["name"] in err
    assert row["error"] < TOLERANCES[torch.float32]
    assert row["best_peer"] == "sdpa"
    assert "`bench` extra" in row["missing"]["onnx"]


@pytest.mark.parametrize(
    ("stop", "status"), [(RuntimeError("[boom]"), 1), (KeyboardInterrupt, 130)]
)
def test_finished_rows_outlive_a_failure(command, monkeypatch, tmp_path, stop, status):
    def fail(case):
        raise stop

    def succeed(case):
        return Measurement(error=0, seconds=0.0015, work=3e9, shares={"peak": 0.5})

    measures = {"before": succeed, "broken": fail, "after": succeed}
    cases = [Case(name, call, torch.float32, label="x") for name, call in measures.items()]
    monkeypatch.setattr(runner, "fixed_cases", lambda *_: cases)
    saved = tmp_path / "rows.jsonl"
    saved.write_text('{"name": "earlier"}\n')
    result, out, _ = command("bench", "--save", str(saved))
    names = [json.loads(line)["name"].split()[0] for line in saved.read_text().splitlines()]
    assert names == ["earlier", "before", *["broken", "after"] * (status == 1)]
    assert result == status
    assert "before fp32 x 1.5 ms 2 TFLOP/s 50% 0e+00 ok" in " ".join(out.split())
    assert ("after fp32" in out) == ("failed: RuntimeError: [boom]" in out) == (status == 1)


@pytest.mark.parametrize("error", [0, 1])
def test_the_demo_shows_slow_rows_plainly_and_fails_on_a_wrong_one(command, monkeypatch, error):
    result = Measurement(error, 0.002, peer_seconds={"sdpa": 0.001}, ratios={"sdpa": 0.5})
    monkeypatch.setattr(runner, "run", lambda case, _: runner.Row(case, result))
    status, out, _ = command("demo")
    assert (status, "wrong" in out) == (error, bool(error))
    assert " ".join(out.split()).count("1 ms 2 ms 0.50x") == len(demo.KERNELS | demo.MODELS)
    assert not re.search(r"(?i)target|missed|\bmet\b", out)


@pytest.mark.parametrize("label", demo.KERNELS)
def test_each_kernel_of_the_demo_runs_beside_pytorch(monkeypatch, label):
    monkeypatch.setattr(limits, "UNCACHED_BYTES", 1 << 16)
    row = runner.run(demo.KERNELS[label].but(length=128), replace(demo.SETTINGS, seconds=1e-9))
    assert (row.status, row.measurement.rounds) == ("ok", 1), row
    assert row.measurement.best_peer in ("sdpa", "sdpa in fp32", "pytorch")


SMALL = Shape(2, 4, 96, 16)
TRIALS = {
    "dense": (dense.trial, SMALL, False),
    "causal": (dense.trial, SMALL, False),
    "dropout": (options.dropout, SMALL, True),
    "bias": (options.bias, SMALL, True),
    "decode": (decode.trial, Shape(2, 8, 300, 16, kv_heads=2, queries=1), False),
    "shared-bias": (options.shared_bias, SMALL, True),
    "hash": (reordered.hashed, SMALL, True),
    "hierarchical": (partial(hierarchical.trial, causal=False), Shape(1, 2, 256, 8), True),
    "causal hierarchical": (partial(hierarchical.trial, causal=True), Shape(1, 2, 256, 8), True),
    "colt5": (layers.colt5, SMALL, True),
    "qk-drop": (reordered.qk_drop, Shape(2, 4, 300, 16), True),
    "dilated": (reordered.dilated, SMALL, True),
    **{name: (structured.trial, Shape(1, 2, 1024, 8), True) for name in structured.MECHANISMS},
}


@pytest.mark.parametrize("family", TRIALS)
def test_we_and_the_peers_compute_what_the_reference_does(monkeypatch, family):
    monkeypatch.setattr(limits, "UNCACHED_BYTES", 1 << 19)
    monkeypatch.setattr(options, "WIDEST_VALUE", 40)
    monkeypatch.setattr(reordered, "BUCKET_SIZE", 24)
    monkeypatch.setattr(structured, "BLOCK", 16)
    torch.manual_seed(0)
    prepare, shape, train = TRIALS[family]
    trial = prepare(Case(family, prepare, torch.float32, shape, train))
    for call in [trial.ours, *(peer.build() for peer in trial.peers if peer.checked)]:
        for _ in range(2):
            assert trial.error(call()) < TOLERANCES[torch.float32]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_memory_row_counts_the_results_and_not_the_parent():
    case = Case("memory", memory.weighed, torch.float32, Shape(64, 4, 256, 64), True, isolated=True)
    result = runner.run(case, Settings()).measurement
    assert result.error < TOLERANCES[torch.float32]
    assert 1.6 < result.memory < 3  # The output and four gradients are 5/3.

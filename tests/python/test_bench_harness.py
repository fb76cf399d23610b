"""The benchmark's timing, judging and reference, on clocks that only pretend to run."""

import json
import math
from dataclasses import replace
from itertools import count

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from AttentionGrid.bench import reference, report, runner, workload
from AttentionGrid.bench.case import Case, Limit, Measurement, Peer, Settings, Trial
from AttentionGrid.bench.race import race
from AttentionGrid.bench.reference import Reference
from AttentionGrid.bench.runner import Row, Verdict
from AttentionGrid.bench.targets import MemoryUnder, Share, Speedup
from AttentionGrid.bench.timing import Pace, median_ratio, time_in_turn
from AttentionGrid.bench.workload import Shape, Spec, Workload

# Each call returns the seconds that it claims to have taken.
PACE = Pace(lambda call, repeats: sum(call() for _ in range(repeats)), 1, 100, most_rounds=5)


def row(targets=(), **measured):
    case = Case("dense", torch.float32, "detail", None, targets)
    return Row(case, Measurement(**{"error": 0, **measured}))


def test_ratios_are_paired_within_rounds():
    assert median_ratio([2, 8, 3], [1, 4, 5]) == 2  # The ratio of the medians is 3/4.


def test_calls_take_turns_in_alternating_order():
    log = []
    calls = {name: lambda name=name: log.append(name) or 1 for name in "ab"}
    assert time_in_turn(calls, PACE) == {"a": [1] * 5, "b": [1] * 5}
    assert "".join(log) == "ab" + "abbaabbaab"


def test_a_short_call_is_repeated_to_fill_its_turn():
    made = count()
    samples = time_in_turn({"short": lambda: next(made) * 0 + 0.125}, PACE)
    assert samples == {"short": [0.125] * 5}
    assert next(made) == 1 + 5 * (1 + 8)


@pytest.mark.parametrize(("seconds", "rounds"), [(200, 1), (90, 3), (30, 4), (1, 5)])
def test_the_budget_bounds_the_rounds(seconds, rounds):
    assert len(time_in_turn({"slow": lambda: seconds}, PACE)["slow"]) == rounds


def test_a_race_times_the_right_peers_and_explains_the_rest():
    def absent():
        raise ImportError("no such\nmodule")

    peers = [
        Peer("slow", lambda: lambda: 8),
        Peer("fast", lambda: lambda: 3),
        Peer("wrong", lambda: lambda: 1),
        Peer("absent", absent),
        Peer("unwanted", absent),
        Peer("unasked", absent, on_request=True),
        Peer("asked", lambda: lambda: 4, on_request=True),
    ]
    limits = {"peak": Limit(lambda: 1, work=10)}
    trial = Trial(lambda: 2, peers, lambda result: math.nan if result == 1 else 0, 15, limits)
    result = race(trial, PACE, Settings(also={"asked"}, without={"unwanted"}))
    assert (result.seconds, result.best_peer) == (2, "fast")
    assert result.ratios == {"slow": 4, "fast": 1.5, "asked": 2}
    assert result.shares == {"peak": 0.75}
    assert result.missing == {
        "wrong": "ValueError: its result is off by nan",
        "absent": "ImportError: no such module",
        "unwanted": "left out on request",
    }


@pytest.mark.parametrize(
    ("target", "measured", "verdict"),
    [
        (Speedup(2), {"ratios": {"a": 3, "b": 1.9}}, Verdict.MISSED),
        (Speedup(2, "a"), {"ratios": {"a": 3, "b": 1.9}}, Verdict.MET),
        (Speedup(2, "c"), {"ratios": {"a": 3}}, Verdict.UNKNOWN),
        (Speedup(2, ceiling=0.85), {"ratios": {"a": 1}, "shares": {"peak": 0.86}}, Verdict.MET),
        (Speedup(2, ceiling=0.85), {"ratios": {"a": 1}, "shares": {"peak": 0.84}}, Verdict.MISSED),
        (Speedup(2), {"ratios": {"a": 1}, "shares": {"peak": 1}}, Verdict.MISSED),
        (Share(0.6, "dense"), {"shares": {"peak": 0.5, "dense": 0.7}}, Verdict.MET),
        (Share(0.6), {"shares": {"peak": 0.5, "dense": 0.7}}, Verdict.MISSED),
        (MemoryUnder(3), {"memory": 2.9}, Verdict.MET),
        (MemoryUnder(3), {"memory": 3}, Verdict.MISSED),
        (Speedup(2), {"ratios": {"a": 3}, "error": 1e-3}, Verdict.WRONG),
        (Speedup(2), {"ratios": {"a": 3}, "error": math.nan}, Verdict.WRONG),
    ],
)
def test_verdicts(target, measured, verdict):
    assert row([target], **measured).verdict == verdict


def test_the_worst_row_comes_first():
    rows = [
        row(error=None),
        row(error=1, ratios={"a": 9}),
        row([Speedup(5)], ratios={"a": 4}),
        row(ratios={"a": 9, "b": 1}),
        row(ratios={"a": 2}),
    ]
    assert runner.worst_first(rows[::-1]) == rows


def test_a_result_that_is_not_finite_still_gives_valid_json():
    record = json.loads(json.dumps(report.record(row(error=math.inf)), allow_nan=False))
    assert (record["verdict"], record["error"]) == ("wrong", None)


@pytest.mark.parametrize(
    ("visible", "pairs"),
    [
        (None, 2 * 3 * 1100**2),
        (workload.causal, 2 * 3 * 1100 * 1101 // 2),
        (lambda b, h, i, j: (i == j) & (h > b), 3 * 1100),
    ],
)
def test_only_visible_pairs_count(visible, pairs):
    spec = Spec("cpu", torch.float32, Shape(2, 3, 1100, 2))
    assert Workload.random(spec, visible).flops() == 4 * 2 * pairs
    assert Workload.random(replace(spec, train=True), visible).flops() == 14 * 2 * pairs


@pytest.mark.parametrize("most_scores", [1 << 20, 100])
def test_the_reference_sees_a_fault_in_each_result(monkeypatch, most_scores):
    monkeypatch.setitem(reference.CHUNK_SCORES, "cpu", 200)
    monkeypatch.setattr(reference, "SAMPLED_ROWS", 9)
    torch.manual_seed(0)
    spec = Spec("cpu", torch.float64, Shape(2, 4, 30, 8, kv_heads=2), train=True)
    work = Workload.random(spec, lambda b, h, i, j: (j < i) & (i - j < 5 + h + b), bias=True)

    def attend(q, k, v, bias):
        additive = bias.masked_fill(~work.mask(), -math.inf)
        return scaled_dot_product_attention(q, k, v, additive, enable_gqa=True)

    error = Reference(replace(work, most_scores=most_scores)).error
    result = work.step(attend)()
    assert error(result) < 1e-12
    for position in range(5):
        spoiled = [x * 1.01 if index == position else x for index, x in enumerate(result)]
        assert error(spoiled) == pytest.approx(0.01)
    result[2][0, 0, 0, 0] = math.nan
    assert error(result) == math.inf

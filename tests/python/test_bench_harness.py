"""The benchmark's timing and checks, on clocks that only pretend to run."""

import json
import math
from dataclasses import replace
from functools import partial
from itertools import count

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from AttentionGrid import reference
from AttentionGrid.bench import report, softmax
from AttentionGrid.bench.case import Case, Shape
from AttentionGrid.bench.compare import Measurement, Peer, Settings, Trial, compare
from AttentionGrid.bench.families import aft, hierarchical, landmark, reordered
from AttentionGrid.bench.limits import Limit
from AttentionGrid.bench.runner import Row
from AttentionGrid.bench.timing import Pace, median_ratio, time_in_turn
from AttentionGrid.bench.workload import Workload, step

CASE = Case("dense", None, torch.float32)

# Each call returns the seconds that it claims to have taken.
PACE = Pace(lambda call, repeats: sum(call() for _ in range(repeats)), 1, 100, most_rounds=5)


def row(**measured):
    return Row(CASE, Measurement(**{"error": 0, **measured}))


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


def test_the_right_peers_are_timed_and_the_rest_explained(monkeypatch):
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
    monkeypatch.setattr(Pace, "of", lambda *_: PACE)
    result = compare(trial, CASE, Settings(also={"asked"}, without={"unwanted"}))
    assert (result.seconds, result.best_peer) == (2, "fast")
    assert result.ratios == {"slow": 4, "fast": 1.5, "asked": 2}
    assert result.shares == {"peak": 0.75}
    assert result.missing == {
        "wrong": "ValueError: its result is off by nan",
        "absent": "ImportError: no such module",
        "unwanted": "left out on request",
    }


def test_the_worst_row_comes_first():
    rows = [
        row(error=None),
        row(error=1, ratios={"a": 9}),
        row(ratios={"a": 0.9, "ours in torch": 0.1}),
        row(ratios={"a": 9, "b": 1}),
        row(ratios={"a": 2, "ours in torch": 0.01}),
    ]
    assert sorted(rows[2:] + rows[1::-1], key=Row.rank) == rows


def test_a_result_that_is_not_finite_still_gives_valid_json():
    record = json.loads(json.dumps(report.record(row(error=math.inf)), allow_nan=False))
    assert (record["status"], record["error"]) == ("wrong", None)


@pytest.mark.parametrize(
    ("visible", "pairs"),
    [
        (None, 2 * 3 * 1100**2),
        (softmax.causal, 2 * 3 * 1100 * 1101 // 2),
        (lambda b, h, i, j: (i == j) & (h > b), 3 * 1100),
    ],
)
def test_only_visible_pairs_count(visible, pairs):
    forward, train = replace(CASE, shape=Shape(2, 3, 1100, 2)).both()
    assert softmax.flops(Workload.random(forward, visible=visible)) == pytest.approx(8 * pairs)
    assert softmax.flops(Workload.random(train, visible=visible)) == pytest.approx(28 * pairs)


@pytest.mark.parametrize("most_scores", [1 << 20, 100])
def test_the_reference_sees_a_fault_in_each_result(monkeypatch, most_scores):
    monkeypatch.setitem(softmax.CHUNK_SCORES, "cpu", 200)
    monkeypatch.setattr(softmax, "SAMPLED_ROWS", 9)
    monkeypatch.setattr(softmax, "MOST_SCORES", most_scores)
    torch.manual_seed(0)
    case = Case("bias", None, torch.float64, Shape(2, 4, 30, 8, kv_heads=2), train=True)
    sizes = case.shape.q, case.shape.kv, case.shape.kv, (2, 4, 30, 30)
    work = Workload.random(case, *sizes, visible=lambda b, h, i, j: (j < i) & (i - j < 5 + h + b))

    def attend(q, k, v, bias):
        additive = bias.masked_fill(~softmax.mask(work.visible, q, k), -math.inf)
        return scaled_dot_product_attention(q, k, v, additive, enable_gqa=True)

    error = softmax.against_reference(work)
    result = work.step(attend)()
    assert error(result) < 1e-12
    for position in range(5):
        spoiled = [x * 1.01 if index == position else x for index, x in enumerate(result)]
        assert error(spoiled) == pytest.approx(0.01)
    result[2][0, 0, 0, 0] = math.nan
    assert error(result) == math.inf


def _longnet(q, k, v):
    h, i, j = torch.arange(4)[:, None, None], torch.arange(256)[:, None], torch.arange(256)
    branches = (
        (i // (8 * rate) == j // (8 * rate)) & (i % rate == h % rate) & (j % rate == h % rate)
        for rate in reordered.LONGNET_RATES
    )
    return reference.attention(q, k, v, causal=True, mask=sum(branches))


def _aft(form, shape, causal, size=0, heads=0):
    spec = aft.Aft(form, shape, causal, size, heads)
    name = {"local": "band", "conv": "kernel"}.get(form, "bias")

    def formula(q, k, v, w=None):
        return reference.aft(q, k, v, causal=causal, **{name: w})

    return spec.workload, spec.formula, formula


FORMS = {
    "longnet": (Workload.random, reordered.longnet_form(256, 8), _longnet),
    "landmark": (
        Workload.random,
        partial(landmark.plain, run=64),
        partial(reference.landmark_attention, is_mem=None),
    ),
    "aft-conv": _aft("conv", (2, 5, 6, 8), False, size=3, heads=2),
}
for causal in (False, True):
    exact = partial(reference.hierarchical_attention, causal=causal)
    FORMS[f"hierarchical {causal}"] = (Workload.random, hierarchical.form(256, causal), exact)
    for form in ("simple", "local", "full"):
        FORMS[f"aft-{form} {causal}"] = _aft(form, (2, 20, 8), causal, size=4)


@pytest.mark.parametrize("name", FORMS)
def test_the_forms_that_check_long_rows_equal_the_reference(name):
    make, form, formula = FORMS[name]
    torch.manual_seed(0)
    work = make(Case(name, None, torch.float64, Shape(1, 4, 256, 4), train=True))
    torch.testing.assert_close(work.step(form)(), step(formula, work.inputs, work.dout)())

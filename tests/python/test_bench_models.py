"""The benchmark's rows of whole models, at a small size."""

import pytest
import torch

from AttentionGrid.bench import runner, stopwatch, timing
from AttentionGrid.bench.case import Case
from AttentionGrid.bench.compare import Settings
from AttentionGrid.bench.families import models


@pytest.mark.parametrize("work", ["prefill", "decode", "train"])
def test_a_row_agrees_with_sdpa_and_times_attention(device, work, monkeypatch):
    monkeypatch.setattr(timing.Pace, "of", lambda *_: timing.Pace(timing.cpu_clock, 0, 0, 1))
    case = Case("model", models.trial, torch.float32, device=device.type)
    result = runner.run(models.sized(case, work, 32, 1, heads=1), Settings()).measurement
    assert result.failure is None
    assert result.error < 1e-4
    assert result.attention_seconds.keys() == {"ours", "sdpa"}
    assert min(result.attention_seconds.values()) > 0


def test_the_stopwatch_counts_both_passes_of_attention_and_nothing_else(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(stopwatch.time, "perf_counter", lambda: now[0])

    def spend(x, forward, backward):
        now[0] += forward
        y = x.clone()
        y.register_hook(lambda _: now.append(now.pop() + backward))
        return y

    watch = stopwatch.Stopwatch(lambda _, q, k, v: (spend(q + k + v, 1, 2) * 1, None), "cpu")
    for _ in range(2):
        watch.start_step()
        x = torch.ones(1, requires_grad=True)
        out, _ = watch(None, *(spend(x, 10, 20) for _ in range(3)))
        spend(out, 100, 200).backward()
    assert watch.seconds() == 3

"""The benchmark's whole jobs, with one layer each."""

import pytest

from AttentionGrid.bench import runner, timing
from AttentionGrid.bench.compare import Settings
from AttentionGrid.bench.families import jobs

SMALL = {
    "bert": (jobs._bert, 1, 16, 1),
    "encoder": (jobs.encoder, 64),
    "minilm": (jobs._minilm, 3, 32, 1),
    "whisper": (jobs._whisper, 2, 1),
    "vit": (jobs._vit, "vit_tiny_patch16_224", 1, 1),
    "dit": (jobs._dit, 96, 1),
}


@pytest.mark.parametrize("name", SMALL)
def test_a_job_agrees_with_pytorch(name, monkeypatch):
    monkeypatch.setattr(timing.Pace, "of", lambda *_: timing.Pace(timing.cpu_clock, 0, 0, 1))
    result = runner.run(jobs.row(name, *SMALL[name]), Settings()).measurement
    assert result.failure is None
    assert 0 < result.error < 1e-5
    assert result.ratios.keys() == {"pytorch"}

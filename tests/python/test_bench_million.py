import pytest

from AttentionGrid.bench import runner
from AttentionGrid.bench.compare import Settings

CASES = runner.fixed_cases("cpu", 0, runner.Filters(mechanisms=["million"]))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.options["form"])
def test_trains_at_a_million_tokens_in_linear_memory(case):
    """The time is the benchmark's to judge."""
    row = runner.run(case, Settings())
    assert row.status == "ok", row.measurement
    assert row.measurement.shares["tokens/byte of 100k"] > 1 / 1.5

import pytest

from AttentionGrid.bench.case import Settings
from AttentionGrid.bench.families import million


@pytest.mark.slow
@pytest.mark.parametrize("mechanism", million.MECHANISMS)
def test_trains_at_a_million_tokens_in_linear_memory(mechanism):
    """The time is the benchmark's to judge."""
    measurement = million.measure(mechanism, Settings())
    assert measurement.error < 1e-5
    assert measurement.shares[million.MEMORY] > 1 / 1.5

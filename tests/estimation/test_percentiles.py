import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_energybench.estimation.sampling_error import percentile


def queue_s(draws, requests):
    """Latencies of one server that is busy 70% of the time, in its steady state. Each wait is much like the last."""
    latencies_s = [draws.exponential(1 / 0.3)]
    for gap_s, service_s in draws.exponential([1 / 0.7, 1], (requests - 1, 2)):
        latencies_s.append(max(0, latencies_s[-1] - gap_s) + service_s)
    return np.array(latencies_s)


@pytest.mark.parametrize("percent", [50, 90, 99])
@pytest.mark.parametrize(("requests", "is_queue"), [(10, False), (100, False), (1000, True)])
def test_the_interval_holds_the_true_percentile(percent, requests, is_queue):
    draws, true_s = np.random.default_rng(0), -np.log(1 - percent / 100) / 0.3
    samples = (queue_s(draws, requests) if is_queue else draws.exponential(1 / 0.3, requests) for _ in range(200))
    figures = [percentile(one, percent) for one in samples]
    assert np.mean([one.low <= true_s <= one.high for one in figures]) >= 0.88
    assert np.median([one.high for one in figures]) < 4 * true_s


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.floats(0, 1e4), min_size=1, max_size=300), st.sampled_from([50, 90, 99]))
def test_it_is_numpys_and_lies_in_a_finite_interval(samples, percent):
    value, low, high = percentile(np.array(samples), percent).numbers
    assert value == np.percentile(samples, percent)
    assert 0 <= low <= value <= high < np.inf

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_energybench.meters.poller import RingClock

PERIOD_S, POLL_S, RING_SIZE = 0.0201, 0.013, 120


def placed(stamp_of, seconds=4.0):
    """Poll a ring whose samples hold their true times as their watts."""
    taken_s, clock, updates = np.arange(0.001, 3 + seconds, PERIOD_S), RingClock(), []
    for now_s in np.arange(3, 3 + seconds, POLL_S):
        ring = [(stamp_of(at_s, now_s), at_s) for at_s in taken_s[taken_s <= now_s][-RING_SIZE:]]
        updates += clock.place([one for one in ring if one[0] > clock.wanted_after_s], now_s, now_s + 0.0002)
    return np.array([(update.seen_s, update.value) for update in updates]).T


@settings(derandomize=True, max_examples=25, deadline=None)
@given(
    origin_s=st.sampled_from([1.8e9, 1.8e9 + 0.3, 5000.0]),
    step_s=st.sampled_from([0, 0.5, -0.5, 30, -30, -3600]),
    step_at_s=st.floats(3.5, 5),
)
def test_samples_get_their_true_times_from_any_origin_and_across_a_step_of_the_clock(origin_s, step_s, step_at_s):
    at_s, true_s = placed(lambda at_s, _: origin_s + at_s + step_s * (at_s > step_at_s))
    assert (np.diff(at_s) > 0).all()
    assert len(at_s) >= 0.9 * 4 / PERIOD_S
    assert np.abs(at_s - true_s).max() < PERIOD_S + POLL_S
    assert at_s[-1] == pytest.approx(true_s[-1], abs=0.002)


def test_a_sample_whose_stamp_wavers_between_reads_counts_once():
    _, true_s = placed(lambda at_s, now_s: 1.8e9 + at_s + 2e-4 * np.sin(1e3 * now_s))
    assert len(set(true_s)) == len(true_s) == pytest.approx(4 / PERIOD_S, abs=2)

import itertools
import math

import pytest

from pytest_energybench.estimation import power_cap
from pytest_energybench.estimation.observations import Chunk


def stop(slowdown_at, capped=1.0):
    """When a loop may stop, and the mean time of the calls that count."""
    chunks, at_s = [], 0.0
    while not chunks or not (clock := power_cap.clock(chunks, capped)).is_settled:
        chunks.append(Chunk(at_s, at_s := at_s + 0.04 * slowdown_at(at_s), 20))
    used = [chunk for chunk in chunks if chunk.start_s >= clock.since_s]
    return at_s, (used[-1].end_s - used[0].start_s) / (0.04 * len(used))


@pytest.mark.parametrize("cycle_s", [0.5, 1, 2])
@pytest.mark.parametrize("hunting_s", [2, 4])
def test_no_plateau_of_a_hunting_clock_is_taken_for_the_answer(cycle_s, hunting_s):
    def slowdown_at(at_s):
        return 1 + 0.13 * (0.6 if at_s / cycle_s % 1 < 0.4 else -0.4) * math.exp(-max(0, at_s - hunting_s))

    assert stop(slowdown_at)[1] == pytest.approx(1, abs=0.005)


def test_a_steady_clock_is_watched_for_one_cycle_and_an_uncapped_one_not_at_all():
    assert stop(lambda _: 1)[0] == pytest.approx(1.2, abs=0.05)
    assert stop(lambda _: 1, capped=0)[0] == 0.04


def test_calls_that_never_settle_are_given_up_on():
    assert stop(lambda at_s: 1 + 0.1 * math.sin(5 * at_s)) == pytest.approx((8, 1), rel=0.01)


def test_a_late_upset_does_not_bring_the_warm_up_back():
    slowdowns = [1.1 if index % 25 < 10 else 1 for index in range(75)] + [1] * 50 + [1.3] * 2
    ends_s = list(itertools.accumulate((0.04 * one for one in slowdowns), initial=0))
    clock = power_cap.clock([Chunk(*span_s, 20) for span_s in itertools.pairwise(ends_s)], 1.0)
    assert (clock.is_settled, clock.since_s) == (False, 3)


def test_a_glimpse_of_a_capped_card_claims_no_precision():
    assert power_cap.clock([Chunk(0, 0.4, 200)], 1.0).uncertainty_share > 0.05

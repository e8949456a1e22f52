import itertools
import math
import random

import pytest

from pytest_energybench.estimation import power_cap
from pytest_energybench.estimation.observations import Chunk
from pytest_energybench.measure.turns.rounds import order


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


def in_turns(slowdown_at, seconds):
    """The chunks of two sides, of which the second is 10% slower."""
    sides, at_s = ([], []), 0.0
    while at_s < seconds:
        side = order(int(at_s / 0.5), 2)[int(at_s / 0.25) % 2]
        sides[side].append(Chunk(at_s, at_s := at_s + 0.06 * (1 + 0.1 * side) * slowdown_at(at_s), 30))
    return sides


@pytest.mark.parametrize("cycle_s", [0.5, 0.7, 1, 1.15, 1.6, 2])
def test_a_cycle_is_found_whatever_its_length_once_it_has_been_seen_a_few_times(cycle_s):
    def slowdown_at(at_s):
        return 1 + 0.08 * (at_s / cycle_s % 1 < 0.4)

    assert power_cap.cycle_s(in_turns(slowdown_at, 1.9 * cycle_s)) is None
    assert power_cap.cycle_s(in_turns(slowdown_at, 3 * cycle_s)) == pytest.approx(cycle_s, rel=0.05)


@pytest.mark.parametrize("seed", range(10))
def test_calls_that_are_only_uneven_have_no_cycle(seed):
    chance = random.Random(seed)
    assert power_cap.cycle_s(in_turns(lambda _: chance.uniform(0.8, 1.2), 3)) is None

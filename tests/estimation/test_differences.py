"""The statistics of a paired comparison, on made-up rounds."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_energybench.estimation.differences import RoundEnergies, difference, seconds_by_block
from pytest_energybench.estimation.observations import Block, Chunk
from pytest_energybench.estimation.sampling_error import student_t
from pytest_energybench.measure.turns.changes import ChangeRule, InterimCheck
from pytest_energybench.measure.turns.rounds import CheckSchedule, order


def went_later(rounds):
    return [order(number, 2).index(1) - order(number, 2).index(0) for number in range(rounds)]


@pytest.mark.parametrize(
    ("alpha", "freedom", "published"), [(0.05, 1, 12.706), (0.05, 7, 2.365), (0.001, 4, 8.610), (0.01, 1000, 2.581)]
)
def test_students_t(alpha, freedom, published):
    assert student_t(alpha, freedom) == pytest.approx(published, abs=0.002)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    st.integers(2, 30).map(lambda pairs: 2 * pairs),
    st.floats(-0.3, 0.3),
    st.floats(-0.002, 0.002),
    st.floats(-0.03, 0.03),
)
def test_neither_drift_nor_going_first_favours_a_side(rounds, share, drift_per_block, cost_of_going_first):
    amounts = np.empty((rounds, 2))
    for number in range(rounds):
        for place, side in enumerate(order(number, 2)):
            drift = drift_per_block * (2 * number + place)
            amounts[number, side] = (1 + share * side) * (1 + drift) * (1 + cost_of_going_first * (place == 0))
    found = difference(amounts, np.ones_like(amounts), went_later(rounds), expected_error=0)
    assert np.expm1(found.log_ratio) == pytest.approx(share, abs=0.002)  # 0.0017 at the worst corner


@pytest.mark.parametrize("sides", [2, 3, 5])
def test_each_side_has_each_place_equally_often(sides):
    places = np.array([order(number, sides) for number in range(2 * sides)])
    assert all(sorted(column) == sorted([*range(sides)] * 2) for column in places.T)


def final_look(chance, share, judge, scatter=0.004):
    """Rounds of 0.5 s, looked at as often as is allowed, until the judge is sure or 20 s are up."""
    amounts, checks = (1 + scatter * chance.standard_normal((40, 2))) * [1, 1 + share], CheckSchedule(0, 20)
    for rounds in range(4, 41):
        if rounds == 40 or checks.is_due(rounds / 2):
            found = difference(
                amounts[:rounds], np.ones((rounds, 2)), went_later(rounds), scatter * (2 / rounds) ** 0.5
            )
            check = InterimCheck(
                {"energy": found}, checks.last_alpha if rounds == 40 else checks.spend(rounds / 2), rounds, 0
            )
            if rounds == 40 or judge.is_sure(check):
                return check
    raise AssertionError


def test_the_interval_holds_though_it_stops_as_soon_as_it_is_sure():
    chance, judge = np.random.default_rng(0), ChangeRule({"energy": 0.01}, 1)
    checks = [final_look(chance, 0.01, judge) for _ in range(400)]  # just at the threshold, where peeking hurts most
    intervals = [check.differences["energy"].shares(check.alpha) for check in checks]
    assert sum(not low <= 0.01 <= high for low, high in intervals) <= 20


def test_with_many_tests_a_regression_needs_more_evidence():
    def mean_rounds(comparisons):
        chance, judge = np.random.default_rng(0), ChangeRule({"energy": 0.0}, comparisons)
        return np.mean([final_look(chance, 0.008, judge).rounds for _ in range(40)])

    assert mean_rounds(1) < 0.8 * mean_rounds(1000) < 0.8 * 40


@pytest.mark.parametrize(("rounds", "chunks"), [(2, 1), (2, 4), (4, 1), (4, 4)])
def test_a_few_rounds_of_uneven_calls_seldom_look_sure(rounds, chunks):
    draws, misses, clock = np.random.default_rng(0), 0, itertools.count(step=10)

    def block():
        some = [Chunk(at_s := next(clock), at_s + draws.uniform(0.5, 1.5), 1) for _ in range(chunks)]
        return Block(some, chunks, {}, 0.0)

    for _ in range(400):
        blocks = [[block(), block()] for _ in range(rounds)]
        found = RoundEnergies(blocks, seconds_by_block(blocks), 0.01, 0, power_errors=np.zeros(2)).differences(1, True)[
            "energy"
        ]
        low, high = found.shares(0.005)
        misses += not low < 0 < high
    assert misses <= (12 if rounds * chunks == 2 else 6)

"""When the gate asks for another measurement, on a script of results and with no clock."""

import pytest

from pytest_energybench.gate.confirming import next_limits
from pytest_energybench.gate.policy import Policy
from pytest_energybench.gate.verdicts import Evidence, judge
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.results.intervals import Metric
from pytest_energybench.results.record import Device, MeterInfo, Record, Sampling

TEN_PERCENT = Policy.from_flags(["energy:10%"])


def record(joules, width=0.005, seconds=1.0, virtual=False, reference_s=1.0):
    def metric(value, unit):
        return Metric(value=value, low=value * (1 - width), high=value * (1 + width), unit=unit)

    cpu = Device(name="CPU", uuid="CPU-1", virtual=virtual, reference_s=reference_s)
    return Record(
        metrics={"energy": metric(joules, "J"), "power": metric(10, "W"), "time": metric(joules / 10, "s")},
        meter=MeterInfo(kind="estimate", source="cpu-time", estimated=True, devices=[cpu], watts_per_core=10),
        sampling=Sampling(calls=100, seconds=seconds, stopped_by="precision"),
    )


def gated(*script, max_s=10.0, policy=TEN_PERCENT, saved=None, **machine):
    """The last status, and the seconds asked for at each further measurement. The script's last result repeats."""
    baseline, results, asked_s = record(1.0, **machine | (saved or {})), [*script], []

    def measured(seconds):
        result = results.pop(0) if len(results) > 1 else results[0]
        return Evidence(record(**machine | result, seconds=seconds), True, baseline)

    attempts = [measured(1.0)]
    while limits := next_limits("test_it", attempts, policy, Limits(max_s)):
        assert limits.min_s <= limits.max_s
        asked_s.append(limits.min_s)
        attempts.append(measured(limits.min_s))
    verdict = judge("test_it", attempts[-1], policy)
    return "no evidence" if verdict.failed and verdict.status == "inconclusive" else verdict.status, asked_s


SAME, DOUBLE, HALF, VAGUE = {"joules": 1.0}, {"joules": 2.0}, {"joules": 0.5}, {"joules": 1.0, "width": 0.3}


@pytest.mark.parametrize(("result", "status"), [(SAME, "unchanged"), (HALF, "improved")])
def test_a_clear_pass_is_measured_once(result, status):
    assert gated(result) == (status, [])


@pytest.mark.parametrize(("second", "status"), [(DOUBLE, "regressed"), (SAME, "unchanged")])
def test_a_regression_must_show_twice(second, status):
    assert gated(DOUBLE, second) == (status, [1.5])


def test_a_regression_is_confirmed_even_when_the_time_is_spent():
    assert gated(DOUBLE, max_s=1.0) == ("regressed", [1.0])


def test_a_regression_that_fails_nothing_is_not_confirmed():
    assert gated(DOUBLE, policy=Policy()) == ("regressed", [])


def test_a_virtual_machines_slow_period_is_waited_out():
    assert gated(DOUBLE, DOUBLE, SAME, virtual=True, max_s=100)[0] == "inconclusive"  # it passes
    assert gated(DOUBLE, virtual=True, max_s=100) == ("regressed", [1.5, 3, 6])


def test_an_unclear_result_gets_twice_the_time_and_then_all_that_is_left():
    assert gated(VAGUE) == ("inconclusive", [2, 7])
    assert gated(VAGUE, SAME) == ("unchanged", [2])


def test_a_regression_that_shows_late_is_confirmed_too():
    assert gated(VAGUE, DOUBLE) == ("regressed", [2, 3])


def test_more_time_is_not_spent_where_the_doubt_is_not_this_measurements():
    assert gated({"joules": 1.1}) == ("inconclusive", [2])


def test_a_slowed_machine_is_given_time_to_recover():
    slowed = {"joules": 1.15, "reference_s": 1.5}
    assert gated(slowed, slowed, SAME) == ("unchanged", [2, 7])


UNKNOWN = {"joules": 3.0, "width": 2.0}


@pytest.mark.parametrize(("later", "status"), [(SAME, "unchanged"), (DOUBLE, "regressed")])
def test_a_test_without_evidence_goes_on_past_the_time_limit(later, status):
    found, asked_s = gated(UNKNOWN, UNKNOWN, later, max_s=1.0)
    assert (found, asked_s[:2]) == (status, [3, 9])


def test_a_test_that_never_gives_evidence_fails_in_the_end():
    status, asked_s = gated(UNKNOWN)
    assert status == "no evidence"
    assert 100 < sum(asked_s) <= 150


def test_a_wide_baseline_is_tried_once_more_and_not_waited_for():
    assert gated(SAME, saved={"width": 0.9}) == ("no evidence", [3])


def test_a_result_that_will_be_saved_is_measured_until_it_can_be_a_baseline():
    assert gated(VAGUE, SAME, max_s=1.0, policy=Policy(is_saved=True)) == ("unchanged", [3])
    assert gated(VAGUE, SAME, max_s=1.0, policy=Policy()) == ("unchanged", [])


def test_a_budget_needs_evidence_too():
    budget = Policy(budgets={"energy": 1.1})
    assert gated(UNKNOWN, policy=budget)[0] == "no evidence"
    assert gated(VAGUE, policy=budget)[0] == "inconclusive"


@pytest.mark.parametrize("max_s", [0.5, 3.5, 4, 10])
def test_no_attempt_in_overtime_is_shorter_than_the_one_that_it_replaces(max_s):
    _, asked_s = gated({"joules": 0.01, "width": 500}, max_s=max_s)
    assert asked_s
    assert asked_s == sorted(asked_s)

"""One-off costs, single calls and cycles, on a scripted clock and meter."""

import itertools
import types

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from pytest_energybench.measure.bench import Bench
from pytest_energybench.measure.meter_pool import MeterChoice, MeterPool
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.measure.task import Task
from pytest_energybench.meters.lock import SensorLocks
from pytest_energybench.system.clock import Clock

WATTS = 10


def measure(seconds_of_call, cycle=1, wait_of_call=lambda _: 0, **limits):
    """The record of work whose call of each number, from 0, takes these seconds, and waits so long for a core."""
    clock, numbers = types.SimpleNamespace(now_s=0.0, starved_s=0.0), itertools.count()

    def call():
        number = next(numbers)
        clock.starved_s += wait_of_call(number)
        clock.now_s += seconds_of_call(number) + wait_of_call(number)

    def running_s():
        return clock.now_s - clock.starved_s

    meters = MeterPool(
        MeterChoice("estimate"), Clock(lambda: clock.now_s, running_s, running_s, lambda: clock.starved_s)
    )
    bench = Bench(meters, locks := SensorLocks(on_wait=print), Limits(**limits))
    try:
        with bench.warmed_up(Task.of_function(call, (), None, None, lambda: None, None, None, cycle)):
            return bench.measure(bench.limits).record
    finally:
        locks.release()


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    call_s=st.sampled_from([0.001, 0.02, 0.1]),
    slow_calls=st.sets(st.integers(0, 7), min_size=1, max_size=3),
    one_off_s=st.sampled_from([1, 6, 60]),
)
def test_a_one_off_on_any_of_the_first_calls_is_left_out_and_its_size_reported(call_s, slow_calls, one_off_s):
    assume(not slow_calls >= {0, 1})  # by their times, two like calls are steady work
    paid_s = []
    record = measure(lambda number: paid_s.append(one_off_s * (number in slow_calls)) or call_s + paid_s[-1])
    assert record.metrics["energy"].value == pytest.approx(WATTS * call_s)
    assert record.sampling.one_off_s == pytest.approx(sum(paid_s))
    assert ("a one-off cost of" in str(record.notes)) == any(paid_s)


@pytest.mark.parametrize("waiting_calls", [{0}, {1}, {0, 2}])
def test_a_wait_for_a_core_casts_no_doubt_on_a_few_calls_even_in_the_warm_up(waiting_calls):
    record = measure(lambda _: 0.05, wait_of_call=lambda number: 0.1 * (number in waiting_calls), max_s=0.14)
    assert record.metrics["energy"].value == pytest.approx(WATTS * 0.05)
    assert record.metrics["energy"].half_width_share < 0.15


@pytest.mark.parametrize("compiling_calls", [2, 4, 1000])
def test_calls_in_which_torch_compiles_are_no_steady_work_however_alike(compiling_calls):
    double = torch.compile(lambda x: x * 2, backend="eager", dynamic=False)

    def seconds_of_call(number):
        if number < compiling_calls:
            double(torch.ones(number + 2))
        return 6 if number < compiling_calls else 0.01

    record = measure(seconds_of_call)
    torch.compiler.reset()
    if compiling_calls < 1000:
        assert (record.metrics["energy"].value, record.warnings) == (pytest.approx(WATTS * 0.01), [])
    else:
        assert "torch.compile kept compiling" in str(record.faults)


def test_steady_calls_get_no_caveat():
    record = measure(lambda _: 0.01)
    assert (record.notes, record.sampling.one_off_s) == ([], 0)


@pytest.mark.parametrize("period", [2, 5, 10])
def test_a_cost_that_comes_round_again_is_part_of_the_work(period):
    energy = measure(lambda number: 0.01 + 0.2 * (number % period == 1)).metrics["energy"]
    assert energy.low <= WATTS * (0.01 + 0.2 / period) <= energy.high
    assert energy.value == pytest.approx(WATTS * (0.01 + 0.2 / period), rel=0.15)


@pytest.mark.parametrize("seconds", [(5.5, 8.5), (8.5, 5.5)])
def test_a_figure_from_one_call_says_so_and_its_interval_allows_for_the_warm_up(seconds):
    record = measure(lambda number: seconds[number % 2])
    assert record.metrics["energy"].low < WATTS * 7 < record.metrics["energy"].high
    assert "rest on one call" in str(record.notes)


def test_a_precision_that_was_not_reached_is_named():
    record = measure(lambda number: 0.01 * (1 + number / 200), precision_share=0.001, max_s=2)
    assert "the precision of 0.1% was not reached" in str(record.notes)


@pytest.mark.parametrize("cycle", [3, 1000])
def test_whole_cycles_give_the_mean_call(cycle):
    def sorted_batches(number):
        return 0.006 if number % cycle >= cycle * 2 // 3 else 0.002

    mean_s = sum(map(sorted_batches, range(cycle))) / cycle
    record = measure(sorted_batches, cycle=cycle)
    assert record.metrics["energy"].value == pytest.approx(WATTS * mean_s)
    assert record.sampling.calls % cycle == 0

"""The stopping rule, and the CPU's sampler on a scripted clock, meter and machine."""

import dataclasses
import time
import types

import pytest

from pytest_energybench.errors import MeterError
from pytest_energybench.measure.cpu_sampler import CpuSampler
from pytest_energybench.measure.cpu_speed import CpuSpeed
from pytest_energybench.measure.loop import Loop
from pytest_energybench.measure.stopping import GPU_RULE, Limits
from pytest_energybench.measure.task import Work
from pytest_energybench.meters.cpu import CpuTimeEstimate
from pytest_energybench.system.clock import Clock

WATTS, CALL_S = 10, 0.002


@pytest.mark.parametrize(
    ("limits", "elapsed_s", "half_width_share", "under_way_s", "is_met"),
    [
        (Limits(), 0.4, 0.0, 0, False),
        (Limits(), 0.5, 0.007, 0, True),
        (Limits(), 3, 0.008, 0, False),
        (Limits(), 6, 0.013, 0, True),
        (Limits(), 1, 0.008, 0.5, True),
        (Limits(min_s=2), 1, 0.0, 0, False),
        (Limits(precision_share=0.007), 600, 0.008, 0, False),
        (Limits(precision_share=0.007), 1, 0.008, 0.5, False),
    ],
)
def test_only_the_default_bar_is_lowered_with_time(limits, elapsed_s, half_width_share, under_way_s, is_met):
    assert GPU_RULE.under(limits).is_met(elapsed_s, half_width_share, under_way_s) == is_met


@pytest.fixture
def measure(monkeypatch):
    """measure(cost, slowdown, **limits): each is a function of the time, and multiplies a call's 2 ms."""
    clock = types.SimpleNamespace(now_s=0.0, resumed_s=0.0)
    speed = CpuSpeed()
    speed.note(1.0, waited=False)

    def measure(cost=lambda _: 1, slowdown=lambda _: 1, watts=WATTS, **limits):
        def call():
            clock.now_s += CALL_S * cost(clock.now_s) * slowdown(clock.now_s)

        clock.now_s = 0.0
        monkeypatch.setattr("pytest_energybench.measure.cpu_speed.reference_s", lambda: slowdown(clock.now_s))
        meter = types.SimpleNamespace(
            kind="estimate",
            source="cpu-time",
            resume=lambda: setattr(clock, "resumed_s", clock.now_s),
            pause=lambda: watts * (clock.now_s - clock.resumed_s),
        )
        loop = Loop(Work(call), sync=lambda: None, clock=Clock(lambda: clock.now_s, starved_s=lambda: 0.0))
        return CpuSampler(meter, speed).measure(loop, Limits(**limits), loop.warm_up())

    return measure


def drifting(at_s):
    return 1 + at_s / 4


@pytest.mark.parametrize(("limits", "floor_s"), [({}, 0.6), ({"min_s": 2}, 2)])
def test_steady_work_stops_at_the_floor(measure, limits, floor_s):
    found = measure(**limits)
    assert (found.stopped_by, found.seconds) == ("precision", pytest.approx(floor_s, abs=0.05))
    assert found.energy_j.value == pytest.approx(WATTS * CALL_S)


def test_noisy_work_stops_with_a_wider_interval_unless_a_precision_was_asked_for(measure):
    relaxed, held = measure(drifting), measure(drifting, precision_share=0.001, max_s=5)
    assert relaxed.stopped_by == "precision"
    assert relaxed.energy_j.half_width_share > 0.025
    assert (held.stopped_by, held.seconds) == ("max-time", pytest.approx(5, abs=0.01))


def test_a_call_longer_than_the_cap_is_measured_once(measure):
    assert [chunk.calls for chunk in measure(lambda _: 1000, max_s=0.1).chunks] == [1]


def test_the_start_is_left_out_as_warm_up(measure):
    assert measure(lambda at_s: 3 if at_s < 0.05 else 1).energy_j.value == pytest.approx(WATTS * CALL_S)


def test_moments_when_the_machine_is_slowed_are_left_out(measure):
    found = measure(slowdown=lambda at_s: 2 if at_s % 0.6 < 0.3 else 1, min_s=1.5)
    assert found.energy_j.value == pytest.approx(WATTS * CALL_S)


def test_a_machine_that_stays_slow_is_waited_for_only_once(measure):
    seconds = [measure(slowdown=lambda _: 2).seconds for _ in range(2)]
    assert seconds == pytest.approx([2.5, 0.6], abs=0.05)


def test_a_frozen_meter_is_an_error(measure):
    with pytest.raises(MeterError, match="did not move"):
        measure(watts=0)


def test_threaded_work_counts_only_while_all_its_virtual_cores_are_quiet(monkeypatch, scripted_clock):
    def slowdown():
        return 1.5 if time.thread_time() % 0.8 < 0.4 else 1

    def call():
        until_s = time.thread_time() + CALL_S * slowdown()
        while time.thread_time() < until_s:
            pass

    class TwoCores(CpuTimeEstimate):
        def pause(self):
            return 2 * super().pause()

    monkeypatch.setattr("pytest_energybench.measure.cpu_speed.threads_reference_s", slowdown)
    sampler, loop = (
        CpuSampler(TwoCores(WATTS, clock=scripted_clock), CpuSpeed()),
        Loop(Work(call), lambda: None, clock=scripted_clock),
    )
    sampler.identities = [dataclasses.replace(sampler.identities[0], virtual=True)]
    (cpu,) = sampler.measure(loop, Limits(min_s=2), loop.warm_up()).devices
    assert cpu.energy_j.value == pytest.approx(2 * WATTS * CALL_S, rel=0.1)
    assert cpu.threads_reference_s == 1

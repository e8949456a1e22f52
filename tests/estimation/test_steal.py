"""A virtual machine whose cores the hypervisor takes away."""

import pytest
from on_the_rig import JOULES, NVML, PRELUDE, warnings

STEALING = """
import itertools, psutil

real_times, calls = psutil.cpu_times, itertools.count()

def stalling():
    if next(calls) % 100 == 0:
        gpu.synchronize()
        time.sleep(0.06)  # like stolen time, it is no wait in the run queue
    kernel()

@pytest.fixture
def stealing(monkeypatch):
    times = real_times()._replace(nice=0, system=0)
    monkeypatch.setattr(psutil, "cpu_times", lambda: times._replace(user=time.monotonic(), steal=time.monotonic() / 2))

def test_stalled(energybench, stealing):
    measure(energybench, stalling)

def test_undisturbed(energybench, stealing):
    measure(energybench)
"""


@pytest.mark.rig
@pytest.mark.thorough
def test_stolen_time_widens_the_interval_only_of_calls_that_it_held_up(pytester, gpus, saved):
    gpus("h100")
    pytester.makepyfile(PRELUDE + STEALING)
    pytester.runpytest_subprocess(*NVML, "--energybench-max-time=2.5").assert_outcomes(passed=3)
    stalled, undisturbed = saved()["test_stalled"], saved()["test_undisturbed"]
    assert stalled["metrics"]["energy"]["low"] < JOULES < stalled["metrics"]["energy"]["value"] / 1.03
    assert "the hypervisor took this machine's cores away for 33%" in warnings(stalled)
    assert stalled["meter"]["devices"][0]["widened_by"]["stolen-time"] > 0.015
    assert undisturbed["metrics"]["energy"]["low"] > 0.93 * JOULES
    assert "hypervisor" not in warnings(undisturbed)

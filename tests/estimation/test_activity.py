import pytest

from pytest_energybench.estimation import activity
from pytest_energybench.estimation.observations import Chunk
from pytest_energybench.meters.readings import NVML_DATASHEET, Status

LIGHT = activity.Power(mean_w=135, peak_w=140, idle_w=115, limit_w=700)


def judged(busy_share, before_share, seconds, phase_s):
    """Light work from 0 s, on a card whose utilisation is the mean of the last whole second."""
    updated_s = seconds - (seconds - phase_s) % 1
    ours = min(1, max(0, updated_s))
    reading = round(ours * busy_share + (1 - ours) * before_share, 2)
    status = [Status(at_s=seconds, busy_share=reading)]
    return activity.classify(LIGHT, status, [Chunk(0, seconds, 10)], had_rested=False, datasheet=NVML_DATASHEET)


@pytest.mark.parametrize("seconds", [0.3, 1.05, 1.2, 1.6, 2.0])
def test_a_busy_gpu_is_never_said_to_wait_however_short_the_run(seconds):
    assert {judged(0.6, 0, seconds, phase / 20).busy_share for phase in range(20)} == {None}


@pytest.mark.parametrize("before_share", [0, 1])
def test_a_waiting_gpu_is_found_in_a_run_that_ends_just_before_a_fresh_reading(before_share):
    for phase in range(20):
        assert judged(0.05, before_share, 2.0, phase / 20).busy_share == pytest.approx(0.05, abs=0.01)


@pytest.mark.parametrize("seconds", [2.02, 2.08, 2.2])
def test_the_idle_time_after_the_work_does_not_count_against_it(seconds):
    status = [Status(at_s=seconds - 0.05, busy_share=1), Status(at_s=seconds + 0.09, busy_share=0.45)]
    busy = LIGHT._replace(mean_w=240, peak_w=245)
    assert (
        activity.classify(busy, status, [Chunk(0, seconds, 10)], had_rested=False, datasheet=NVML_DATASHEET).busy_share
        == 1
    )


@pytest.mark.parametrize(
    ("side_w", "busiest_w", "is_idle"), [(104.9, 105.1, False), (104.5, 106, False), (100, 106, True), (104, 400, True)]
)
def test_a_side_is_idle_only_if_it_is_nearer_to_idle_than_to_the_other_side(side_w, busiest_w, is_idle):
    assert activity.was_only_used_by_others(side_w, busiest_w, idle_w=100) == is_idle

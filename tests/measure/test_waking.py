"""Which GPUs work wakes, on scripted cards whose utilisation is the mean of the last whole period."""

import time

import pytest

from pytest_energybench.measure import waking
from pytest_energybench.meters.readings import Datasheet, Source, SourceKind

pytestmark = pytest.mark.real_time

PERIOD_S = 0.1  # a tenth of a real card's


class Gpu:
    uuid = "GPU-1"
    datasheet = Datasheet((Source("watts", SourceKind.POWER, 0.01, lag_s=0),), PERIOD_S, 2.1 * PERIOD_S)

    def __init__(self, load_w, busy_until_s=0.0):
        self.load_w, self.since_s, self.until_s = load_w, 0.0, busy_until_s

    def work(self):
        now_s = time.perf_counter()
        self.since_s, self.until_s = now_s if now_s > self.until_s else self.since_s, now_s + 0.01
        time.sleep(0.001)

    def read(self, source):
        return 100 + self.load_w * (time.perf_counter() < self.until_s)

    def busy_share(self):
        end_s = time.perf_counter() // PERIOD_S * PERIOD_S
        return max(0, min(self.until_s, end_s) - max(self.since_s, end_s - PERIOD_S)) / PERIOD_S


@pytest.mark.parametrize("load_w", [300, 2])
def test_neither_an_earlier_test_nor_another_job_is_taken_for_ours(load_w):
    earlier, foreign, ours = Gpu(300, time.perf_counter()), Gpu(300, float("inf")), Gpu(load_w)
    assert waking.woken_by(ours.work, [earlier, foreign, ours]) == [ours]


def test_a_gpu_that_others_keep_busy_is_suspected_once():
    busy, foreign = Gpu(300, float("inf")), set()
    first = waking.UnmeteredGpus([busy], foreign)
    assert first.active([]) == [busy]
    first.clear([busy])
    assert waking.UnmeteredGpus([busy], foreign).active([]) == []

    busy.until_s = 0
    later = waking.UnmeteredGpus([busy], foreign)
    busy.until_s = float("inf")
    assert later.active([]) == [busy]

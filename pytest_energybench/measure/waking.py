"""Which GPUs a piece of work wakes: those that draw more while it runs than before and after it."""

from __future__ import annotations

import contextlib
import statistics
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from pytest_energybench.meters.gpu import Gpu, watts_now
from pytest_energybench.meters.readings import Datasheet
from pytest_energybench.system.clock import now_s

# In the periods of the GPU's sources.
_POWER_LAG_PERIODS = 2.5  # until earlier work has left the power reading
_SHORTEST_RUN_PERIODS, _POLL_PERIODS = 6, 0.5
_UNUSED_AFTER_PERIODS = 1.5  # of utilisation, which has then seen half a period of the work
_WOKEN_POWER, _WOKEN_SHARE = 1.1, 0.02


class _Reading(NamedTuple):
    """One reading of a GPU's power and utilisation. 0 stands for a reading that the card does not give."""

    at_s: float
    watts: float
    busy_share: float

    @classmethod
    def of(cls, gpu: Gpu) -> _Reading:
        return cls(now_s(), watts_now(gpu) or 0.0, gpu.busy_share() or 0.0)


class UnmeteredGpus:
    """Watches GPUs for a cheap first sign that the work runs on them too. `woken_by` is the proof."""

    def __init__(self, gpus: Sequence[Gpu], foreign: set[Gpu]) -> None:
        """`foreign` holds, for a whole run, the GPUs that other people's work keeps busy."""
        self._before, self._foreign = {gpu: _Reading.of(gpu) for gpu in gpus}, foreign
        foreign -= {gpu for gpu, reading in self._before.items() if reading.busy_share < _WOKEN_SHARE}

    def active(self, metered_uuids: Collection[str]) -> list[Gpu]:
        """The unmetered GPUs that are busy, or that draw more than they did."""
        now = {gpu: _Reading.of(gpu) for gpu in self._before if gpu.uuid not in metered_uuids}
        return [gpu for gpu, reading in now.items() if gpu not in self._foreign and self._is_active(gpu, reading)]

    @contextlib.contextmanager
    def watching(self, metered_uuids: Collection[str]) -> Iterator[dict[Gpu, _Reading]]:
        """Gives those that are active at any moment inside it, each with its highest readings."""
        peaks: dict[Gpu, _Reading] = {}
        others = [gpu for gpu in self._before if gpu.uuid not in metered_uuids and gpu not in self._foreign]

        def look() -> None:
            for gpu in others:
                if self._is_active(gpu, reading := _Reading.of(gpu)):
                    peaks[gpu] = _Reading(*map(max, reading, peaks.get(gpu, reading)))

        with _polling(look, others[0].datasheet) if others else contextlib.nullcontext():
            yield peaks
        look()

    def resting_with_the_work(self, peaks: Mapping[Gpu, _Reading], rest_s: float) -> list[Gpu]:
        """Of the GPUs that were active during work that has ended, those that now fall quiet and stay so.

        Someone else's bursts would go on.
        """

        def is_quiet(gpu: Gpu) -> bool:
            reading, peak = _Reading.of(gpu), peaks[gpu]
            if peak.busy_share >= _WOKEN_SHARE:  # its power may stay up with its clocks
                return reading.busy_share < _WOKEN_SHARE
            return reading.watts < (peak.watts + self._before[gpu].watts) / 2

        quiet: set[Gpu] = set()
        left, began_s = list(peaks), now_s()
        while left and now_s() < began_s + (lag_s := left[0].datasheet.utilisation_lag_s) + rest_s:
            time.sleep(_poll_s(left[0].datasheet))
            quiet = set(filter(is_quiet, left))
            left = [gpu for gpu in left if gpu in quiet or now_s() < began_s + lag_s]
        self.clear([gpu for gpu in peaks if gpu not in quiet])
        return [gpu for gpu in left if gpu in quiet]

    def _is_active(self, gpu: Gpu, reading: _Reading) -> bool:
        return reading.busy_share >= _WOKEN_SHARE or reading.watts > _WOKEN_POWER * self._before[gpu].watts

    def unused(self) -> list[Gpu]:
        """The GPUs that nobody else keeps busy. One that looks busy gets the time to show that it was earlier work."""
        busy = [gpu for gpu, one in self._before.items() if one.busy_share >= _WOKEN_SHARE and gpu not in self._foreign]
        until_s = now_s() + max((gpu.datasheet.utilisation_lag_s for gpu in busy), default=0)
        while (busy := [gpu for gpu in busy if _Reading.of(gpu).busy_share >= _WOKEN_SHARE]) and now_s() < until_s:
            time.sleep(_poll_s(busy[0].datasheet))
        self._foreign |= set(busy)
        return [gpu for gpu in self._before if gpu not in self._foreign]

    def clear(self, gpus: Sequence[Gpu]) -> None:
        """Note that the work did not wake these.

        One that was busy before the work and still is, is not suspected again while it stays so.
        """
        busy_before = (gpu for gpu in gpus if gpu in self._before and self._before[gpu].busy_share >= _WOKEN_SHARE)
        self._foreign |= {gpu for gpu in busy_before if _Reading.of(gpu).busy_share >= _WOKEN_SHARE}


def woken_by(work: Callable[[], object], gpus: Sequence[Gpu]) -> list[Gpu]:
    """The GPUs that the work wakes.

    Runs the work for a second or two. Work too light to show in power is found by a fresh utilisation.
    """
    if not gpus:
        return []
    datasheet = gpus[0].datasheet
    time.sleep(_POWER_LAG_PERIODS * datasheet.longest_period_s)
    before = {gpu: _Reading.of(gpu) for gpu in gpus}
    during = _readings_during(work, before, datasheet)
    drew_w = {gpu: watts for gpu in gpus if (watts := _mean_watts(during[gpu])) > _WOKEN_POWER * before[gpu].watts}
    lag_s = datasheet.utilisation_lag_s
    busy = {gpu for gpu in gpus if _busy_share_after(during[gpu], before[gpu].at_s + lag_s) >= _WOKEN_SHARE}

    def has_stopped(gpu: Gpu) -> bool:
        reading = _Reading.of(gpu)
        if gpu in drew_w and reading.watts < (drew_w[gpu] + before[gpu].watts) / 2:
            return True
        return reading.busy_share < max(one.busy_share for one in during[gpu]) / 4 and gpu in busy

    going_on, until_s = {*drew_w, *busy}, now_s() + lag_s
    while going_on and now_s() < until_s:
        time.sleep(_poll_s(datasheet))
        going_on = {gpu for gpu in going_on if not has_stopped(gpu)}
    return [gpu for gpu in gpus if gpu in {*drew_w, *busy} - going_on]


def _mean_watts(readings: Sequence[_Reading]) -> float:
    return statistics.fmean(one.watts for one in readings)


def _poll_s(datasheet: Datasheet) -> float:
    return _POLL_PERIODS * datasheet.longest_period_s


def _busy_share_after(readings: Sequence[_Reading], at_s: float) -> float:
    return statistics.fmean([one.busy_share for one in readings if one.at_s > at_s] or [0.0])


def _readings_during(
    work: Callable[[], object], before: dict[Gpu, _Reading], datasheet: Datasheet
) -> dict[Gpu, list[_Reading]]:
    """Runs the work until each GPU has drawn more, stayed unused, or given a fresh utilisation."""
    during = {gpu: [_Reading.of(gpu)] for gpu in before}

    def look() -> None:
        for gpu, readings in during.items():
            readings.append(_Reading.of(gpu))

    def is_decided(gpu: Gpu) -> bool:
        last = during[gpu][-1]
        seconds = last.at_s - before[gpu].at_s
        has_run = seconds > _SHORTEST_RUN_PERIODS * datasheet.longest_period_s
        if has_run and _mean_watts(during[gpu]) > _WOKEN_POWER * before[gpu].watts:
            return True
        unused_after_s = _UNUSED_AFTER_PERIODS * datasheet.utilisation_period_s
        return seconds > (datasheet.utilisation_lag_s if last.busy_share else unused_after_s)

    with _polling(look, datasheet) as watcher:
        while watcher.is_alive() and not all(map(is_decided, during)):
            until_s = now_s() + _poll_s(datasheet)
            while now_s() < until_s:
                work()
    return during


@contextlib.contextmanager
def _polling(look: Callable[[], None], datasheet: Datasheet) -> Iterator[threading.Thread]:
    done = threading.Event()

    def watch() -> None:
        while not done.wait(_poll_s(datasheet)):
            look()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield watcher
    finally:
        done.set()
    watcher.join()

"""Threads that read one GPU. Each source has its own, because a read of one can block for 40 ms."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Mapping

import psutil

from pytest_energybench.clock import now_s
from pytest_energybench.meters.gpu import Gpu, ReadError
from pytest_energybench.meters.readings import STATUS_INTERVAL_S, Readings, SourceKind, Update
from pytest_energybench.meters.ring import RingClock

_RING_POLL_PERIODS = 0.65  # out of step with the samples, so that some reads come just after a sample
_RETRY_S = 0.005
_NEWEST_READ_WEIGHT = 0.1  # in the moving mean of what a read costs


class Poller:
    def __init__(self, gpu: Gpu, owner_pid: int | None = None) -> None:
        self.gpu = gpu
        self.readings = Readings(datasheet=gpu.datasheet)
        self.is_own: dict[int, bool] = {}
        """For each process that the card has listed, whether it is the owner or one that the owner started."""
        self._owner_pid = owner_pid
        self._lost = False
        self._ring_clock = RingClock()
        self._ring_lock = threading.Lock()  # a stopped thread may still be in its last read
        self._stopped = threading.Event()

    def start(self, intervals_s: Mapping[str, float]) -> None:
        """Read the status once before returning, then it and each source until `stop`."""
        self.stop()
        self._stopped = stopped = threading.Event()
        self._lost = False
        self._ring_clock.resume()
        self._read_status()
        threading.Thread(target=self._poll_status, args=(stopped,), daemon=True).start()
        for source, interval_s in intervals_s.items():
            self.readings.updates.setdefault(source, [])
            threading.Thread(target=self._poll, args=(source, interval_s, stopped), daemon=True).start()

    def stop(self) -> None:
        """Tell the threads to stop. Does not wait, since a read may be stalled in the driver."""
        self._stopped.set()

    def check(self) -> None:
        if self._lost:
            raise self.gpu.lost()

    def _poll_status(self, stopped: threading.Event) -> None:
        while not stopped.wait(STATUS_INTERVAL_S):
            self._read_status()

    def _read_status(self) -> None:
        status = self.gpu.status()
        for pid in set(status.pids or ()) - self.is_own.keys():  # asked at once, as it may soon have ended
            self.is_own[pid] = False
            with contextlib.suppress(psutil.Error):
                self.is_own[pid] = self._owner_pid in (pid, *(one.pid for one in psutil.Process(pid).parents()))
        self.readings.status.append(status)

    def _poll(self, source: str, interval_s: float, stopped: threading.Event) -> None:
        readings, stated = self.readings, self.gpu.datasheet[source]
        last: tuple[float, float] | None = None
        while not stopped.is_set():
            began_s = now_s()
            try:
                if stated.kind == SourceKind.SAMPLES:
                    self._drain_ring(source)
                    stopped.wait(_RING_POLL_PERIODS * stated.period_s)
                    continue
                value = self.gpu.read(source)
            except ReadError as error:
                readings.errors[source] = str(error)
                self._lost |= error.lost
                stopped.wait(_RETRY_S)
                continue
            # Stamped after the read: a late update blocks the read, and holds the energy of that wait.
            seen_s = now_s()
            if value > 0 and not stopped.is_set():  # some drivers answer 0 when they are polled fast
                if last and value != last[1]:
                    readings.updates[source].append(Update(last[0], seen_s, value))
                last = (seen_s, value)
            readings.errors.pop(source, None)
            mean_s = readings.read_s.get(source, seen_s - began_s)
            readings.read_s[source] = mean_s + _NEWEST_READ_WEIGHT * (seen_s - began_s - mean_s)
            stopped.wait(max(0.0, interval_s - (seen_s - began_s)))

    def _drain_ring(self, source: str) -> None:
        with self._ring_lock:
            began_s = now_s()
            samples, seen_s = self.gpu.read_samples(source, self._ring_clock.wanted_after_s), now_s()
            self.readings.read_s[source] = seen_s - began_s
            self.readings.updates[source] += self._ring_clock.place(samples, began_s, seen_s)

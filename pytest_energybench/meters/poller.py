"""Threads that read one GPU. Each source has its own, because a read of one can block for 40 ms."""

from __future__ import annotations

import collections
import math
import threading
from collections.abc import Mapping, Sequence

from pytest_energybench.meters.gpu import Gpu, ReadError
from pytest_energybench.meters.readings import STATUS_INTERVAL_S, Readings, SourceKind, Update
from pytest_energybench.system.clock import now_s
from pytest_energybench.system.processes import is_in_family_of

_RING_POLL_PERIODS = 0.65  # out of step with the samples, so that some reads come just after a sample
_RETRY_S = 0.005
_NEWEST_READ_WEIGHT = 0.1  # in the moving mean of what a read costs

_OFFSETS_KEPT = 50  # about a second of samples, so that a slewing clock is followed
_STAMPS_KEPT = 1024  # more than any ring holds
_CLOCK_STEP_S = 0.05
_SILENT_READS = 4
_SAME_SAMPLE_MS = (-1, 0, 1)  # a stamp that the driver converts on each read may differ by a rounding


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
            self.is_own[pid] = is_in_family_of(pid, [self._owner_pid])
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


class RingClock:
    """Puts the samples of the driver's ring on our clock, by when they arrive.

    Their stamps are good only for the gaps between them. Drivers count from the epoch or from boot, and the wall clock
    can be stepped during a measurement.
    """

    def __init__(self) -> None:
        self._offsets_s: collections.deque[float] = collections.deque(maxlen=_OFFSETS_KEPT)
        self._known_ms: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._read_s = self._placed_s = -math.inf
        self._newest_s, self._silent_reads = 0.0, 0

    def resume(self) -> None:
        """Take the next read as a starting point only, since nobody saw its samples arrive."""
        self._read_s, self._newest_s = -math.inf, 0.0

    @property
    def wanted_after_s(self) -> float:
        """The stamp from which to read. The whole ring if it has gone silent, as its clock may have been set back."""
        return self._newest_s if self._silent_reads < _SILENT_READS else 0.0

    def place(self, samples: Sequence[tuple[float, float]], began_s: float, seen_s: float) -> list[Update]:
        """The new ones among the samples of one read. Each is (stamp in seconds, watts)."""
        known_ms = self._known_ms
        new = sorted(one for one in samples if all(round(one[0] * 1e3) + ms not in known_ms for ms in _SAME_SAMPLE_MS))
        known_ms.update(dict.fromkeys(round(stamp_s * 1e3) for stamp_s, _ in new))
        while len(known_ms) > _STAMPS_KEPT:
            known_ms.popitem(last=False)
        last_read_s, self._read_s = self._read_s, began_s
        self._silent_reads = 0 if new else self._silent_reads + 1
        if not new:
            return []
        newest_s = self._newest_s = new[-1][0]
        if last_read_s == -math.inf:
            return []
        if self._offsets_s and newest_s + min(self._offsets_s) < last_read_s - _CLOCK_STEP_S:
            self._offsets_s.clear()  # the last read would have shown it, so its clock was set back
        self._offsets_s.append(seen_s - newest_s)
        offset_s = min(self._offsets_s)  # no sample is seen before it is taken, so the promptest is the truest
        updates = []
        for stamp_s, watts in new:
            if watts > 0 and (at_s := stamp_s + offset_s) > max(self._placed_s, last_read_s - 1):
                updates.append(Update(at_s, at_s, watts))
                self._placed_s = at_s
        return updates

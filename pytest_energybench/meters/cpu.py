"""Meters for work on the CPU, which are cheap enough to read in the loop itself. Here, the estimate."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import resource
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Protocol

import psutil

from pytest_energybench.errors import MeterError
from pytest_energybench.meters.readings import Identity
from pytest_energybench.system.clock import HOST_CLOCK, Clock
from pytest_energybench.system.processes import family_of

DEFAULT_WATTS_PER_CORE = 10.0
_RESCAN_S = 0.2  # listing processes takes milliseconds


class CpuMeter(Protocol):
    kind: str
    source: str

    def resume(self) -> None:
        """Start counting."""

    def pause(self) -> float:
        """The joules since `resume`."""

    def peek(self) -> float:
        """The same, quickly enough to be asked in the middle of the work."""


@functools.cache
def cpu_identity() -> Identity:
    """This host's CPU. A CPU has no UUID, so it is known by its model and its number of cores."""
    name, virtual = platform.processor() or platform.machine(), False
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), name)
        virtual = any(line.startswith("flags") and "hypervisor" in line.split() for line in lines)
    return Identity(name, f"CPU-{'-'.join(name.split())}-x{os.cpu_count()}", virtual=virtual)


def _cpu_s(process: psutil.Process) -> float:
    """A process's CPU time, with that of its children that have ended."""
    times = process.cpu_times()
    own_s = times.user + times.system
    if psutil.LINUX:  # those come in 10 ms ticks; this is the clock that clock_getcpuclockid names
        with contextlib.suppress(OSError):
            own_s = time.clock_gettime(~process.pid << 3 | 2)
    return own_s + times.children_user + times.children_system


class CpuTimeEstimate:
    """The CPU time of all threads and child processes, at a stated number of watts for each core."""

    kind = "estimate"
    source = "cpu-time"

    def __init__(
        self,
        watts_per_core: float,
        server_pid: int | None = None,
        helpers: Collection[int] = (),
        clock: Clock = HOST_CLOCK,
        ranks: Collection[int] = (),
    ) -> None:
        """`helpers` are the plugin's own processes, which with their children are no part of the work.

        `ranks` are further processes that do it.
        """
        self._ranks = ranks
        self.watts_per_core = watts_per_core
        self._server_pid, self._helpers, self._clock = server_pid, helpers, clock
        # Of this process, a server's time is none, or if it runs here, all but the client's thread's.
        self._own_cpu_s: Callable[[], float] = clock.process_cpu_s
        if server_pid == os.getpid():
            self._own_cpu_s = lambda: clock.process_cpu_s() - clock.thread_cpu_s()
        elif server_pid:
            self._own_cpu_s = lambda: 0.0
        self._others: list[psutil.Process] = []
        self._scanned_s = -_RESCAN_S
        self._own_s = self._others_s = 0.0

    # The order of the two reads keeps the cost of reading the other processes out of our own time.
    def resume(self) -> None:
        self._find_others()
        self._others_s = self.others_cpu_s()
        self._own_s = self._own_cpu_s()

    def pause(self) -> float:
        own_s = self._own_cpu_s() - self._own_s
        self._find_others()
        return self._joules(own_s)

    def peek(self) -> float:
        return self._joules(self._own_cpu_s() - self._own_s)

    def _joules(self, own_s: float) -> float:
        return self.watts_per_core * (own_s + max(0.0, self.others_cpu_s() - self._others_s))

    def _find_others(self) -> None:
        if self._clock.now_s() - self._scanned_s >= _RESCAN_S:
            try:
                root = psutil.Process(self._server_pid)
                ours = psutil.Process()
                left_out = {ours} if root == ours else {ours, *ours.children(recursive=True)} - {root}
                family = [root, *root.children(recursive=True)]
                self._others = [one for one in family if one not in left_out] if ours in family else family
            except psutil.Error:
                raise MeterError(f"the server's process {self._server_pid} has ended. Start it again.") from None
            for pid in self._ranks:
                self._others += family_of(pid)  # a rank's loss is noticed where the ranks meet
            self._others = list(dict.fromkeys(self._others))
            helping = set(self._helpers)
            for process in self._others:  # parents come before their children
                with contextlib.suppress(psutil.Error):
                    helping |= {process.pid} if process.ppid() in helping else set()
            self._others = [one for one in self._others if one.pid not in helping]
            self._scanned_s = self._clock.now_s()

    def others_cpu_s(self) -> float:
        """The CPU time so far of the work's other processes."""
        total_s = 0.0
        for process in self._others:
            with contextlib.suppress(psutil.Error):  # it ended, and its parent now has its time
                total_s += _cpu_s(process)
        if not self._server_pid:
            ended = resource.getrusage(resource.RUSAGE_CHILDREN)
            total_s += ended.ru_utime + ended.ru_stime
        return total_s

"""How fast the CPU is just now. A neighbour on the same core can nearly double the CPU time of the same work."""

from __future__ import annotations

import contextlib
import math
import os
import sys

import numpy as np
import psutil

from pytest_energybench.meters.cpu import cpu_identity
from pytest_energybench.system import host_cache
from pytest_energybench.system.clock import thread_cpu_s

QUIET_SHARE = 1.15  # of the quickest reference, at most
_SLOWED_SHARE = 1.3
_QUICKER_RATIO = 1.05  # worth writing down
SEVERAL_CORES = 1.3
"""Work that keeps more than this many busy is threaded."""
_MOST_OTHER_CORES = 3
_HANDED_OVER = np.zeros(2**15)  # 256 KiB, which one core's own cache holds
_DOUBLES_IN_A_CACHE_LINE = 8
_HANDOVER_WEIGHT = 5  # so that cores which share no cache slow the reference as they do a threaded product, by 40%


def reference_s() -> float:
    """The CPU time of a fixed piece of work, about a quarter of a millisecond."""
    for _ in range(2):  # the first time warms the caches
        began_s, total = thread_cpu_s(), 0
        for number in range(4000):
            total += number * number & 7
    return thread_cpu_s() - began_s


def threads_reference_s() -> float:
    """The reference on the slowest of several cores, plus the time to fetch memory that another of them wrote.

    A virtual machine's host moves its cores, for seconds on end, beside busy neighbours or far from each other.
    """
    home = psutil.Process().cpu_num()
    others = sorted(os.sched_getaffinity(0) - {home})
    slowest_s = 0.0
    for core in [*others[:: max(1, math.ceil(len(others) / _MOST_OTHER_CORES))], home]:
        move_to(core)
        began_s = thread_cpu_s()
        _HANDED_OVER[::_DOUBLES_IN_A_CACHE_LINE] += 1
        handover_s = thread_cpu_s() - began_s
        slowest_s = max(slowest_s, reference_s())
        _HANDED_OVER.fill(1)
    return slowest_s + _HANDOVER_WEIGHT * handover_s


def move_to(core: int | None) -> None:
    """Move this thread there, and leave it free to move on."""
    allowed = os.sched_getaffinity(0)
    if core is not None and core in allowed:
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            os.sched_setaffinity(0, {core})
            os.sched_setaffinity(0, allowed)


class CpuSpeed:
    """The quickest reference that this machine has shown lately, in this run or the last."""

    def __init__(self, of_threads: bool = False) -> None:
        self._name = f"{cpu_identity().uuid}-{sys.version.split()[0]}{'-threads' if of_threads else ''}"
        self._best_s = math.inf
        with contextlib.suppress(ValueError):
            self._best_s = float(host_cache.recall("pace", self._name))

    def is_slowed(self, seen_s: float) -> bool:
        return seen_s > _SLOWED_SHARE * self._best_s

    def note(self, seen_s: float, waited: bool) -> None:
        """Remember the speed that was seen.

        A slow pace that outlasted the wait is the machine's pace now, and is not waited out again.
        """
        if waited or seen_s * _QUICKER_RATIO < self._best_s:
            self._best_s = seen_s
            host_cache.remember("pace", self._name, repr(seen_s))

"""How fast the CPU is just now. A neighbour on the same core can nearly double the CPU time of the same work."""

from __future__ import annotations

import contextlib
import math
import sys

from pytest_energybench.clock import thread_cpu_s
from pytest_energybench.measure import host_cache
from pytest_energybench.meters.cpu import cpu_identity

QUIET_SHARE = 1.15  # of the quickest reference, at most
_SLOWED_SHARE = 1.3
_QUICKER_RATIO = 1.05  # worth writing down


def reference_s() -> float:
    """The CPU time of a fixed piece of work, about a quarter of a millisecond."""
    for _ in range(2):  # the first time warms the caches
        began_s, total = thread_cpu_s(), 0
        for number in range(4000):
            total += number * number & 7
    return thread_cpu_s() - began_s


class CpuSpeed:
    """The quickest reference that this machine has shown lately, in this run or the last."""

    def __init__(self) -> None:
        self._name = f"{cpu_identity().uuid}-{sys.version.split()[0]}"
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

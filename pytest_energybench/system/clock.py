"""The clocks, out of reach of tests that freeze or patch time.

Such tools replace `time.perf_counter` and every module's own name for it. A partial keeps the real function.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

now_s = functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC)
"""The clock that every process of a host shares."""
process_cpu_s = functools.partial(time.clock_gettime, time.CLOCK_PROCESS_CPUTIME_ID)
thread_cpu_s = functools.partial(time.clock_gettime, time.CLOCK_THREAD_CPUTIME_ID)


def starved_s() -> float:
    """How long this thread has waited for a core since it began. 0 where the kernel does not say."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            return int(file.read(64).split()[1]) / 1e9
    except (OSError, IndexError):
        return 0.0


class Clock(NamedTuple):
    """The clocks by which work is timed. A GPU's readings are on the host's, so only work on a CPU can have others."""

    now_s: Callable[[], float] = now_s
    process_cpu_s: Callable[[], float] = process_cpu_s
    thread_cpu_s: Callable[[], float] = thread_cpu_s
    starved_s: Callable[[], float] = starved_s


HOST_CLOCK = Clock()

"""The clocks, out of reach of tests that freeze or patch time.

Such tools replace `time.perf_counter` and every module's own name for it. A partial keeps the real function.
"""

from __future__ import annotations

import functools
import time

now_s = functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC)
"""The clock that every process of a host shares."""
process_cpu_s = functools.partial(time.clock_gettime, time.CLOCK_PROCESS_CPUTIME_ID)
thread_cpu_s = functools.partial(time.clock_gettime, time.CLOCK_THREAD_CPUTIME_ID)

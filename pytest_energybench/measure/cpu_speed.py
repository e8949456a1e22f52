"""How fast the CPU is just now. A neighbour on the same core can nearly double the CPU time of the same work."""

from __future__ import annotations

from pytest_energybench.clock import thread_cpu_s

QUIET_SHARE = 1.15  # of the quickest reference, at most


def reference_s() -> float:
    """The CPU time of a fixed piece of work, about a quarter of a millisecond."""
    for _ in range(2):  # the first time warms the caches
        began_s, total = thread_cpu_s(), 0
        for number in range(4000):
            total += number * number & 7
    return thread_cpu_s() - began_s

"""A user's module of tests that burn a known amount of CPU time, on the scripted clock, and the flags that gate it."""

QUICK = ("--energybench", "--energybench-meter=estimate", "--energybench-max-time=0.2")
GATE = ("--benchmark-compare", "--energybench-compare-fail=energy_per_token:40%")
MODULE = """
import time, pytest

def measure(energybench, cost=1, **more):
    def burn():
        until = time.thread_time() + 0.002 * cost
        while time.thread_time() < until:
            pass
    energybench.pedantic(burn, **{"units": {"token": 4}} | more)

def test_steady(energybench): measure(energybench)
"""
SAME = "def test_it(energybench): measure(energybench)"
DEARER = "def test_it(energybench): measure(energybench, 2)"

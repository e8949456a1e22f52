"""What the plugin adds to pytest's start when it is switched off, and what its loop adds to a call."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from itertools import repeat
from pathlib import Path

from pytest_energybench.measure.loop import Loop
from pytest_energybench.measure.task import Work

CALLS = 1_000_000


def nothing() -> None:
    pass


def bare_loop(call=nothing) -> None:
    for _ in repeat(None, CALLS):
        call()


def compare(title: str, ours, bare, rounds: int, scale: float, unit: str) -> None:
    """Interleaved, and the best of each side, since noise only ever adds time."""
    seconds: dict[object, list[float]] = {ours: [], bare: []}
    for _ in range(rounds):
        for side, times in seconds.items():
            began_s = time.perf_counter()
            side()
            times.append(time.perf_counter() - began_s)
    with_us, without = (min(times) * scale for times in seconds.values())
    added = f"{with_us - without:+.1f} {unit}, ×{with_us / without:.3f}"
    print(f"{title}: {with_us:.1f} {unit} against {without:.1f}: {added}")


if __name__ == "__main__":
    loop = Loop(Work(nothing), sync=nothing)
    compare("a call in the loop", lambda: loop.chunk(CALLS), bare_loop, 21, 1e9 / CALLS, "ns")
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "test_it.py").write_text("def test_it(): pass")
        cached = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": scratch}

        def run_pytest(*flags: str) -> None:
            command = [sys.executable, "-m", "pytest", *flags]
            subprocess.run(command, cwd=scratch, env=cached, capture_output=True, check=True)

        compare("pytest, one test", run_pytest, lambda: run_pytest("-p", "no:energybench"), 51, 1e3, "ms")

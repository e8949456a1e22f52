"""Removes a scratch folder, and ends the processes that were started for it, even if its owner is killed.

It is also the script of a process that waits for that, so it imports only the standard library.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

VARIABLE = "ENERGYBENCH_SCRATCH"
_POLL_S = 0.1
_MOST_POLLS = 50


class Scratch:
    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="energybench-")).resolve()
        self.marker = {VARIABLE: str(self.path)}
        """A process with this in its environment is ended, wherever it has moved in the tree of processes."""
        self.janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, self.path, str(os.getpid())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of reach of Ctrl-C
        )

    def close(self) -> None:
        _clean_up(self.path)
        self.janitor.kill()
        self.janitor.wait()


def _clean_up(folder: Path) -> None:
    for _ in range(_MOST_POLLS):
        if not (groups := _marked_groups(folder)):
            break
        for group in groups:
            with contextlib.suppress(OSError):
                os.killpg(group, signal.SIGKILL)
        time.sleep(_POLL_S)
    shutil.rmtree(folder, ignore_errors=True)


def _marked_groups(folder: Path) -> set[int]:
    marker, groups = os.fsencode(f"{VARIABLE}={folder}"), set()
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # it has ended, or is someone else's
            if marker in Path("/proc", pid, "environ").read_bytes().split(b"\0"):
                groups.add(os.getpgid(int(pid)))
    return groups


if __name__ == "__main__":
    while os.getppid() == int(sys.argv[2]):
        time.sleep(_POLL_S)
    _clean_up(Path(sys.argv[1]))

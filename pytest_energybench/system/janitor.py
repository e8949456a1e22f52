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
_RUNNERS_MARK = "RUNNER_TRACKING_ID"
_POLL_S = 0.1
_MOST_POLLS = 50


class Scratch:
    def __init__(self, grace_s: float = 0) -> None:
        """Processes are asked to end, and killed after `grace_s`."""
        self._grace_s = grace_s
        self.path = Path(tempfile.mkdtemp(prefix="energybench-")).resolve()
        self.marker = {VARIABLE: str(self.path), _own_variable(self.path): "1"}
        """A process with this in its environment is ended, wherever it has moved in the tree of processes."""
        self.janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, self.path, str(os.getpid()), str(grace_s)],
            # With no mark by which an outer folder's janitor, or a GitHub runner, would end this one before its work.
            env={name: text for name, text in os.environ.items() if not name.startswith((VARIABLE, _RUNNERS_MARK))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of reach of Ctrl-C
        )

    def adopt(self, group: int) -> None:
        """End this process group too. A process that sets its own title overwrites the mark in its environment."""
        (self.path / f"group-{group}").touch()

    def close(self) -> None:
        _clean_up(self.path, self._grace_s)
        self.janitor.kill()
        self.janitor.wait()


def _own_variable(folder: Path) -> str:
    """One for each folder, since a process may be started for a folder within another's."""
    return f"{VARIABLE}_{folder.name.rpartition('-')[2]}"


def _clean_up(folder: Path, grace_s: float) -> None:
    polls_of_grace, asked = round(grace_s / _POLL_S), set()
    for poll in range(polls_of_grace + _MOST_POLLS):
        if not (groups := _marked_groups(folder)):
            break
        for group in groups:
            with contextlib.suppress(OSError):
                if poll >= polls_of_grace or group not in asked:
                    os.killpg(group, signal.SIGKILL if poll >= polls_of_grace else signal.SIGTERM)
        asked |= groups
        time.sleep(_POLL_S)
    shutil.rmtree(folder, ignore_errors=True)


def _marked_groups(folder: Path) -> set[int]:
    marker, groups = os.fsencode(f"{_own_variable(folder)}=1"), set()
    adopted = {int(path.name.partition("-")[2]) for path in folder.glob("group-*")}
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # it has ended, or is someone else's
            state, _, group = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()[:3]
            if state != b"Z" and (
                int(group) in adopted or marker in Path("/proc", pid, "environ").read_bytes().split(b"\0")
            ):
                groups.add(int(group))
    return groups


if __name__ == "__main__":
    while os.getppid() == int(sys.argv[2]):
        time.sleep(_POLL_S)
    _clean_up(Path(sys.argv[1]), float(sys.argv[3]))

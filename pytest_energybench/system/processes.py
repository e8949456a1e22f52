"""The one supervisor of child processes: the monitor, a paired run's sides, a base's build, and servers."""

from __future__ import annotations

import contextlib
import inspect
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from pytest_energybench.system import janitor
from pytest_energybench.system.janitor import Scratch

_PIPES = "ENERGYBENCH_PIPES"
_LOG_BYTES, _LOG_LINES, _LINE_CHARACTERS = 2**16, 30, 300
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_ROUTINE = re.compile(r"\b(DEBUG|INFO|WARN(ING)?)\b|Warning: |Traceback \(most|File \".*\", line \d")
_CRASH = re.compile(
    r"\w(Error|Exception): \S|(?i:out of memory|segmentation fault|\bpanic(:|ked)|\bfatal( \w+)*:|what\(\):)|ASSERT"
)
_COMPLAINT = re.compile(r"\b(error|failed|fatal|cannot)\b", re.IGNORECASE)  # servers log some and then start well
_LONGEST_ERROR = 600
_POLL_S, _DYING_S = 0.5, 2


class ChildProcess:
    """A process whose output goes to a log. It is ended with all that it has started, even if this one is killed."""

    def __init__(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        cwd: Path | None = None,
        *,
        scratch: Scratch | None = None,
        log: Path | None = None,
        has_pipes: bool = False,
    ) -> None:
        """Start it, or raise OSError. It takes over `scratch`. With `has_pipes` it must call `pipes_to_parent`."""
        self._scratch = scratch or Scratch()
        self._log = log or self._scratch.path / "output.txt"
        self._frozen: list[psutil.Process] = []
        self._is_frozen = False
        # One-way pipes, as a duplex one is a socket, which a test suite may forbid.
        (their_requests, self._requests), (self._responses, their_responses) = Pipe(False), Pipe(False)
        try:
            with their_requests, their_responses, self._log.open("wb") as output:
                theirs = [their_requests.fileno(), their_responses.fileno()] if has_pipes else []
                own = self._scratch.marker | ({_PIPES: ",".join(map(str, theirs))} if has_pipes else {})
                self._popen = subprocess.Popen(
                    command,
                    cwd=cwd,
                    env={**variables, **own},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=theirs,
                    process_group=0,  # not a session, which Linux would give a share of the cores of its own
                )
        except BaseException:
            self._scratch.close()
            raise
        self._scratch.adopt(self._popen.pid)
        self.pid = self._popen.pid
        self.helper_pids = (self.pid, self._scratch.janitor.pid)
        """Its own and its janitor's."""
        self._readable = select.poll()  # quicker than the connection's own, which matters between two launches
        self._readable.register(self._responses, select.POLLIN)

    def status(self, wait_s: float | None = 0) -> int | None:
        """Its exit status. None if it is still running after that long. With no time, it waits for the end."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._popen.wait(wait_s)
        return None

    def how_it_ended(self) -> str:
        status = self.status(_DYING_S) or 0
        return f"was killed by a signal ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"

    def output(self) -> str:
        """The end of its log, without colours."""
        with self._log.open("rb") as log:
            log.seek(max(0, self.log_bytes - _LOG_BYTES))
            return _COLOUR.sub("", log.read().decode(errors="replace"))

    @property
    def log_bytes(self) -> int:
        return self._log.stat().st_size

    def output_lines(self, from_byte: int = 0) -> Iterator[str]:
        """Its log, without colours."""
        with self._log.open("rb") as log:
            log.seek(from_byte)
            yield from (_COLOUR.sub("", line.decode(errors="replace")) for line in log)

    def send(self, message: object) -> None:
        """Send a message. If the process has gone, the answer that does not come will say so."""
        self.thaw()
        with contextlib.suppress(OSError):
            self._requests.send(message)

    def has_message(self, wait_s: float = 0) -> bool:
        """Whether `receive` would return or raise at once, after waiting for up to that long."""
        while not self._readable.poll(1e3 * min(wait_s, _POLL_S)):
            if wait_s and self.status() is not None:  # a child of it holds the pipe open
                return True
            if (wait_s := wait_s - _POLL_S) <= 0:
                return False
        return True

    def receive(self) -> object:
        """The message that has come. Raises EOFError if the process has gone."""
        with contextlib.suppress(OSError):
            if self._readable.poll(0):
                return self._responses.recv()
        raise EOFError

    def family(self) -> list[psutil.Process]:
        """It, and all that it has started."""
        return family_of(self.pid)

    def freeze(self, has_new_processes: bool = True) -> None:
        """Stop its family until it is next sent something. Listing that takes milliseconds, so the last may do."""
        if has_new_processes or not self._frozen:
            self._frozen = []
            for process in self.family():
                with contextlib.suppress(psutil.Error):
                    if janitor.__file__ not in process.cmdline():  # those must keep watch
                        self._frozen.append(process)
        self._signal_frozen(signal.SIGSTOP)
        self._is_frozen = True

    def thaw(self) -> None:
        if self._is_frozen:
            self._signal_frozen(signal.SIGCONT)
            self._is_frozen = False

    def close(self, patience_s: float = 0, interrupts: bool = False) -> None:
        """Close its pipe, and send Ctrl-C if it `interrupts`. What is left after `patience_s` is ended."""
        try:
            self.thaw()
            self._requests.close()
            if interrupts:
                self._popen.send_signal(signal.SIGINT)
            self.status(patience_s)
        finally:
            self._responses.close()
            self._scratch.close()
            self._popen.poll()

    def _signal_frozen(self, number: int) -> None:
        for process in self._frozen:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)


def family_of(pid: int) -> list[psutil.Process]:
    """A process, and all that it has started."""
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []


def is_in_family_of(pid: int, roots: Collection[int | None]) -> bool:
    """Whether a process is one of these, or was started by one. False if it has ended."""
    with contextlib.suppress(psutil.Error):
        return any(one in roots for one in (pid, *(parent.pid for parent in psutil.Process(pid).parents())))
    return False


def last_lines(output: str, most: int = _LOG_LINES) -> str:
    """The end of a process's output, indented, to follow a message."""
    lines = [line for line in output.splitlines() if line.strip()][-most:]
    return "".join(f"\n  {line[:_LINE_CHARACTERS]}" for line in lines)


def first_error(lines: Iterable[str]) -> str | None:
    """The line of a log that is likeliest to be the cause. What comes after it is often only its consequence."""
    first_complaint = None
    for line in (line.strip() for line in lines if not _ROUTINE.search(line)):
        if _CRASH.search(line):
            return line[:_LONGEST_ERROR]
        first_complaint = first_complaint or (line[:_LONGEST_ERROR] if _COMPLAINT.search(line) else None)
    return first_complaint


def kept_log(lines: Iterable[str]) -> Path:
    """Write a log where it outlasts the run, and where only this user can read it."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="energybench_", suffix=".log", delete=False) as log:
        log.writelines(lines)
    return Path(log.name)


def pipes_to_parent() -> tuple[Connection, Connection]:
    """In a child that was started with pipes: the one to read requests from, and the one to answer on."""
    requests, responses = map(int, os.environ.pop(_PIPES).split(","))
    for descriptor in (requests, responses):
        os.set_inheritable(descriptor, False)
    return Connection(requests, writable=False), Connection(responses, readable=False)


def module_files() -> dict[str, str]:
    """By name, the file of each module that this process has loaded. A lazy module is left as it is."""
    files = {name: inspect.getattr_static(module, "__file__", None) for name, module in list(sys.modules.items())}
    return {name: file for name, file in files.items() if isinstance(file, str)}


def libraries_in(pids: Iterable[int]) -> set[Path]:
    """The files whose code is mapped in these processes."""
    found = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            lines = Path(f"/proc/{pid}/maps").read_bytes().splitlines()
            found |= {fields[5] for line in lines if len(fields := line.split(maxsplit=5)) > 5 and b"x" in fields[1]}
    return {Path(os.fsdecode(name)) for name in found if name.startswith(b"/")}

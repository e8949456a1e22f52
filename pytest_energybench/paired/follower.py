"""A pytest process that runs one test at a time, when it is told to."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import subprocess
from multiprocessing import Pipe

import psutil

from pytest_energybench import janitor
from pytest_energybench.clock import now_s
from pytest_energybench.errors import EnergybenchError
from pytest_energybench.janitor import Scratch
from pytest_energybench.meters.lock import FOLDER_VARIABLE
from pytest_energybench.paired.messages import Finished, Listing, Release, RunBlock
from pytest_energybench.paired.sides import Launch

_LEAST_PATIENCE_S, _PATIENCE_MULTIPLE = 60, 20
_ORDERLY_END_S, _INTERRUPTED_END_S = 30, 2
_LONGEST_BUSY_S, _BUSY_POLL_S, _BUSY_SHARE = 600, 5, 0.1
_POLL_S = 0.5
_LOG_LINES = 12
_LEADERS_OWN = ("PYTEST_CURRENT_TEST", "COV_CORE_", "COVERAGE_PROCESS_")  # variables, by their start


class FollowerLostError(EnergybenchError):
    """The process crashed or hung, and has been ended."""


class Follower:
    """Starts its process when it is first needed, and again after it was lost."""

    def __init__(self, name: str, launch: Launch, helpers: set[int], timeout_s: float | None) -> None:
        """`helpers` is given the ids of its processes. With no `timeout_s`, it is set by this side's own pace."""
        self._name, self._launch, self._helpers, self._timeout_s = name, launch, helpers, timeout_s
        self._holds_something = False
        self._process: _Process | None = None
        self._listing: Listing | None = None
        self._made_s = now_s()
        self._collecting_s: float | None = None

    def start(self) -> _Process:
        if self._process is None:
            self._process, self._listing = _Process(self._launch), None
            self._helpers.update(self._process.pids)
        return self._process

    @property
    def pid(self) -> int | None:
        return self._process.pids[0] if self._process else None

    def listing(self) -> Listing:
        self.start()
        if self._listing is None:
            self._collecting_s = self._collecting_s or now_s() - self._made_s
            answer = self._receive(self._collecting_s, may_compile=True)
            assert isinstance(answer, Listing)
            self._listing = answer
        return self._listing

    def ask(self, request: object, expected_s: float = 0.0) -> object:
        """Send a message and return its answer. `expected_s` is how long this side takes for the like."""
        self.listing()
        self.start().thaw()
        self._holds_something = not isinstance(request, Release)
        with contextlib.suppress(OSError):  # the missing answer says more
            self.start().requests.send(request)
        answer = self._receive(expected_s, may_compile=not isinstance(request, RunBlock))
        if isinstance(answer, Finished) and answer.is_last:
            self.close()
        return answer

    def release(self, expected_s: float = 0.0) -> None:
        """Have it tear down every fixture, and free the GPU's memory."""
        if self._process and self._holds_something:
            self.ask(Release(), expected_s)

    def freeze(self, has_new_processes: bool = True) -> None:
        """Stop it and all that it has started, until it is next asked something."""
        if self._process:
            self._process.freeze(has_new_processes)

    def family(self) -> list[int]:
        """The ids of its process and of all that it has started."""
        return [one.pid for one in self._process.family()] if self._process else []

    def close(self, is_urgent: bool = False) -> None:
        if process := self._process:
            self._process = None
            process.close(is_urgent)

    def _receive(self, expected_s: float, may_compile: bool) -> object:
        """What this side found in a cache, the other may have to compile. So it gets longer while it is busy."""
        began_s, busy_s = now_s(), _LONGEST_BUSY_S * (may_compile and not self._timeout_s)
        process, timeout_s = self.start(), self._timeout_s or _LEAST_PATIENCE_S + _PATIENCE_MULTIPLE * expected_s
        try:
            return process.receive(timeout_s, busy_s)
        except TimeoutError:
            cause = f"gave no answer for {now_s() - began_s:.0f} s. If it is slow, raise --energybench-against-timeout."
        except (EOFError, OSError):
            cause = process.last_words()
        except BaseException:  # Ctrl-C or a time-out of the test, after which its next answer would be out of step
            self.close(is_urgent=True)
            raise
        self.close(is_urgent=True)
        raise FollowerLostError(f"the process of {self._name} {cause}")


class _Process:
    def __init__(self, launch: Launch) -> None:
        self._scratch = Scratch()
        folder, self._log = self._scratch.path, self._scratch.path / "output.txt"
        variables = {name: text for name, text in launch.variables.items() if not name.startswith(_LEADERS_OWN)}
        launch = dataclasses.replace(launch, variables=variables | {FOLDER_VARIABLE: str(folder)})  # under our lock
        (their_requests, self.requests), (self._responses, their_responses) = Pipe(False), Pipe(False)
        with their_requests, their_responses, self._log.open("wb") as log:
            theirs = [their_requests.fileno(), their_responses.fileno()]
            own = [f"--energybench-follow={theirs[0]},{theirs[1]}"]
            own += [f"--override-ini=cache_dir={folder / 'cache'}"] if launch.has_cache else []
            self._popen = launch.start(self._scratch, own, pass_fds=theirs, stdout=log, stderr=log)
        self.pids = (self._popen.pid, self._scratch.janitor.pid)
        self._freezable: list[psutil.Process] = []
        self._is_frozen = False

    def family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(self._popen.pid)
            return [root, *root.children(recursive=True)]
        return []

    def freeze(self, has_new_processes: bool) -> None:
        """Listing processes takes milliseconds, so the last list is used if it will do. Janitors must keep watch."""
        if has_new_processes or not self._freezable:
            self._freezable = []
            for process in self.family():
                with contextlib.suppress(psutil.Error):
                    self._freezable += [] if janitor.__file__ in process.cmdline() else [process]
        self._signal_all(signal.SIGSTOP)
        self._is_frozen = True

    def thaw(self) -> None:
        if self._is_frozen:
            self._signal_all(signal.SIGCONT)
            self._is_frozen = False

    def _signal_all(self, number: int) -> None:
        for process in self._freezable:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def receive(self, timeout_s: float, busy_timeout_s: float) -> object:
        began_s = now_s()
        while not self._responses.poll(_POLL_S):
            if self._popen.poll() is not None and not self._responses.poll():  # a child of it holds the pipe open
                raise EOFError
            if now_s() > began_s + timeout_s and (now_s() > began_s + busy_timeout_s or not self._is_busy()):
                raise TimeoutError
        return self._responses.recv()

    def _is_busy(self) -> bool:
        def cpu_s() -> float:
            return sum(sum(one.cpu_times()[:4]) for one in self.family())

        try:
            before_s = cpu_s()
            return self._responses.poll(_BUSY_POLL_S) or cpu_s() - before_s > _BUSY_SHARE * _BUSY_POLL_S
        except psutil.Error:  # one has just ended
            return True

    def last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(_INTERRUPTED_END_S)
        status = self._popen.returncode or 0
        how = f"was killed by a signal ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
        lines = [line for line in self._log.read_text(errors="replace").splitlines() if line.strip()]
        return "\n".join([f"{how}.", *lines[-_LOG_LINES:]])

    def close(self, is_urgent: bool) -> None:
        """Let it tear its fixtures down, and then end whatever is left of it."""
        try:
            self.thaw()
            self.requests.close()
            if is_urgent:
                self._popen.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._popen.wait(_INTERRUPTED_END_S if is_urgent else _ORDERLY_END_S)
        finally:
            with contextlib.suppress(OSError):
                os.killpg(self._popen.pid, signal.SIGKILL)
            self._popen.wait()
            self._responses.close()
            self._scratch.close()

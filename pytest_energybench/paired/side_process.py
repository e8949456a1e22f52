"""A pytest process of one side, which runs one test at a time when the head tells it to."""

from __future__ import annotations

import dataclasses

import psutil

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.meters.lock import FOLDER_VARIABLE
from pytest_energybench.paired.messages import Finished, Listing, Release, RunBlock
from pytest_energybench.paired.sides import SideCommand
from pytest_energybench.system.clock import now_s
from pytest_energybench.system.janitor import Scratch
from pytest_energybench.system.processes import ChildProcess, kept_log, last_lines

_LEAST_PATIENCE_S, _PATIENCE_MULTIPLE = 60, 20
_ORDERLY_END_S, _INTERRUPTED_END_S = 30, 2
_LONGEST_BUSY_S, _BUSY_POLL_S, _BUSY_SHARE = 600, 5, 0.1
_HEADS_OWN = ("PYTEST_CURRENT_TEST", "COV_CORE_", "COVERAGE_PROCESS_")  # variables, by their start


class SideLostError(EnergybenchError):
    """The process crashed or hung, and has been ended."""


class SideProcess:
    """Starts its process when it is first needed, and again after it was lost."""

    def __init__(self, name: str, command: SideCommand, helpers: set[int], timeout_s: float | None) -> None:
        """`helpers` is given the ids of its processes. With no `timeout_s`, it is set by this side's own pace."""
        self._name, self._command, self._helpers, self._timeout_s = name, command, helpers, timeout_s
        self._holds_something = False
        self._process: ChildProcess | None = None
        self._listing: Listing | None = None
        self._made_s = now_s()
        self._collecting_s: float | None = None

    def start(self) -> ChildProcess:
        if self._process is None:
            scratch, command = Scratch(), self._command
            variables = {name: text for name, text in command.variables.items() if not name.startswith(_HEADS_OWN)}
            variables[FOLDER_VARIABLE] = str(scratch.path)  # it works under the head's lock
            own = ["--energybench-as-side"]
            own += [f"--override-ini=cache_dir={scratch.path / 'cache'}"] if command.has_cache else []
            self._process = dataclasses.replace(command, variables=variables).start(scratch, own, has_pipes=True)
            self._listing = None
            self._helpers.update(self._process.helper_pids)
        return self._process

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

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
        self._holds_something = not isinstance(request, Release)
        self.start().send(request)
        answer = self._receive(expected_s, may_compile=not isinstance(request, RunBlock))
        if isinstance(answer, Finished) and answer.log:
            path, text = answer.log
            answer = answer._replace(problem=answer.problem.replace(path, str(kept_log([text]))), log=None)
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
        """Let it tear its fixtures down, and then end whatever is left of it."""
        if process := self._process:
            self._process = None
            process.close(_INTERRUPTED_END_S if is_urgent else _ORDERLY_END_S, interrupts=is_urgent)

    def _receive(self, expected_s: float, may_compile: bool) -> object:
        """What this side found in a cache, the other may have to compile. So it gets longer while it is busy."""
        began_s, busy_s = now_s(), _LONGEST_BUSY_S if may_compile and not self._timeout_s else 0
        process, timeout_s = self.start(), self._timeout_s or _LEAST_PATIENCE_S + _PATIENCE_MULTIPLE * expected_s
        try:
            has_message = process.has_message(timeout_s)
            while not has_message and now_s() < began_s + busy_s and _is_busy(process):
                has_message = process.has_message()
            if has_message:
                return process.receive()
            cause = f"gave no answer for {now_s() - began_s:.0f} s. If it is slow, raise --energybench-against-timeout."
        except EOFError:
            cause = f"{process.how_it_ended()}.{last_lines(process.output())}"
        except BaseException:  # Ctrl-C or a time-out of the test, after which its next answer would be out of step
            self.close(is_urgent=True)
            raise
        self.close(is_urgent=True)
        raise SideLostError(f"the process of {self._name} {cause}")


def _is_busy(process: ChildProcess) -> bool:
    def cpu_s() -> float:
        return sum(sum(one.cpu_times()[:4]) for one in process.family())

    try:
        before_s = cpu_s()
        return process.has_message(_BUSY_POLL_S) or cpu_s() - before_s > _BUSY_SHARE * _BUSY_POLL_S
    except psutil.Error:  # one has just ended
        return True

"""Under torchrun, where each rank is a pytest: one outcome for each energy test, and one exit status for all."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import pytest

from pytest_energybench.collectives import Ended, InStep
from pytest_energybench.errors import EnergybenchError
from pytest_energybench.gate.attempts import Alone
from pytest_energybench.gate.baseline import Baseline
from pytest_energybench.gate.expectation import Expectation
from pytest_energybench.gate.policy import Policy
from pytest_energybench.measure.bench import Bench
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.measure.task import Task, Work
from pytest_energybench.measure.windows import Window
from pytest_energybench.meters.lock import SensorLocks
from pytest_energybench.options import Options
from pytest_energybench.paired.candidates import Comparison
from pytest_energybench.plugin.measured_call import IS_IN_CALL
from pytest_energybench.plugin.messages import cause_of
from pytest_energybench.plugin.options import usage_errors
from pytest_energybench.plugin.recorder import Recorder
from pytest_energybench.plugin.runner import fail, say
from pytest_energybench.plugin.selection import is_energy_test
from pytest_energybench.plugin.serving_side import STORING
from pytest_energybench.system.ranks import Channel, Place, RankLostError

__tracebackhide__ = True


class Ranks:
    """Rank 0 stores and judges. The others keep in step with it, and take its verdicts."""

    def __init__(self, config: pytest.Config, options: Options, place: Place) -> None:
        self._config, self._options, self._place = config, options, place
        self._channel: Channel | None = None
        self._has_failed = False
        if place.rank:
            vars(config.option).update(STORING, benchmark_compare_fail=None)

    @property
    def is_leader(self) -> bool:
        return not self._place.rank

    def recorder_for(self, item: pytest.Item, call: str | None, meters: MeterPool, locks: SensorLocks) -> Recorder[Any]:
        """That of a rank which judges nothing."""
        unjudged = Expectation(item.nodeid, Policy(), Baseline()).of_call(call)
        return Recorder(Alone(unjudged, Bench(meters, locks, self._options.limits)), self._options, False)

    def in_step(self, alone: Recorder[Any]) -> Recorder[InStep]:
        measurer = InStep(alone.expected, alone.bench, self._join)
        return _RankRecorder(measurer, self._options, self._options.wants_operators)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        """Start only if all have the same tests. One that waited for another in a collective would hang."""
        with usage_errors():
            self._channel = None if self._config.getoption("collectonly") else Channel.through_torchrun(self._place)
            ours = [item.nodeid for item in session.items if is_energy_test(item) and not session.testsfailed]
            theirs = self._channel.exchange(ours) if self._channel else []
        if others := [rank for rank, one in enumerate(theirs) if one != ours]:
            say(self._config, f"no energy test is run, as rank {others[0]} has other ones. See its output.")
            session.items[:], self._has_failed = [item for item in session.items if not is_energy_test(item)], True
        return (yield)

    # Inside the runner's wrapper, which stores the outcome.
    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report: pytest.TestReport = yield
        is_last = call.when == "call" or (call.when == "setup" and not report.passed)
        if not (is_last and self._channel and is_energy_test(item)) or item.stash.get(IS_IN_CALL, False):
            return report
        failure: str | None
        try:
            ended = self._until_all_end(Ended(item.nodeid, report.outcome, "" if report.passed else cause_of(report)))
        except RankLostError as error:
            item.session.shouldfail = failure = str(error)
        else:
            failure = _first_failure(ended, report.outcome)
            if any(one.nodeid is None for one in ended):
                item.session.shouldfail = "another rank has stopped"
        if failure and not report.failed:
            fail(report, failure)
        return report

    # Outermost, as torchrun ends every rank once one has exited with a failure, and rank 0 has yet to save and report.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        yield
        if not self._channel or session.exitstatus == pytest.ExitCode.INTERRUPTED:
            return
        own = int(session.exitstatus) or int(self._has_failed)
        try:
            statuses = [int(one.outcome) for one in self._until_all_end(Ended(None, str(own)))]
        except RankLostError:
            statuses = [own, pytest.ExitCode.TESTS_FAILED]
        self._channel.close()
        session.exitstatus = next(filter(None, statuses), 0)

    def _join(self) -> Channel | None:
        self._channel = self._channel or Channel.through_the_default_group(self._place)
        if not self._channel and self._place.rank:
            raise EnergybenchError(
                f"RANK and WORLD_SIZE make this rank {self._place.rank} of {self._place.ranks}, but it has no process "
                "group with the others. Use torchrun, call init_process_group before measuring, or unset the two."
            )
        return self._channel

    def _until_all_end(self, own: Ended) -> list[Ended]:
        assert self._channel is not None
        while True:
            said = self._channel.exchange(own)
            if all(isinstance(one, Ended) and (own.nodeid or not one.nodeid) for one in said):
                return said


def _first_failure(ended: list[Ended], own_outcome: str) -> str | None:
    """Why the test fails on this rank too, if it does."""
    for rank, one in enumerate(ended):
        if one.outcome == "failed":
            return f"it failed on rank {rank}: {one.cause}"
    if own_outcome == "passed" and any(one.nodeid != ended[0].nodeid for one in ended):
        return "the ranks are not at the same test. Give each the same tests, in the same order."
    return None


class _RankRecorder(Recorder[InStep]):
    @property
    def has_other_ranks(self) -> bool:
        return self.measurer.has_other_ranks

    @contextlib.contextmanager
    def window(self, window: Window) -> Iterator[None]:
        if not self.has_other_ranks:
            with super().window(window):
                yield
            return
        with self.measurer.window(window):
            yield
        self._windows.append(window)
        self.record = self.expected.labelled(self.measurer.total_of(self._windows))

    def compare(self, tasks: Mapping[str, Task], threshold: float | str | None) -> Comparison:
        if self.has_other_ranks:
            raise EnergybenchError(
                "several ranks cannot take turns with candidates. Measure each as a call of its own."
            )
        return super().compare(tasks, threshold)

    def profile(self, work: Work) -> None:
        if not self.has_other_ranks:
            super().profile(work)
        elif self.record and self._wants_operators:
            self.record = self.record.with_notes("no operators were found, as one rank cannot replay a collective.")

"""The process that runs each test once, unmeasured, to see whether the change can reach it."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from pytest_energybench.measure.task import Work
from pytest_energybench.options import Options
from pytest_energybench.paired.affected.follower import Follower
from pytest_energybench.paired.messages import Finished, RunTest
from pytest_energybench.plugin import benchmark_compat
from pytest_energybench.plugin.measured_call import REHEARSAL
from pytest_energybench.plugin.messages import cause_of
from pytest_energybench.plugin.selection import Selection
from pytest_energybench.plugin.serving_side import ServingSide
from pytest_energybench.system.clock import now_s

_REHEARSAL_S, _FEWEST_CYCLES, _LONG_CYCLE_S = 0.03, 3, 1.0


class Scout(ServingSide):
    """Answers each request with why the test must be measured, as its `problem`."""

    def __init__(self, options: Options, selection: Selection, follower: Follower) -> None:
        super().__init__(options, selection)
        self._follower = follower
        self._reports: list[pytest.TestReport] = []

    def recorder_for(self, *_: Any) -> None:
        return None

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        benchmark_compat.Session(session.config).stop_timing()

    def pytest_collection_finish(self) -> None:
        self._follower.note_collected()
        super().pytest_collection_finish()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        self._follower.stop = pytest.skip
        try:
            return (yield)
        finally:
            self._follower.stop = None

    pytest_runtest_call = pytest_runtest_setup

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports += [] if report.passed else [report]

    def _run(self, request: RunTest, item: pytest.Item, next_item: pytest.Item | None) -> None:
        follower, self._reports, item.stash[REHEARSAL] = self._follower, [], _rehearse
        if not follower.reason_for_all:
            with follower.following_a_test():
                super()._run(request, item, next_item)
        if follower.reason_for_all:
            self._finished = Finished(problem=follower.reason_for_all, holds_for_all=True)
            return
        causes = [cause_of(report) for report in self._reports]
        ended_early = causes and f"unmeasured, it {'skips' if self._reports[0].skipped else 'fails'}: {causes[0]}"
        self._finished = Finished(problem=follower.reason or ended_early or follower.why_libraries_matter() or "")
        if follower.reason and not any(follower.reason.startswith(cause) for cause in causes if cause):
            item.session.shouldfail = "it was not stopped in time, so a result of the change may be cached here"
            self._finished = self._finished._replace(stored=follower.stored_by_tests())


def _rehearse(work: Work) -> Any:
    """Repeat the work a little, as its first call may not be like the rest, and count its units."""
    began_s, cycles = now_s(), 0
    while not cycles or now_s() - began_s < (_LONG_CYCLE_S if cycles < _FEWEST_CYCLES else _REHEARSAL_S):
        for _ in range(work.cycle):
            result = work.run_once()
        cycles += 1
    for count in filter(callable, work.units.values()):
        count(result)
    return result

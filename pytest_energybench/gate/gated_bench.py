"""Gathers one test's evidence: measures it, and again for as long as the judge asks for more."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.gate.confirming import next_limits
from pytest_energybench.gate.evidence import Evidence
from pytest_energybench.gate.expectation import Expectation
from pytest_energybench.measure.bench import Bench
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.measure.task import Task
from pytest_energybench.measure.windows import Window
from pytest_energybench.measure.work import Work
from pytest_energybench.meters.lock import SensorLocks
from pytest_energybench.results.record import Record

__tracebackhide__ = True


class GatedBench:
    takes_turns = False
    """Whether `measure` alternates with another process."""
    is_repeat = False
    """Whether the test's output has been probed for its quality in this run already."""
    profiler: Callable[[Bench, Record, Work], Record] | None = None
    """Gives the record with the operators of some work."""

    def __init__(self, expected: Expectation, meters: MeterPool, locks: SensorLocks, limits: Limits) -> None:
        self.expected, self.meters, self.locks = expected, meters, locks
        earlier_meter = next((result.record.meter for result in expected.results), None)
        # No bound method: that would be a cycle, which keeps the work's tensors until Python next collects.
        self.bench = Bench(meters, locks, limits, earlier_meter, vet=expected.vet)
        self.record: Record | None = None
        """The test's latest."""
        self._windows: list[Window] = []

    def measure(self, task: Task) -> object:
        """Measure until the judge needs no more, and return the work's last result."""
        self.require_unmeasured()
        result = self._measure(task)
        if task.shows_operators:
            self.profile(task.work)
        return result

    @contextlib.contextmanager
    def window(self, window: Window) -> Iterator[None]:
        """Measure all that happens inside it. The test's record is of all its windows together."""
        if not self._windows:
            self.require_unmeasured()
        with self.bench.window(window):
            yield
        self._windows.append(window)
        self.record = self.expected.labelled(self.bench.total_of(self._windows))

    def profile(self, work: Work) -> None:
        """Find the operators of the work that was measured, if they are asked for."""
        if self.profiler and self.record and not self.record.faults:
            self.record = self.profiler(self.bench, self.record, work)

    def gather_evidence(self, record: Record) -> Evidence | None:
        """All that the test is judged on, once its own code has passed. None if another process judges it."""
        return self.expected.evidence(record)

    def is_missed(self) -> bool:
        """Find out whether the gate fails the test for ending with no figure."""
        return self.expected.must_measure

    def require_unmeasured(self) -> None:
        if self.record:
            raise EnergybenchError("this test has been measured already, and stores one result. Parametrise it.")

    def _measure(self, task: Task) -> object:
        def attempt(record: Record) -> Evidence:
            return self.expected.evidence(self.expected.labelled(record))

        first = attempt(self.bench.measure(task))
        self.record = self._until_settled(first, lambda limits: attempt(self.bench.measure_again(limits))).record
        return self.bench.result

    def _until_settled(self, first: Evidence, measure_again: Callable[[Limits], Evidence]) -> Evidence:
        """The last attempt, whose record says how many there were."""
        attempts, expected = [first], self.expected
        while limits := next_limits(expected.nodeid, attempts, expected.policy, self.bench.limits):
            attempts.append(measure_again(limits))
        record = attempts[-1].record
        sampling = record.sampling and record.sampling.replaced(attempts=len(attempts))
        return dataclasses.replace(attempts[-1], record=record.replaced(sampling=sampling))

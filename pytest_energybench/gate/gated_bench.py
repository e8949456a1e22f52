"""One test's measurement, held to its policy and its baseline."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.gate.candidates import Comparison, compare
from pytest_energybench.gate.confirming import measure_until_sure
from pytest_energybench.gate.expectation import Expectation
from pytest_energybench.measure.bench import Bench
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.measure.task import Task
from pytest_energybench.measure.work import Work
from pytest_energybench.meters.lock import SensorLocks
from pytest_energybench.results.record import Record, Verdict

__tracebackhide__ = True


class GatedBench:
    takes_turns = False
    """Whether `measure` alternates with another process."""
    profiler: Callable[[Bench, Work], None] | None = None
    """Adds the operators of some work to the bench's record."""

    def __init__(self, expected: Expectation, meters: MeterPool, locks: SensorLocks, limits: Limits) -> None:
        self.expected, self._meters, self._locks = expected, meters, locks
        earlier_meter = next((result.record.meter for result in expected.results), None)
        # No bound method: that would be a cycle, which keeps the work's tensors until Python next collects.
        self.bench = Bench(meters, locks, limits, earlier_meter, vet=expected.vet)

    def measure(self, task: Task, on_record: Callable[[Record], None] | None = None) -> object:
        """Measure until the verdict is sure, and return the work's last result. `on_record` sees each record."""
        self._require_unmeasured()

        def shown(record: Record) -> Record:
            if on_record:
                on_record(record)
            return record

        result = self._measure(task, shown)
        if task.shows_operators:
            self.profile(task.work)
        return result

    def profile(self, work: Work) -> None:
        """Find the operators of the work that was measured, if they are asked for."""
        if self.profiler and self.bench.record:
            self.profiler(self.bench, work)

    def compare(self, tasks: Mapping[str, Task], threshold: float | str | None) -> Comparison:
        """Measure the tasks in turns with each other. The test's record is the first one's."""
        self._require_unmeasured()
        bench = Bench(self._meters, self._locks, self.bench.limits) if self.takes_turns else self.bench
        if self.takes_turns:
            self.measure(next(iter(tasks.values())))
        comparison = compare(bench, self._meters, tasks, threshold)
        assert self.bench.record is not None
        comparison.note_in(self.bench.record)
        return comparison

    def verdict(self, record: Record) -> Verdict | None:
        """Asked once the test's own code has passed."""
        return self.expected.verdict(record)

    def must_measure(self) -> bool:
        """Whether the gate fails the test if it ends with no figure."""
        return self.expected.must_measure

    def _require_unmeasured(self) -> None:
        if self.bench.record:
            raise EnergybenchError("this test has been measured already, and stores one result. Parametrise it.")

    def _measure(self, task: Task, shown: Callable[[Record], Record]) -> object:
        bench, expected = self.bench, self.expected
        first = shown(bench.measure(task))
        if not expected.policy.accepts(expected.nodeid):
            result = expected.result_for(first)
            measure_until_sure(
                first,
                result.record if result else None,
                bench.limits,
                expected.verdict,
                lambda limits: shown(bench.measure_again(limits)),
            )
        return bench.result

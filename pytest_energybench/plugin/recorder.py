"""Makes a record for each of a test's measured calls, from its measurements, its windows or its comparison."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from pytest_energybench.gate.attempts import Measurer
from pytest_energybench.gate.expectation import Expectation
from pytest_energybench.measure import tracers
from pytest_energybench.measure.bench import Bench
from pytest_energybench.measure.record_builder import Annotations, Measured
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.measure.task import EarlierLoad, Load, Task, Work
from pytest_energybench.measure.windows import Window
from pytest_energybench.options import Options
from pytest_energybench.paired.candidates import Comparison, compare
from pytest_energybench.results.record import COMPILED_GRAPHS, GRAPH_BREAKS, Record
from pytest_energybench.system import torch_state

__tracebackhide__ = True

_LONGEST_EXTRA_CALL_S = 10.0

MeasurerT = TypeVar("MeasurerT", bound=Measurer)


class Recorder(Generic[MeasurerT]):
    def __init__(self, measurer: MeasurerT, options: Options, wants_operators: bool, is_repeat: bool = False) -> None:
        """`is_repeat` says that the test's output has been probed for its quality in this run already."""
        self.measurer, self.bench, self.expected = measurer, measurer.bench, measurer.expected
        self.is_repeat, self._options, self._wants_operators = is_repeat, options, wants_operators
        self.record: Record | None = None
        """None until the call has a result that stands."""
        self.name: str | None = None
        """That of its call, unless it is a first that was given none."""
        self.earlier_load = _load_of_the_baseline(measurer.expected)
        self._latest: Measured | None = None
        self._windows: list[Window] = []

    @property
    def has_other_ranks(self) -> bool:
        return False

    def measure(self, task: Task) -> object:
        """Measure a task that has nothing to add to its record, and return its last result."""
        measured: Measured | None = self.begin(task)
        while measured:
            measured = self.submit(Annotations())
        result = self.measurer.result
        self.profile(task.work)
        return result

    def begin(self, task: Task) -> Measured:
        self._latest = self.measurer.measure(task)
        return self._latest

    def submit(self, added: Annotations) -> Measured | None:
        assert self._latest is not None
        record = self._latest.record
        may_pass = bool(added.faults) and all(fault.may_pass for fault in added.faults) and not record.faults
        outcome = self.measurer.settle(self.expected.labelled(added.added_to(record)), may_pass)
        self.record, self._latest = (outcome, None) if isinstance(outcome, Record) else (None, outcome)
        return self._latest

    def measure_aside(self, task: Task, is_once: bool) -> Measured:
        limits = Limits(max_s=0) if is_once else self.bench.limits
        with (bench := self.bench.for_other_work(limits)).warmed_up(task):
            return bench.measure(limits)

    @contextlib.contextmanager
    def window(self, window: Window) -> Iterator[None]:
        """Measure all that happens inside it. The record is of all its windows together."""
        with self.bench.window(window):
            yield
        self._windows.append(window)
        self.record = self.expected.labelled(self.bench.total_of(self._windows))

    def compare(self, tasks: Mapping[str, Task], threshold: float | str | None) -> Comparison:
        """Compare the tasks, and keep the first one's record. In a paired run that one also meets the base's."""
        first, bench = next(iter(tasks)), self.bench
        if self.measurer.takes_turns:
            self.measure(tasks[first])
            bench = Bench(bench.meters, bench.locks, bench.limits)
        comparison = compare(bench, tasks, threshold)
        self.record = comparison.noted_in(self.record or self.expected.labelled(comparison.records[first]))
        return comparison

    def profile(self, work: Work) -> None:
        """Add what the work that was measured is made of: its compiled graphs, and its operators if asked for."""
        if not self.record or self.record.faults:
            return
        self.record = _with_compiled_graphs(self.record, work)
        if not self._wants_operators:
            return
        if "torch" not in sys.modules or (work.site and work.site.external):
            note = "no operators were found, as only torch work in this process can be recorded. Profile such work."
            self.record = self.record.with_notes(note)
            return
        from pytest_energybench.operators.profile import profile

        self.record = profile(self.bench, self.record, work, self._options.operators_time, self._options.operators_out)


class Recorders:
    """One test's recorders, by the names of its calls. The first call's is None."""

    def __init__(self, make: Callable[[str | None], Recorder[Any] | None]) -> None:
        """`make` gives None for a call that is only run, as a base runs all but the one that takes turns."""
        self._make = make
        self._by_call: dict[str | None, Recorder[Any] | None] = {None: make(None)}
        self.was_asked_for_a_missing_result = False

    @property
    def first(self) -> Recorder[Any] | None:
        return self._by_call[None]

    def of(self, call: str | None) -> Recorder[Any] | None:
        if call not in self._by_call:
            for earlier in self.measured().values():
                if not earlier.measurer.takes_turns:  # which it may have to take again
                    earlier.bench.let_go()
            self._by_call[call] = self._make(call)
        return self._by_call[call]

    def measured(self) -> dict[str | None, Recorder[Any]]:
        """Those that have a record."""
        return {call: recorder for call, recorder in self._by_call.items() if recorder and recorder.record}


def _load_of_the_baseline(expected: Expectation) -> EarlierLoad | None:
    searched = (result.record.load_search.measured for result in expected.results[:1] if result.record.load_search)
    return next((EarlierLoad(Load(one.key, one.load, one.requests), is_binding=False) for one in searched), None)


def _with_compiled_graphs(record: Record, work: Work) -> Record:
    """The record with the work's graphs and graph breaks, if it has any. Counting them takes one more call."""
    is_here = not (work.site and work.site.external)
    if not (is_here and torch_state.has_compiled_code()) or record.metrics["time"].value > _LONGEST_EXTRA_CALL_S:
        return record
    with tracers.paused():
        counts = torch_state.graphs_and_breaks(lambda: [work.run_once() for _ in range(work.cycle)])
    if not counts or not any(counts):
        return record
    return record.replaced(details=record.details | {COMPILED_GRAPHS: counts[0], GRAPH_BREAKS: counts[1]})

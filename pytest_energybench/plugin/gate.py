"""Holds each test to its policy and its baseline, and fails it where the verdict says so."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import pytest

from pytest_energybench.errors import EnergybenchError, option
from pytest_energybench.gate.attempts import EvidenceSource
from pytest_energybench.gate.baseline import Baseline
from pytest_energybench.gate.expectation import Expectation, GateError
from pytest_energybench.gate.policy import Policy, accept_flag
from pytest_energybench.gate.renames import Renames
from pytest_energybench.gate.run_comparison import renames_between
from pytest_energybench.gate.verdicts import judge
from pytest_energybench.measure.bench import Bench
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.meters.lock import SensorLocks
from pytest_energybench.options import Options
from pytest_energybench.plugin.messages import cause_of
from pytest_energybench.plugin.recorder import Recorder, Recorders
from pytest_energybench.plugin.selection import (
    Selection,
    is_energy_test,
    may_measure,
    was_only_timed,
    will_measure,
)
from pytest_energybench.results.record import Record
from pytest_energybench.results.scope import call_id, enclosing, split_call


class InconclusiveWarning(pytest.PytestWarning):
    """The gate compared a test and could not tell."""


class BaselineSource(Protocol):
    """Where a run's baseline comes from: saved runs, or a base that is measured in turns with it."""

    baseline: Baseline
    is_asked: bool

    def id_of(self, nodeid: str) -> str | None:
        """The test's id in the baseline. It follows its parameters from one positional id to another."""

    def gates(self, nodeid: str) -> bool:
        """Whether the run's thresholds, or its own, hold this test of the baseline."""

    def problems(self, expected: Mapping[str, Expectation]) -> list[str]:
        """Why a gate over these tests would pass without comparing, as far as that is known before they run."""

    def evidence_source(
        self, item: pytest.Item, expected: Expectation, call: str | None, bench: Bench
    ) -> EvidenceSource:
        """That of one of the test's calls. `expected` is the test's."""


class Gate:
    def __init__(self, options: Options, selection: Selection, source: BaselineSource) -> None:
        self._options, self._selection, self._source = options, selection, source
        self._renames = Renames()
        self._skipped_modules: list[pytest.CollectReport] = []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """A module that skips as a whole, as by importorskip, has no items that could fail."""
        if report.skipped:
            self._skipped_modules.append(report)

    def problems_before_running(self, items: Sequence[pytest.Item]) -> list[str]:
        """Match the collected tests with the baseline's, and say why the gate over these items could not hold."""
        found, baseline = self._selection.found, self._source.baseline
        same = {item.nodeid: self._source.id_of(item.nodeid) for item in filter(may_measure, found)}
        ours = [item.nodeid for item in filter(will_measure, found)]
        vanished = (self._selection.gone(baseline.expected) | (baseline.expected & set(ours))) - set(same.values())
        vanished = {one for one in vanished if not split_call(one)[1]}  # a further call goes with its test
        self._renames = renames_between({one: same[one] for one in ours}, vanished, baseline, self._options.policy)
        try:
            return self._source.problems({item.nodeid: self._expectation_for(item) for item in items})
        except EnergybenchError as error:
            return [str(error)]

    def lost_modules(self) -> Iterator[str]:
        """The faults of modules that skipped as a whole, and that have gated tests in the baseline."""
        for report in self._skipped_modules:
            inside = (f"{report.nodeid}::", f"{report.nodeid}/")
            tests = (one for one in self._source.baseline.expected if one.startswith(inside))
            if lost := [one for one in tests if self._source.gates(one) and not self._options.policy.accepts(one)]:
                yield f"{report.nodeid} has {len(lost)} gated tests: {now_skips(report)}"

    def recorder_for(
        self, item: pytest.Item, call: str | None, meters: MeterPool, locks: SensorLocks
    ) -> Recorder[EvidenceSource]:
        expected = self._expectation_for(item)
        earlier_meter = next((result.record.meter for result in expected.of_call(call).results), None)
        bench = Bench(meters, locks, self._options.limits, earlier_meter)
        source = self._source.evidence_source(item, expected, call, bench)
        return Recorder(source, self._options, self._options.wants_operators)

    def enforce(self, item: pytest.Item, recorders: Recorders) -> None:
        """Judge a test whose own code has passed, and put a verdict in each record. Raises GateError if it fails."""
        __tracebackhide__ = True
        assert recorders.first is not None
        if not (measured := recorders.measured()):
            self._enforce_without_a_figure(item, recorders.first)
            return
        failures = [text for call, recorder in measured.items() if (text := self._judge(item, call, recorder))]
        gated = {call for recorder in measured.values() for call in recorder.measurer.gated_calls()}
        missed = [
            f"its call {call!r} is in the baseline, but was not made. Make it, or pass "
            f"{accept_flag(call_id(item.nodeid, call))}."
            for call in sorted(gated - measured.keys())
        ]
        if failures or missed:
            raise GateError("\n".join(missed), failures)

    def _judge(self, item: pytest.Item, call: str | None, recorder: Recorder[EvidenceSource]) -> str | None:
        """Put the verdict in the call's record, and say why it fails, if it does."""
        assert recorder.record is not None
        evidence = recorder.measurer.evidence(self._with_unheeded_options(recorder.record))
        verdict = judge(recorder.expected.nodeid, evidence, recorder.expected.policy)
        record = recorder.record = evidence.record.replaced(verdict=verdict)
        for name, metric in () if record.faults else record.metrics.items():
            item.user_properties.append(
                (call_id(name, call), f"{metric.value:.6g} {metric.unit}{record.mark_of(name)}")
            )
        if verdict is None:
            return None
        item.user_properties.append((call_id("energy_verdict", call), verdict.word))
        said = f"{f'its call {call!r}: ' if call else ''}{verdict.word}: {verdict.reason}"
        if verdict.status == "inconclusive" and not (verdict.accepted or verdict.failed):
            item.warn(InconclusiveWarning(said))
        return "\n".join([said, *verdict.explanation]) if verdict.failed else None

    def _enforce_without_a_figure(self, item: pytest.Item, recorder: Recorder[EvidenceSource]) -> None:
        how = " with --energybench-all" if was_only_timed(item) else ""
        if recorder.measurer.is_missed():
            raise GateError(
                f"it is in the baseline, but measured nothing. Measure it{how}, or pass {accept_flag(item.nodeid)}."
            )
        if self._has_limits(item) and not recorder.expected.policy.accepts(item.nodeid):
            other_way = f" Or measure it{how}." if how else ""
            raise GateError(
                "its energybench mark checked nothing, as it measured no energy. Call the `energybench` fixture or "
                f"open a window of `energy_meter`, or move the mark to the tests that do.{other_way}"
            )

    def _with_unheeded_options(self, record: Record) -> Record:
        asked = [option(name) for name in ("launch", "cache") if name in self._options.texts]
        if asked and record.subject.kind == "function":
            return record.with_notes(
                f"only kernels heed {' and '.join(asked)}, and this test's work is called as it is. "
                "energybench.kernel gives it a CUDA graph and a cold cache."
            )
        return record

    def _expectation_for(self, item: pytest.Item) -> Expectation:
        selection, policy = self._selection, self._options.policy
        for mark in reversed(list(item.iter_markers("energybench"))):
            try:
                if mark.args or set(mark.kwargs) - {"fail", "budget"}:
                    raise EnergybenchError(f"it takes only fail= and budget=, not {[*mark.args, *mark.kwargs]}.")
                policy = policy.overridden_by(Policy.from_mark(**mark.kwargs))
            except EnergybenchError as error:
                raise EnergybenchError(f"{item.nodeid}: the energybench mark: {error}") from None
        parameters = selection.parameters.get(item.nodeid)
        return Expectation(
            item.nodeid, policy, self._source.baseline, parameters, selection.all_parameters, self._renames
        )

    def _has_limits(self, item: pytest.Item) -> bool:
        """Whether a mark's limits are meant for this test. A module's or a class's may be for the tests beside it."""
        is_benchmark = is_energy_test(item) or "benchmark" in getattr(item, "fixturenames", ())
        return any(
            is_benchmark or node is item or node.nodeid not in self._with_energy_tests
            for node, mark in item.iter_markers_with_node("energybench")
            if any(mark.kwargs.values())
        )

    @functools.cached_property
    def _with_energy_tests(self) -> set[str]:
        return {place for item in filter(may_measure, self._selection.found) for place in enclosing(item.nodeid)}


def now_skips(report: pytest.TestReport | pytest.CollectReport) -> str:
    why = cause_of(report) if isinstance(report.longrepr, tuple) else "an expected failure"
    way_out = f"Run it, or pass {accept_flag(report.nodeid)}."
    return f"it is in the baseline but now skips ({why}), so it was not compared. {way_out}"

"""How one test's evidence is gathered: it is measured, and again for as long as the judge asks for more."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Protocol

from pytest_energybench.gate.confirming import next_limits
from pytest_energybench.gate.expectation import Expectation
from pytest_energybench.gate.verdicts import Evidence
from pytest_energybench.measure.bench import MOST_RETRIES, Bench
from pytest_energybench.measure.record_builder import Measured
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.measure.task import Task
from pytest_energybench.results.record import Record

__tracebackhide__ = True


class Measurer(Protocol):
    """Takes one test's measurements: alone, in turns with a base, or as that base."""

    expected: Expectation
    bench: Bench
    takes_turns: bool

    @property
    def result(self) -> object:
        """What the work's last call returned."""

    def measure(self, task: Task) -> Measured:
        """Take the first measurement."""

    def settle(self, record: Record, faults_may_pass: bool) -> Measured | Record:
        """Given the record of the latest measurement, take a further one, or return the record that is to stand."""


class EvidenceSource(Measurer, Protocol):
    """Measures a test that is judged in this process."""

    def evidence(self, record: Record) -> Evidence:
        """Gather all that the test is judged on, once its own code has passed."""

    def is_missed(self) -> bool:
        """Find out whether the gate fails the test for ending with no figure."""

    def gated_calls(self) -> Collection[str]:
        """The names of the test's further calls that the gate holds, as far as its evidence has shown them."""


class Attempts:
    """One test's measurements so far."""

    def __init__(self, expected: Expectation, limits: Limits) -> None:
        self._expected, self._users_limits, self._latest_limits = expected, limits, limits
        self._evidence: list[Evidence] = []
        self._retries_left = MOST_RETRIES

    def add(self, evidence: Evidence, faults_may_pass: bool = False) -> Limits | None:
        """Note a measurement. Returns the limits of the next, or None if this one is to stand."""
        if faults_may_pass and self._retries_left:
            self._retries_left -= 1
            return self._latest_limits
        self._evidence.append(evidence)
        limits = next_limits(self._expected.nodeid, self._evidence, self._expected.policy, self._users_limits)
        self._latest_limits = limits or self._latest_limits
        return limits

    @property
    def last(self) -> Evidence:
        """The latest evidence, whose record says how many attempts there were."""
        record = self._evidence[-1].record
        sampling = record.sampling and record.sampling.replaced(attempts=len(self._evidence))
        return dataclasses.replace(self._evidence[-1], record=record.replaced(sampling=sampling))


class Alone:
    """The evidence source of a test that is measured alone, and held against a saved baseline if there is one."""

    takes_turns = False

    def __init__(self, expected: Expectation, bench: Bench) -> None:
        self.expected, self.bench, self._attempts = expected, bench, Attempts(expected, bench.limits)

    @property
    def result(self) -> object:
        return self.bench.result

    def measure(self, task: Task) -> Measured:
        with self.bench.warmed_up(task) as header:
            self.expected.precheck(header)
            return self.bench.measure(self.bench.limits)

    def settle(self, record: Record, faults_may_pass: bool) -> Measured | Record:
        limits = self._attempts.add(self.evidence(record), faults_may_pass)
        return self.bench.measure(limits) if limits else self._attempts.last.record

    def evidence(self, record: Record) -> Evidence:
        return self.expected.evidence(record)

    def is_missed(self) -> bool:
        return self.expected.must_measure

    def gated_calls(self) -> Collection[str]:
        return self.expected.gated_calls()

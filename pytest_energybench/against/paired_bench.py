"""Gathers one test's evidence against a base that is measured with it: in turns, or else in whole runs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

from pytest_energybench.against.follower import Follower, FollowerLostError
from pytest_energybench.against.messages import Finished, Release, RunTest
from pytest_energybench.against.turns import CROWDED, Turns
from pytest_energybench.against.whole_runs import alternate_runs
from pytest_energybench.clock import now_s
from pytest_energybench.estimation.observations import Measurement
from pytest_energybench.gate.comparability import MEND_THE_BASE, Reason
from pytest_energybench.gate.evidence import Evidence, PairedDifferences
from pytest_energybench.gate.expectation import Expectation
from pytest_energybench.gate.gated_bench import GatedBench
from pytest_energybench.gate.paired_change import PairedJudge
from pytest_energybench.gate.verdicts import is_gated, obstacles_in
from pytest_energybench.measure.bench import InTurns, Opening
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.measure.pairing.looks import Look
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.measure.task import Task
from pytest_energybench.meters.lock import SensorLocks
from pytest_energybench.results.metrics import WHOLE
from pytest_energybench.results.record import Pairing, ReasonCode, Record

__tracebackhide__ = True


@dataclasses.dataclass(frozen=True)
class Counterpart:
    """The test's other side."""

    base: Follower
    twin: Follower
    """A second process in the user's tree, which repeats a test that can only be run whole."""
    in_base: RunTest | None
    """None if the base lacks the test."""
    in_twin: RunTest
    shared_code: Sequence[str]
    comparisons: int
    release_own: Callable[[], None]
    """Tears down this process's fixtures, and frees its models."""


class _NoResultError(Exception):
    def __init__(self, follower: Follower, finished: Finished) -> None:
        self.follower, self.finished = follower, finished


class _OtherWorkError(Exception):
    def __init__(self, base: Record) -> None:
        self.base = base


class PairedBench(GatedBench):
    takes_turns = True

    def __init__(
        self, expected: Expectation, meters: MeterPool, locks: SensorLocks, limits: Limits, other: Counterpart
    ) -> None:
        super().__init__(expected, meters, locks, limits)
        self._other, self._began_s = other, now_s()
        self._judge = PairedJudge(expected.policy.thresholds, other.comparisons)
        self._turns: Turns | None = None
        """The latest."""
        self._shared_code = list(other.shared_code)
        self._lost: str | None = None
        self._is_crowded = False
        self._own_s = 0.0

    def gather_evidence(self, record: Record) -> Evidence:
        """From the turns that were taken, or else from whole runs, which are made now."""
        if record.faults or not self._other.in_base:
            return self._unpaired(record, None)
        try:
            evidence = self._from_turns(record) or self._from_whole_runs(record)
        except FollowerLostError as error:
            self._lost = str(error)
            return self._unpaired(record, None)
        except _OtherWorkError as error:
            return self._paired(record, error.base, {})
        except _NoResultError as error:
            if error.follower is self._other.twin:
                self._lost = f"the test must be run again in whole runs, and then {error.finished.problem}"
            elif error.finished.ran_out_of_memory:
                self._lost = f"the base has too little memory, even alone: {error.finished.problem}"
            return self._unpaired(record, error.finished.problem)
        return self._with_base_operators(evidence) if record.operators else evidence

    def is_missed(self) -> bool:
        policy = self.expected.policy
        if not self._other.in_base or not policy.thresholds or policy.accepts(self.expected.nodeid):
            return False
        try:
            return is_gated(self._run(self._other.base), policy)
        except _NoResultError as error:
            return not error.finished.has_no_figure_by_design or bool(self._shared_code)
        except FollowerLostError:  # nothing shows that the base lacks a figure too
            return True

    def _measure(self, task: Task) -> object:
        def attempt(record: Record) -> Evidence:
            record = self.expected.labelled(record)
            return self._from_turns(record) or Evidence(record)

        def again(limits: Limits) -> Evidence:
            measure = functools.partial(self.bench.measure_again, limits)
            return attempt(self._in_turns(measure, limits) if self._turns and self._turns.looks else measure())

        first = attempt(self._in_turns(functools.partial(self.bench.measure, task), self.bench.limits))
        self.record = self._until_settled(first, again).record
        return self.bench.result

    def _in_turns(self, measure: Callable[[InTurns | None], Record], limits: Limits) -> Record:
        """Measure in turns with the base's test, or alone where that cannot be."""
        other = self._other
        if not other.in_base or self._shared_code:
            return measure(None)
        turns = self._turns = Turns(other.base, other.in_base, self._judge, limits, self._began_s)

        def take(opening: Opening) -> Measurement | None:
            return None if self._lost else self._unless_lost(lambda: turns.take(opening))

        try:
            record = measure(take)
            if not self._lost:
                self._unless_lost(turns.conclude)
        except BaseException:
            self._unless_lost(turns.give_up)
            raise
        self._shared_code += turns.finished.shared_code if turns.finished else ()
        return record

    def _from_turns(self, record: Record) -> Evidence | None:
        turns = self._turns
        if not (turns and turns.looks and turns.finished and turns.finished.record) or self._shared_code:
            return None
        pairing = Pairing(turns="calls" if turns.has_long_calls else "blocks", rounds=turns.looks[WHOLE].rounds)
        notes = ["each turn was one whole call, as a call cannot be split."] if turns.has_long_calls else []
        return self._paired(record, Record.model_validate_json(turns.finished.record), turns.looks, pairing, notes)

    def _unless_lost(self, action: Callable[[], Measurement | None]) -> Measurement | None:
        try:
            return action()
        except FollowerLostError as error:
            self._lost = str(error)
        return None

    def _from_whole_runs(self, record: Record) -> Evidence:
        other, turns, self._own_s = self._other, self._turns, now_s() - self._began_s
        finished = (turns and turns.finished) or Finished()
        if finished.is_marked_to_skip or self._lost or self._shared_code:
            raise _NoResultError(other.base, finished)
        hindrance = turns and (turns.hindrance or (CROWDED if turns.finished else None))  # a window takes no turns
        if hindrance == CROWDED:
            self._make_room()
        measure = functools.partial(self._whole_runs, record, hindrance or "this work cannot be split into blocks")
        evidence = self._until_settled(measure(self.bench.limits), measure)
        other.twin.ask(Release(), self._own_s)
        return evidence

    def _whole_runs(self, record: Record, hindrance: str, limits: Limits) -> Evidence:
        other, began_s = self._other, now_s()
        bases: list[Record] = []

        def run_base() -> Record:
            base = self._run_with_room(other.base)
            if self._shared_code:
                raise _NoResultError(other.base, Finished())
            if obstacles_in(self.expected.nodeid, self._paired(record, base, {}), self.expected.policy):
                raise _OtherWorkError(base)
            bases.append(base)
            return base

        sides = [run_base, lambda: self._run_with_room(other.twin)]
        runs = alternate_runs(sides, limits, functools.partial(self._judge.is_sure, WHOLE))
        cause = CROWDED if self._is_crowded else hindrance
        note = f"the sides alternated in whole runs of the test, as {cause}. The figures are the mean of those runs."
        sampling = record.sampling and record.sampling.replaced(seconds=now_s() - began_s)
        means = record.replaced(metrics=record.metrics | runs.change, sampling=sampling)
        pairing = Pairing(turns="runs", rounds=runs.look.rounds)
        return self._paired(means, bases[-1].replaced(metrics=runs.base), {WHOLE: runs.look}, pairing, [note])

    def _run_with_room(self, follower: Follower) -> Record:
        try:
            return self._run(follower)
        except _NoResultError as error:
            if self._is_crowded or error.finished.is_marked_to_skip or self._shared_code:
                raise
        self._make_room()
        return self._run(follower)

    def _run(self, follower: Follower) -> Record:
        """Have the test run whole, and measured alone."""
        test = self._other.in_base if follower is self._other.base else self._other.in_twin
        expected_s = self._own_s + self.bench.limits.max_s / 10
        finished = follower.ask(test, expected_s)
        assert isinstance(finished, Finished)
        self._shared_code += finished.shared_code
        if self._is_crowded and follower.pid:
            follower.ask(Release(), expected_s)
        if not finished.record:
            raise _NoResultError(follower, finished)
        return Record.model_validate_json(finished.record)

    def _make_room(self) -> None:
        """From now on only one side holds anything at a time, be it memory or a port."""
        self._is_crowded = True
        self.bench.let_go()
        self._other.release_own()
        for follower in (self._other.base, self._other.twin):
            if follower.pid:
                follower.ask(Release(), self._own_s)

    def _paired(
        self,
        record: Record,
        base: Record,
        looks: dict[str, Look],
        pairing: Pairing | None = None,
        notes: Sequence[str] = (),
    ) -> Evidence:
        expected, in_base = self.expected, self._other.in_base
        return Evidence(
            record,
            is_compared=True,
            baseline=base,
            baseline_id=in_base.nodeid if in_base and in_base.nodeid != expected.nodeid else None,
            paired=PairedDifferences(looks, self._other.comparisons, pairing),
            revisions=(str(expected.baseline.name), expected.baseline.own_revision),
            notes=notes,
        )

    def _with_base_operators(self, evidence: Evidence) -> Evidence:
        """Have the base run the test once more, alone, for its operators. The verdict stands without them."""
        assert self._other.in_base is not None
        expected_s = now_s() - self._began_s
        with contextlib.suppress(FollowerLostError):
            finished = self._other.base.ask(self._other.in_base._replace(wants_operators=True), expected_s)
            if isinstance(finished, Finished) and finished.record and evidence.baseline:
                alone = Record.model_validate_json(finished.record)
                base = evidence.baseline.replaced(operators=alone.operators, left_over=alone.left_over)
                return dataclasses.replace(evidence, baseline=base)
        return evidence

    def _unpaired(self, record: Record, bases_problem: str | None) -> Evidence:
        why_not_new = self.expected.why_not_new()
        if self._shared_code:
            why_not_new = Reason(ReasonCode.SHARED_CODE, cannot_run_its_own(self._shared_code))
        elif self._other.in_base:
            problem = self._lost or f"it is not new, but has no result to compare with: on the base, {bases_problem}"
            why_not_new = Reason(ReasonCode.NO_BASELINE, f"{problem.rstrip('.')}.", MEND_THE_BASE)
        return Evidence(record, is_compared=True, why_not_new=why_not_new)


def cannot_run_its_own(shared_code: Sequence[str]) -> str:
    return (
        f"the base cannot run its own code: it needs {', '.join(dict.fromkeys(shared_code))}, which is the change's. "
        "Build the base in a folder, and name that with --energybench-against. If it has to be installed, give it an "
        "environment of its own with --energybench-against-python."
    )

"""One test's measurement and verdict, against a base that is measured with it."""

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
from pytest_energybench.gate.comparability import IF_INTENDED, Reason, obstacles
from pytest_energybench.gate.expectation import Expectation, moved_from
from pytest_energybench.gate.gated_bench import GatedBench
from pytest_energybench.gate.paired_change import PairedJudge
from pytest_energybench.gate.verdicts import is_gated, judge
from pytest_energybench.measure.bench import Opening
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.measure.pairing.looks import Look
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.measure.task import Task
from pytest_energybench.meters.lock import SensorLocks
from pytest_energybench.results.metrics import WHOLE
from pytest_energybench.results.record import Pairing, ReasonCode, Record, Verdict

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
    why_missing: str | None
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
        self._turns = other.in_base and Turns(other.base, other.in_base, self._judge, limits, self._began_s)
        self._shared_code = list(other.shared_code)
        self._lost: str | None = None
        self._is_crowded = False
        self._own_s = 0.0

    def verdict(self, record: Record) -> Verdict | None:
        try:
            return self._compared(record)
        except FollowerLostError as error:
            self._lost = str(error)
            return self._unpaired(record, None)
        except _OtherWorkError as error:
            return self._judged(record, error.base, {}, None, None)
        except _NoResultError as error:
            if error.follower is self._other.twin:
                self._lost = f"the test must be run again in whole runs, and then {error.finished.problem}"
            elif error.finished.ran_out_of_memory:
                self._lost = f"the base has too little memory, even alone: {error.finished.problem}"
            return self._unpaired(record, error.finished.problem)

    def _compared(self, record: Record) -> Verdict | None:
        """By the turns that were taken, or else by whole runs."""
        if not (turns := self._turns):
            return self._unpaired(record, self._other.why_missing)
        finished = turns.finished or Finished()
        self._shared_code += finished.shared_code
        if finished.record and turns.looks and not self._shared_code:
            pairing = Pairing(turns="calls" if turns.has_long_calls else "blocks", rounds=turns.looks[WHOLE].rounds)
            note = "each turn was one whole call, as a call cannot be split." if turns.has_long_calls else None
            return self._judged(record, Record.model_validate_json(finished.record), turns.looks, pairing, note)
        if finished.is_marked_to_skip or self._lost or self._shared_code:
            return self._unpaired(record, finished.problem)
        return self._by_whole_runs(record, turns.hindrance or (CROWDED if turns.finished else None))

    def must_measure(self) -> bool:
        policy = self.expected.policy
        if not self._turns or not policy.thresholds or policy.accepts(self.expected.nodeid):
            return False
        try:
            return is_gated(self._run(self._other.base), policy)
        except _NoResultError as error:
            return error.finished.ran_out_of_memory or bool(self._shared_code)
        except FollowerLostError:  # nothing shows that the base lacks a figure too
            return True

    def _measure(self, task: Task, shown: Callable[[Record], Record]) -> object:
        turns = self._turns

        def in_turns(opening: Opening) -> Measurement | None:
            return self._unless_lost(lambda: turns.take(opening)) if turns and not self._lost else None

        try:
            shown(self.bench.measure(task, in_turns if turns and not self._shared_code else None))
            if turns and not self._lost:
                self._unless_lost(turns.conclude)
        except BaseException:
            if turns:
                self._unless_lost(turns.give_up)
            raise
        return self.bench.result

    def _unless_lost(self, action: Callable[[], Measurement | None]) -> Measurement | None:
        try:
            return action()
        except FollowerLostError as error:
            self._lost = str(error)
        return None

    def _by_whole_runs(self, record: Record, hindrance: str | None) -> Verdict | None:
        other, self._own_s = self._other, now_s() - self._began_s
        if hindrance == CROWDED:
            self._make_room()

        def run_base() -> Record:
            base = self._run_with_room(other.base)
            if self._shared_code:
                raise _NoResultError(other.base, Finished())
            if obstacles(base, record):
                raise _OtherWorkError(base)
            bases.append(base)
            return base

        bases: list[Record] = []
        sides = [run_base, lambda: self._run_with_room(other.twin)]
        runs = alternate_runs(sides, self.bench.limits, functools.partial(self._judge.is_sure, WHOLE))
        other.twin.ask(Release(), self._own_s)
        bases[-1].metrics = runs.base
        record.metrics |= runs.change
        cause = CROWDED if self._is_crowded else hindrance or "this work cannot be split into blocks"
        note = f"the sides alternated in whole runs of the test, as {cause}. The figures are the mean of those runs."
        return self._judged(record, bases[-1], {WHOLE: runs.look}, Pairing(turns="runs", rounds=runs.look.rounds), note)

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

    def _judged(
        self, record: Record, base: Record, looks: dict[str, Look], pairing: Pairing | None, note: str | None
    ) -> Verdict | None:
        changes, expected = self._judge.changes(base, record, looks), self.expected
        if record.operators and looks:
            self._add_operators(base)
        revisions = str(expected.baseline.name), expected.baseline.own_revision
        if verdict := judge(expected.nodeid, record, base, expected.policy, True, paired=changes, revisions=revisions):
            verdict.pairing = pairing
            verdict.notes += filter(None, [note])
            if (test := self._other.in_base) and test.nodeid != self.expected.nodeid:
                verdict.notes.append(moved_from(test.nodeid))
        return verdict

    def _add_operators(self, base: Record) -> None:
        """Have the base run the test once more, alone, for its operators. The verdict stands without them."""
        assert self._other.in_base is not None
        expected_s = now_s() - self._began_s
        with contextlib.suppress(FollowerLostError):
            finished = self._other.base.ask(self._other.in_base._replace(wants_operators=True), expected_s)
            if isinstance(finished, Finished) and finished.record:
                alone = Record.model_validate_json(finished.record)
                base.operators, base.left_over = alone.operators, alone.left_over

    def _unpaired(self, record: Record, why_missing: str | None) -> Verdict | None:
        barred = None
        if self._shared_code:
            barred = Reason(ReasonCode.SHARED_CODE, cannot_run_its_own(self._shared_code))
        elif self._lost:
            barred = Reason(ReasonCode.NO_BASELINE, self._lost, IF_INTENDED)
        verdict = judge(self.expected.nodeid, record, None, self.expected.policy, True, barred=barred)
        if verdict and why_missing and not barred:
            verdict.notes.append(f"on the base, {why_missing}")
        return verdict


def cannot_run_its_own(shared_code: Sequence[str]) -> str:
    return (
        f"the base cannot run its own code: it needs {', '.join(dict.fromkeys(shared_code))}, which is the change's. "
        "Build the base in a folder, and name that with --energybench-against. If it has to be installed, give it an "
        "environment of its own with --energybench-against-python."
    )

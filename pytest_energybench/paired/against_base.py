"""Gathers one test's evidence against a base that is measured with it.

The test first takes turns in blocks with the base's. Where that may be unfair to either, two new processes take the
turns in their place. Where there can be no blocks, the sides alternate in whole runs.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Collection, Sequence

from pytest_energybench.errors import MeterError, option
from pytest_energybench.estimation import diagnosis
from pytest_energybench.gate.attempts import Attempts
from pytest_energybench.gate.change import change
from pytest_energybench.gate.comparability import MEND_THE_BASE, Reason
from pytest_energybench.gate.expectation import Expectation
from pytest_energybench.gate.verdicts import Evidence, PairedDifferences, is_gated, judge, obstacles_in
from pytest_energybench.measure.bench import Bench
from pytest_energybench.measure.record_builder import Measured
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.measure.task import Load, Task
from pytest_energybench.measure.turns.changes import ChangeRule, InterimCheck
from pytest_energybench.measure.turns.interleaving import BACKGROUND, CROWDED, Interleaving, Turns
from pytest_energybench.measure.turns.rounds import take_turns
from pytest_energybench.paired.head import Head
from pytest_energybench.paired.messages import Finished, RunTest
from pytest_energybench.paired.remote_turns import SIZED_BY_FREE_MEMORY, RemoteSide
from pytest_energybench.paired.side_process import SideLostError, SideProcess
from pytest_energybench.paired.whole_runs import WholeRuns
from pytest_energybench.results.metrics import MAX_LOAD, WHOLE
from pytest_energybench.results.record import Pairing, ReasonCode, Record
from pytest_energybench.results.scope import call_id, split_call
from pytest_energybench.system.clock import now_s

__tracebackhide__ = True

_HOST_PACED_SHARE = 0.1  # of the time. From here on, a process's own speed can pass for a change.
_CARD_IS_TAKEN = re.compile("busy or unavailable|DEVICE_UNAVAILABLE|DevicesUnavailable|already in use by a different")
EXCLUSIVE_MODE = (
    "the card takes one process at a time, as in exclusive compute mode, and a paired run has two on it. "
    "Set `nvidia-smi -c DEFAULT`, run under MPS, or compare with a saved run."
)


@dataclasses.dataclass(frozen=True)
class PairedTest:
    """The test, as the sides' processes know it."""

    in_base: RunTest | None
    """None if the base lacks it."""
    in_change: RunTest
    fills_the_card: bool
    release_own: Callable[[], None]
    """Tears down this process's fixtures, and frees its models."""


class _NoResultError(Exception):
    def __init__(self, process: SideProcess, finished: Finished) -> None:
        self.process, self.finished = process, finished


class _OtherWorkError(Exception):
    def __init__(self, base: Record) -> None:
        self.base = base


class AgainstBase:
    """The evidence source of a test in a paired run."""

    takes_turns = True

    def __init__(self, expected: Expectation, bench: Bench, head: Head, test: PairedTest) -> None:
        self.expected, self.bench, self._head, self._test = expected, bench, head, test
        self._began_s, self._attempts = now_s(), Attempts(expected, bench.limits)
        self._rule = ChangeRule(expected.policy.thresholds, head.comparisons)
        self._server_pid: int | None = None
        self._load: Load | None = None
        self._base: RemoteSide | None = None
        self._turns = Turns({})
        """The latest of this process with that base."""
        self._lost: str | None = None
        self._is_crowded = False
        self._first_base: Record | None = None
        """Of the whole runs, the one that has the base's replies."""
        self._own_s = 0.0
        self._bases_calls: set[str] = set()

    @property
    def result(self) -> object:
        return self.bench.result

    def measure(self, task: Task) -> Measured:
        self._server_pid = task.work.site.server_pid if task.work.site else None
        self._load = task.load
        with self.bench.warmed_up(task):  # first, so that the base is sent the kernels' tuning
            return self._in_turns(self.bench.limits) if self._test.in_base else self.bench.measure(self.bench.limits)

    def settle(self, record: Record, faults_may_pass: bool) -> Measured | Record:
        evidence = self._from_blocks(record, self._base, self._turns) or Evidence(record)
        if not (limits := self._attempts.add(evidence, faults_may_pass)):
            return self._attempts.last.record
        return self._in_turns(limits) if self._turns.outcomes and not self._lost else self.bench.measure(limits)

    def evidence(self, record: Record) -> Evidence:
        """Gather it from the turns that were taken, or else from those that are taken now."""
        self._own_s, bases_failure = now_s() - self._began_s, Finished()
        self._head.witness.note_call()
        try:
            evidence = self._compared(record) if self._test.in_base else None
        except SideLostError as error:
            evidence, self._lost = None, str(error)
        except _OtherWorkError as error:
            evidence = self._paired(record, error.base, {})
        except _NoResultError as error:
            evidence, bases_failure = None, error.finished
            if error.finished.lacks_the_call and error.process is self._head.base:
                self._test = dataclasses.replace(self._test, in_base=None)
            if error.process is self._head.rerun:
                self._lost = f"the test must be run again in whole runs, and then {error.finished.problem}"
            elif error.finished.ran_out_of_memory:
                self._lost = f"the base has too little memory, even alone: {error.finished.problem}"
        if not self._test.in_base:
            bases_failure = Finished(output=self._head.collection_errors(self.expected.nodeid))
        if unfairness := self._head.unfairness(f"{bases_failure.problem} {bases_failure.output}".strip()):
            return Evidence(record, is_compared=True, why_not_new=Reason(ReasonCode.SHARED_CODE, unfairness))
        if evidence is None:
            return Evidence(record, is_compared=True, why_not_new=self._why_not_new(bases_failure))
        if stale := self._head.stale_build():
            warned = evidence.record.replaced(warnings=[*evidence.record.warnings, stale])
            evidence = dataclasses.replace(evidence, record=warned)
        return self._with_base_operators(evidence) if record.operators else evidence

    def is_missed(self) -> bool:
        policy = self.expected.policy
        if not self._test.in_base or not policy.thresholds or policy.accepts(self.expected.nodeid):
            return False
        try:
            return is_gated(self._run(self._head.base), policy)
        except _NoResultError as error:
            return not error.finished.has_no_figure_by_design or bool(self._head.unfairness())
        except SideLostError:  # nothing shows that the base lacks a figure too
            return True

    def gated_calls(self) -> Collection[str]:
        policy, test = self.expected.policy, split_call(self.expected.nodeid)[0]
        return [call for call in self._bases_calls if policy.thresholds and not policy.accepts(call_id(test, call))]

    def _in_turns(self, limits: Limits) -> Measured:
        """Measure in turns with the base's test, or alone where that cannot be."""
        base = self._base = self._remote(self._head.base, fills_the_card=self._test.fills_the_card)
        try:
            measured, self._turns = self.bench.measure_in_turns(
                limits, Interleaving([base], self._rule, are_apart=True)
            )
            base.conclude(self._turns.measurements_of(0))
        finally:
            base.give_up()
        self._lost = base.lost
        self._bases_calls.update(base.finished.further_calls if base.finished else ())
        if base.finished and base.finished.lacks_the_call:
            self._test = dataclasses.replace(self._test, in_base=None)
        return measured

    def _compared(self, record: Record) -> Evidence | None:
        turns = self._turns
        # Work on the card that outlasts the turns is a neighbour's, or else a side's own. Freezing the sides tells.
        went_on = any(one.text in fault for one in (diagnosis.NEIGHBOUR, diagnosis.WENT_ON) for fault in record.faults)
        if not self._lost and (turns.fallback_reason == BACKGROUND or (went_on and turns.outcomes)):
            note = f"{BACKGROUND}, so two new processes took them, and each was stopped outside its own."
            if evidence := self._from_new_processes(record, note, are_frozen=True):
                return evidence
        if record.faults:
            return None
        if not (evidence := self._from_blocks(record, self._base, turns)):
            return self._from_whole_runs(record)
        verdict = judge(self.expected.nodeid, evidence, self.expected.policy)
        changes = verdict.changes.values() if verdict and verdict.failed else ()
        rise = next((one.share for one in changes if one.threshold and one.status == "regressed"), None)
        if rise is not None and max(one.host_share for one in turns.outcomes.values()) > _HOST_PACED_SHARE:
            note = (
                f"the first turns showed {rise:+.1%}, and the host sets the pace, so two new processes took them again."
            )
            return self._from_new_processes(record, note, are_frozen=False) or evidence
        return evidence

    def _from_blocks(
        self, record: Record, base: RemoteSide | None, turns: Turns, notes: Sequence[str] = ()
    ) -> Evidence | None:
        if not (turns.outcomes and base and (bases_record := base.record)):
            return None
        if has_long_calls := any(one.has_long_calls for one in turns.outcomes.values()):
            notes = [*notes, "each turn was one whole call, as a call cannot be split."]
        checks = turns.checks_of(1)
        pairing = Pairing(turns="calls" if has_long_calls else "blocks", rounds=checks[WHOLE].rounds)
        return self._paired(record, bases_record, checks, pairing, notes)

    def _from_new_processes(self, record: Record, note: str, are_frozen: bool) -> Evidence | None:
        """Have two processes take the turns that differ in nothing but their code. None if they cannot."""
        head, attempts = self._head, Attempts(self.expected, self.bench.limits)
        with contextlib.suppress(SideLostError, MeterError), contextlib.ExitStack() as cleanup:
            for process in (head.second_base, head.rerun):
                process.start()  # so that they collect at once
                cleanup.callback(process.release, self._own_s)
            if are_frozen:
                self._test.release_own()
                head.base.freeze()
            limits: Limits | None = self.bench.limits
            while limits:
                if not (evidence := self._between_new_processes(record, note, are_frozen, limits)):
                    return None
                limits = attempts.add(evidence)
            return attempts.last
        return None

    def _between_new_processes(self, record: Record, note: str, are_frozen: bool, limits: Limits) -> Evidence | None:
        base, own = sides = [
            self._remote(one, is_frozen_between=are_frozen) for one in (self._head.second_base, self._head.rerun)
        ]
        try:
            turns = self.bench.measure_others(limits, Interleaving(sides, self._rule, are_apart=True))
            for number, side in enumerate(sides):
                side.conclude(turns.measurements_of(number))
        finally:
            for side in sides:
                side.give_up()
        if not (again := own.record):
            return None
        measured = {name: getattr(again, name) for name in ("metrics", "meter", "sampling", "trace", "faults")}
        return self._from_blocks(record.replaced(**measured), base, turns, [note])

    def _from_whole_runs(self, record: Record) -> Evidence:
        finished = self._base.finished if self._base else None
        if self._lost or (finished and (finished.is_marked_to_skip or is_card_taken(finished.output))):
            raise _NoResultError(self._head.base, finished or Finished())
        fallback_reason = self._turns.fallback_reason or (
            CROWDED if finished else "this work cannot be split into blocks"
        )
        if fallback_reason in (CROWDED, SIZED_BY_FREE_MEMORY, BACKGROUND):
            self._make_room()
        attempts = Attempts(self.expected, self.bench.limits)
        try:
            # This process's own run counts where a start is costly, unless the base was beside it.
            evidence = self._whole_runs(
                record, fallback_reason, self.bench.limits, fallback_reason == SIZED_BY_FREE_MEMORY
            )
            while limits := attempts.add(evidence):
                evidence = self._whole_runs(record, fallback_reason, limits)
            return attempts.last
        finally:
            for process in (self._head.rerun, *([self._head.base] if self._is_crowded else [])):
                process.release(self._own_s)

    def _whole_runs(self, record: Record, fallback_reason: str, limits: Limits, with_own_run: bool = False) -> Evidence:
        began_s = now_s()

        def run_base() -> Record:
            base = self._run_with_room(self._head.base)
            if obstacles_in(self.expected.nodeid, self._paired(record, base, {}), self.expected.policy):
                raise _OtherWorkError(base)
            self._first_base = self._first_base or base
            return base

        runs = WholeRuns([run_base, lambda: self._run_with_room(self._head.rerun)], record if with_own_run else None)
        (check,), _ = take_turns(runs, limits, self._rule)
        assert self._first_base is not None
        cause = (
            CROWDED
            if self._is_crowded and fallback_reason not in (SIZED_BY_FREE_MEMORY, BACKGROUND)
            else fallback_reason
        )
        note = (
            f"the sides alternated in whole runs of the test, as {cause}, and the figures are the mean of those runs."
        )
        if cause == SIZED_BY_FREE_MEMORY:
            note += f" If two fit on the card, each as large as alone, pass {option('against_both_fit')}."
        sampling = record.sampling and record.sampling.replaced(seconds=now_s() - began_s)
        means = record.replaced(metrics=record.metrics | runs.means(1), sampling=sampling)
        base, pairing = self._first_base.replaced(metrics=runs.means(0)), Pairing(turns="runs", rounds=check.rounds)
        return self._paired(means, base, {WHOLE: check}, pairing, [note])

    def _run_with_room(self, process: SideProcess) -> Record:
        try:
            return self._run(process)
        except _NoResultError as error:
            if self._is_crowded or error.finished.is_marked_to_skip or error.finished.lacks_the_call:
                raise
        self._make_room()
        return self._run(process)

    def _run(self, process: SideProcess) -> Record:
        """Have the test run whole, and measured alone."""
        if self._is_crowded:
            self._head.release(but=process)
        finished = process.ask(self._request(process), self._own_s + self.bench.limits.max_s / 10)
        assert isinstance(finished, Finished)
        self._bases_calls.update(finished.further_calls if process is self._head.base else ())
        if not finished.record:
            raise _NoResultError(process, finished)
        return Record.model_validate_json(finished.record)

    def _make_room(self) -> None:
        """Free what all sides hold. From now on only one holds anything at a time, be it memory or a port."""
        self._is_crowded = True
        self.bench.let_go()
        self._test.release_own()
        self._head.release()

    def _request(self, process: SideProcess) -> RunTest:
        is_change = process is self._head.rerun
        test = self._test.in_change if is_change else self._test.in_base
        assert test is not None
        return test._replace(
            is_repeat=is_change or bool(self._first_base), autotuned=self._head.autotuners.choices(), load=self._load
        )

    def _remote(
        self, process: SideProcess, fills_the_card: bool = False, is_frozen_between: bool = False
    ) -> RemoteSide:
        return RemoteSide(
            process,
            self._request(process),
            self._began_s,
            heads_server_pid=self._server_pid,
            fills_the_card=fills_the_card,
            is_frozen_between=is_frozen_between,
        )

    def _paired(
        self,
        record: Record,
        base: Record,
        checks: dict[str, InterimCheck],
        pairing: Pairing | None = None,
        notes: Sequence[str] = (),
    ) -> Evidence:
        in_base = self._test.in_base
        id_in_base = in_base and call_id(in_base.nodeid, in_base.call)
        changes = self._rule.changes(base, record, checks)
        threshold = self._rule.thresholds.get(MAX_LOAD)  # a search errs by its steps, and not by chance
        if MAX_LOAD in changes and (found := change(MAX_LOAD, base, record, threshold, in_turns=True)):
            changes[MAX_LOAD] = found
        return Evidence(
            record.with_notes(*notes),
            is_compared=True,
            baseline=base,
            baseline_id=id_in_base if id_in_base != self.expected.nodeid else None,
            paired=PairedDifferences(changes, pairing),
            revisions=self._head.revisions,
        )

    def _with_base_operators(self, evidence: Evidence) -> Evidence:
        """Have the base run the test once more, alone, for its operators. The verdict stands without them."""
        request = self._request(self._head.base)._replace(wants_operators=True, is_repeat=True)
        with contextlib.suppress(SideLostError):
            finished = self._head.base.ask(request, now_s() - self._began_s)
            if isinstance(finished, Finished) and finished.record and evidence.baseline:
                alone = Record.model_validate_json(finished.record)
                base = evidence.baseline.replaced(operators=alone.operators, left_over=alone.left_over)
                return dataclasses.replace(evidence, baseline=base)
        return evidence

    def _why_not_new(self, failure: Finished) -> Reason | None:
        if not self._test.in_base:
            return self.expected.why_not_new()
        if is_card_taken(failure.output):
            return Reason(ReasonCode.NO_BASELINE, f"the base cannot use the GPU: {EXCLUSIVE_MODE}")
        problem = self._lost or f"it is not new, but has no result to compare with: on the base, {failure.problem}"
        problem = f"{problem.rstrip('.')}."
        if refusal := self._head.refusal_in(failure.output):
            return Reason(ReasonCode.SHARED_CODE, f"{problem} {refusal}")
        return Reason(ReasonCode.NO_BASELINE, problem, MEND_THE_BASE)


def is_card_taken(error_text: str) -> bool:
    return bool(_CARD_IS_TAKEN.search(error_text))

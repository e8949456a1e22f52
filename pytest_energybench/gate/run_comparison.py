"""Compares two whole runs, and finds the gates that would pass without comparing anything."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from pytest_energybench.errors import suggestion
from pytest_energybench.gate.baseline import Baseline
from pytest_energybench.gate.expectation import Expectation
from pytest_energybench.gate.policy import Policy, accept_flag
from pytest_energybench.gate.verdicts import is_gated
from pytest_energybench.results.record import Record
from pytest_energybench.results.runs import Run, failed_its_gate


def uncompared(baseline: Mapping[str, Record], nodeids: Collection[str], policy: Policy) -> Iterator[str]:
    """Why a gate over these tests would compare nothing, on one metric or on all."""
    if not policy.thresholds:
        return
    shared = [baseline[nodeid] for nodeid in nodeids if nodeid in baseline]
    if not shared:
        yield from nothing_shared(baseline, nodeids, policy, "After a rename, save a new baseline or")
        return
    known = {metric for record in shared for metric in record.metrics}
    for metric in policy.thresholds:
        if metric not in known:
            yield f"nothing was compared on {metric}: no test in both runs has that metric. {suggestion(metric, known)}"


def nothing_shared(baseline: Collection[str], nodeids: Collection[str], policy: Policy, advice: str) -> Iterator[str]:
    """The fault of a gate that has no test in common with its baseline, unless they are all accepted."""
    if not nodeids or not all(map(policy.accepts, nodeids)):
        example = f", which has {next(iter(baseline))}" if baseline else ""
        yield (
            f"nothing was compared: none of the {len(nodeids)} energy tests here has a passing result in the "
            f"baseline{example}. {advice} pass --energybench-accept='*'."
        )


def unbudgeted(records: Mapping[str, Record], policy: Policy) -> Iterator[str]:
    known = {metric for record in records.values() for metric in record.metrics}
    for metric in policy.budgets:
        if metric not in known:
            hint = suggestion(metric, known) if known else "Select a test that does."
            yield f"the budget on {metric} checked nothing: no test measured it. {hint}"


def note_absent(run: Run, absent: Iterable[str], was_gated: Callable[[str], bool], policy: Policy) -> None:
    """List the baseline's tests that the run should have had. Under --energybench-strict, a gated one is a problem."""
    absent = sorted(absent)
    run.removed = [nodeid for nodeid in absent if policy.accepts(nodeid)]
    run.vanished = [nodeid for nodeid in absent if not policy.accepts(nodeid)]
    for nodeid in run.vanished if policy.strict else ():
        if was_gated(nodeid):
            run.problems.append(
                f"{nodeid} is gated, and has vanished. If it was removed or renamed, pass {accept_flag(nodeid)}."
            )


def may_be_gated(record: Record, policy: Policy) -> bool:
    return is_gated(record, policy) or record.thresholds != {}  # an earlier release did not store a test's own


def compare_runs(baseline: Baseline, current: Run, policy: Policy) -> Run:
    """`current` with fresh verdicts. Saved runs cannot be measured again, so a regression is not confirmed."""
    all_parameters = {record.parameters for record in current.records.values() if record.parameters}
    records = {}
    for nodeid, record in current.records.items():
        verdict = Expectation(nodeid, policy, baseline, record.parameters, all_parameters).verdict(record)
        records[nodeid] = record.model_copy(update={"verdict": verdict})
    problems = [*uncompared(baseline.records, records, policy), *unbudgeted(records, policy)]
    broken = [
        nodeid
        for nodeid, record in records.items()
        if record.outcome != "passed" and not failed_its_gate(record) and not failed_its_gate(current.records[nodeid])
    ]
    problems += [
        f"{nodeid} failed or was skipped in {current.name}, so it was not compared. Mend the test."
        for nodeid in [*broken, *current.unmeasured]
        if nodeid in baseline.expected and is_gated(baseline.records[nodeid], policy)
    ]
    if current.partial and policy.thresholds:
        problems.append(f"{current.name} is partial, so some tests were never measured. Run it again to its end.")
    compared = dataclasses.replace(
        current,
        records=records,
        baseline=baseline.name,
        baseline_note=baseline.note,
        problems=problems,
        gate_failed=False,
    )
    absent = baseline.expected - {*records, *current.unmeasured}
    covered = filter(current.scope.covers, absent) if current.scope else absent
    note_absent(compared, covered, lambda nodeid: may_be_gated(baseline.records[nodeid], policy), policy)
    return compared

"""Judges a whole run, for pytest and for `energybench compare` alike: all that no one test's verdict can show."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping

from pytest_energybench.errors import first_names, suggestion
from pytest_energybench.gate.baseline import Baseline
from pytest_energybench.gate.drift import with_drifts
from pytest_energybench.gate.expectation import Expectation
from pytest_energybench.gate.policy import Policy, accept_flag
from pytest_energybench.gate.quality import sweep_problems
from pytest_energybench.gate.renames import Renames, find_renames
from pytest_energybench.gate.verdicts import judge
from pytest_energybench.results.runs import Run, failed_its_gate, stands
from pytest_energybench.results.scope import split_call


def judge_run(run: Run, baseline: Baseline | None, policy: Policy, deleted: Collection[str] = ()) -> Run:
    """The run with its problems, its vanished tests and its drifts. Its records have their verdicts already.

    `deleted` are tests of the baseline that are known to be gone, though the run was not asked for their files.
    """
    problems, absent = list(run.problems), []
    if baseline:
        problems += _not_compared(run, baseline, policy)
        if not run.partial:
            renamed = {one.verdict.baseline_id for one in run.records.values() if one.verdict}
            absent = sorted(_absent(run, baseline, deleted) - renamed)
    has_failure = problems or run.unmeasured or run.uncollected or any(map(failed_its_gate, run.records.values()))
    if not (has_failure or run.partial or run.unaffected):  # a test that was left out may have any metric
        problems += [*(_nothing_compared(run, baseline, policy) if baseline else ()), *_unbudgeted(run, policy)]
    vanished = [nodeid for nodeid in absent if not policy.accepts(nodeid)]
    problems += [
        f"{nodeid} is gated, and has vanished. If it was removed, pass {accept_flag(nodeid)}."
        for nodeid in vanished
        if policy.strict and baseline and baseline.gates(nodeid, policy)
    ]
    problems += [
        f"{nodeid}: {problem} If that is intended, pass {accept_flag(nodeid)}."
        for nodeid, problem in sweep_problems(run.records, policy.strict)
        if not policy.accepts(nodeid)
    ]
    return dataclasses.replace(
        run,
        records=with_drifts(baseline.runs if baseline else [], run),
        problems=problems,
        vanished=vanished,
        removed=[nodeid for nodeid in absent if policy.accepts(nodeid)],
    )


def judge_saved_run(run: Run, baseline: Baseline, policy: Policy) -> Run:
    """Judge each test of a saved run afresh, and then the whole. Nothing can be measured again."""
    all_parameters = {record.parameters for record in run.records.values() if record.parameters}
    same = {
        nodeid: next((one.nodeid for one in baseline.results_for(nodeid, record.parameters, all_parameters)), None)
        for nodeid, record in run.records.items()
    }
    renames = renames_between(same, _absent(run, baseline) | (baseline.expected & same.keys()), baseline, policy)
    records = {}
    for nodeid, record in run.records.items():
        expected = Expectation(nodeid, policy, baseline, record.parameters, all_parameters, renames)
        outcome = "passed" if stands(record) else record.outcome  # it may have failed only its own run's gate
        verdict = judge(nodeid, expected.evidence(record), policy) if outcome == "passed" or record.faults else None
        records[nodeid] = record.replaced(outcome=outcome, verdict=verdict)
    afresh = dataclasses.replace(
        run, records=records, baseline=baseline.name, baseline_note=baseline.note, problems=[], gate_failed=False
    )
    return judge_run(afresh, baseline, policy)


def renames_between(
    same: Mapping[str, str | None], candidates: Collection[str], baseline: Baseline, policy: Policy
) -> Renames:
    """Pair the tests that have appeared with those that have vanished.

    `same` has each test's id in the baseline, if it is there. Those `candidates` that none claims have vanished.
    """
    appeared = [nodeid for nodeid, earlier_id in same.items() if not earlier_id and not baseline.why_not_new(nodeid)]
    return find_renames(appeared, [one for one in set(candidates) - set(same.values()) if not policy.accepts(one)])


def nothing_shared(baseline: Collection[str], nodeids: Collection[str], policy: Policy) -> Iterator[str]:
    """The fault of a gate that has no test in common with its baseline, unless they are all accepted."""
    refused = [nodeid for nodeid in nodeids if not policy.accepts(nodeid)]
    if refused or not nodeids:
        example = f", which has {min(baseline)}" if baseline else ""
        text = f"none of the {len(nodeids)} energy tests here has a passing result in the baseline{example}."
        if_new = (
            f" If they are new, accept each by its id or its file, as in {accept_flag(refused[0])}." if refused else ""
        )
        yield f"nothing was compared: {text} Check the baseline, and which tests are selected.{if_new}"


def unknown_metrics(known: Collection[str], policy: Policy) -> Iterator[str]:
    """The faults of thresholds on metrics that none of the compared tests has."""
    for metric in policy.thresholds:
        if metric not in known:
            yield f"nothing was compared on {metric}: no test in both runs has that metric. {suggestion(metric, known)}"


def _absent(run: Run, baseline: Baseline, deleted: Collection[str] = ()) -> set[str]:
    """The baseline's tests that the run would have had, had they been there."""
    lacking = {
        nodeid
        for nodeid in baseline.expected - run.records.keys()
        if split_call(nodeid)[0] not in run.skipped and not run.may_have_stopped_before(nodeid)
    }
    return {nodeid for nodeid in lacking if nodeid in deleted or not run.scope or run.scope.covers(nodeid)}


def _not_compared(run: Run, baseline: Baseline, policy: Policy) -> Iterator[str]:
    """The gated tests of the baseline that this run has and gave no verdict, unless a problem names them already."""
    gated = {one for one in baseline.expected if baseline.gates(one, policy) and not policy.accepts(one)}
    if run.partial and (policy.thresholds or any(one.thresholds for one in baseline.records.values())):
        lost = sorted(gated & _absent(run, baseline))
        which = f"it reached {first_names(lost, 1)}" if lost else "all its tests were measured"
        yield f"the run is partial: it ended before {which}. Run it to its end."
    judged = {nodeid for nodeid, record in run.records.items() if failed_its_gate(record)}
    for place, why in run.without_result().items() if policy.thresholds else ():
        if place in judged or any(problem.startswith((f"{place}:", f"{place} ")) for problem in run.problems):
            continue
        within = (f"{place}::", f"{place}/")
        is_file = "::" not in place
        lost = [one for one in gated if one.startswith(within)] if is_file else [place] if place in gated else []
        if any(one in baseline.records for one in lost):
            yield f"{place} {why}, so it was not compared. Mend the test."


def _nothing_compared(run: Run, baseline: Baseline, policy: Policy) -> Iterator[str]:
    is_gate = policy.thresholds or any(record.thresholds for record in run.records.values())
    if not is_gate or (baseline.expected and all(map(policy.accepts, baseline.expected))):
        return
    if held := [one for one in run.records.values() if one.verdict and (one.verdict.changes or one.verdict.accepted)]:
        yield from unknown_metrics({metric for record in held for metric in record.metrics}, policy)
    else:
        yield from nothing_shared(baseline.records, run.records, policy)


def _unbudgeted(run: Run, policy: Policy) -> Iterator[str]:
    known = {metric for record in run.records.values() for metric in record.metrics}
    for metric in policy.budgets:
        if metric not in known:
            hint = suggestion(metric, known) if known else "Select a test that does."
            yield f"the budget on {metric} checked nothing: no test measured it. {hint}"
